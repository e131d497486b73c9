"""Which runs of the plain model a job is compared with."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from parallelx.jobs.job import Job
from parallelx.jobs.verdict.budget import ReferenceBudget
from parallelx.jobs.verdict.plain import PlainRunner, StreamedRunner
from parallelx.measure.memory import return_freed_memory
from parallelx.verify.observation import Observation
from parallelx.verify.relu_flips import ReluFlips


@dataclass(frozen=True)
class Variant:
    """One run of the plain model. A `jittered` one has its weights nudged by a rounding error."""

    dtype: str
    jittered: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}-jittered" if self.jittered else self.dtype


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
        # Beside 16-bit rounding, float32's is nothing.
        return cls(plain, Variant("float32" if "16" in dtype else widest), plain)

    def __iter__(self) -> Iterator[Variant]:
        return iter(dict.fromkeys([self.plain, self.truth, self.noise_run]))


@dataclass
class Reference:
    """What the runs of the plain model observed."""

    variants: Variants
    observations: dict[Variant, Observation]
    # Rounding could switch a ReLU on or off, which makes the limits on gradients loose.
    has_relu_flips: bool = False
    peak_bytes: int = 0
    # Parameters that no operation read.
    never_ran: list[str] = dataclasses.field(default_factory=list)


def plain_runner(job: Job, variant: Variant, budget: ReferenceBudget, *, is_truth: bool = False) -> PlainRunner:
    in_dtype = dataclasses.replace(job, config=job.config.model_copy(update={"dtype": variant.dtype}))
    if budget.is_streamed or budget.rows_at_once:
        return_freed_memory()
    kind = StreamedRunner if budget.is_streamed else PlainRunner
    jitter = torch.finfo(job.rounding).eps if variant.jittered else 0.0
    device = torch.device(budget.device)
    return kind(in_dtype, device, jitter=jitter, rows_at_once=budget.rows_at_once, is_truth=is_truth)


def relu_flips_for(job: Job, variants: Variants, variant: Variant) -> ReluFlips | contextlib.nullcontext:
    """A context that flips ReLUs in the noise's own training steps. Only float32 jobs are compared with those."""
    needed = job.trains and job.rounding == torch.float32 and variant == variants.noise_run
    return ReluFlips(torch.float32) if needed else contextlib.nullcontext()
