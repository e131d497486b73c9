"""Which runs of the plain model a job is compared with."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parallelx.jobs.job import Job
from parallelx.verify.observation import Observation
from parallelx.verify.plain import PlainRunner


@dataclass(frozen=True)
class Variant:
    """One run of the plain model. A `jittered` one has its weights nudged by a rounding error."""

    dtype: str
    jittered: bool = False

    def __str__(self) -> str:
        return self.dtype + "-jittered" * self.jittered


@dataclass(frozen=True)
class Variants:
    """The plain model at the job's dtype, the run taken for the truth, and the one that shows the noise."""

    plain: Variant
    truth: Variant
    noise_run: Variant

    @classmethod
    def of(cls, dtype: str, widest: str) -> "Variants":
        plain = Variant(dtype)
        if dtype == "float64":
            return cls(plain, plain, Variant("float32"))
        if widest == dtype:
            return cls(plain, plain, Variant(dtype, jittered=True))
        return cls(plain, Variant(widest), plain)

    def __iter__(self) -> Iterator[Variant]:
        return iter(dict.fromkeys([self.plain, self.truth, self.noise_run]))


@dataclass
class Reference:
    variants: Variants
    observations: dict[Variant, Observation]
    # Rounding could switch a ReLU on or off, which makes the limits on gradients loose.
    has_relu_flips: bool = False


def plain_runner(job: Job, variant: Variant, device: torch.device) -> PlainRunner:
    runner = PlainRunner(
        dataclasses.replace(job, config=job.config.model_copy(update={"dtype": variant.dtype})), device
    )
    if variant.jittered:
        generator, epsilon = torch.Generator(device).manual_seed(0), torch.finfo(job.rounding).eps
        for parameter in runner.model.parameters():
            nudge = torch.randint(-1, 2, parameter.shape, generator=generator, device=device, dtype=parameter.dtype)
            parameter.data.addcmul_(parameter.data, nudge, value=epsilon)
    return runner


class ReluFlips(TorchFunctionMode):
    """Flips every ReLU whose input is within rounding of zero.

    A correct float32 run may flip any of them, and a flip changes a gradient by far more than rounding does.
    With all of them flipped, the plain model's error covers that.
    """

    _WIDTH = 32 * torch.finfo(torch.float32).eps

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.relu, torch.Tensor.relu, torch.nn.functional.relu) and args[0].requires_grad:
            values = args[0].detach()
            near = (values.abs() < self._WIDTH * values.square().mean().sqrt()) & (values != 0)
            if near.any():
                self.found = True
                args = (args[0] - 2 * values * near, *args[1:])
        return func(*args, **(kwargs or {}))


def relu_flips_for(job: Job, variants: Variants, variant: Variant) -> ReluFlips | contextlib.nullcontext:
    """In 16 bits, flips are so many that the plain model shows their effect unaided."""
    needed = job.trains and job.rounding == torch.float32 and variant == variants.noise_run
    return ReluFlips() if needed else contextlib.nullcontext()
