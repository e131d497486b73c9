"""Decides whether a result differs from the reference by more than rounding explains. See docs/verdict.md."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from parallelx.errors import Unsupported, UserError
from parallelx.jobs.job import Runner
from parallelx.result import Check, LayerError
from parallelx.verify.observation import Observation

FLOAT32_EPSILON = torch.finfo(torch.float32).eps
# A gradient is measured against its own size, or this share of the model's typical gradient if that is larger.
_GRADIENT_FLOOR = 0.03
_CHUNK = 2**22


@dataclass(frozen=True)
class Tolerance:
    """Our error may be `multiple` times the plain model's own, which is never taken to be below `floor`."""

    multiple: float
    floor: float
    ceiling: float = math.inf
    # Past this limit on the outputs, a wrong result could pass, so there is no verdict.
    too_noisy: float = 1e-2

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Tolerance":
        if dtype.itemsize == 2:
            return cls(4, torch.finfo(dtype).eps / 2, too_noisy=1.0)
        # A float64 model still computes its loss and many norms in float32, so float32 sets its limits too.
        return cls(10, FLOAT32_EPSILON, ceiling=1e-4 if dtype == torch.float64 else math.inf)

    def limit(self, *noises: float) -> float:
        if not all(map(math.isfinite, noises)):
            raise Unsupported(
                "The plain model itself overflows or gives NaN at this dtype, so there is nothing to compare with; "
                "try dtype=bfloat16 or float32."
            )
        return min(self.multiple * max(self.floor, *noises), self.ceiling)


@dataclass
class Evidence:
    """Our observation beside the reference's. Each method is one kind of check."""

    ours: Observation
    # The plain model at the job's dtype, the widest run of it, and the run whose distance from that is the noise.
    plain: Observation
    truth: Observation
    noise_run: Observation
    dtype: torch.dtype
    plain_runner: Callable[[], Runner]
    layers: list[LayerError] = field(default_factory=list)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.dtype)

    @property
    def yardstick(self) -> Observation:
        """The released name of `noise_run`."""
        return self.noise_run

    def output(
        self, name: str, *, mask: torch.Tensor | None = None, ours: str | None = None, noise: float = 0.0
    ) -> Check:
        """Compare the vectors along the last dim at the positions in `mask`."""
        truth = self.truth[name]
        own_noise = self._output_error(self.noise_run[name], truth, mask)
        # After training steps, outputs also carry the noise of the gradients, and the weights have their own check.
        if self.tolerance.limit(own_noise) > (1.0 if noise else self.tolerance.too_noisy):
            raise UserError(
                f"The plain model's own {name} are off by {own_noise:.2g} at this dtype, so a comparison would prove "
                "nothing. Use a wider dtype."
            )
        limit = self.tolerance.limit(own_noise, noise)
        actual = self.ours.get(ours or name)
        if actual is None or actual.shape != truth.shape:
            found = "missing" if actual is None else f"of shape {tuple(actual.shape)}"
            return Check(name, False, None, limit, name, f"{found}, where the reference has {tuple(truth.shape)}")
        return verdict_on(name, self._output_error(actual, truth, mask), limit, name)

    def gradients(self) -> tuple[Check, float]:
        """Also returns the plain model's error over all gradients together."""
        names = self.truth.names("grad")
        sizes = {name: _root_mean_square(self.truth[f"grad.{name}"]) for name in names}
        typical = statistics.median([size for size in sizes.values() if size > 0] or [1.0])
        scales = {name: max(size, _GRADIENT_FLOOR * typical) for name, size in sizes.items()}
        # A gradient that the reference does not have must be zero.
        scales |= {name: _GRADIENT_FLOOR * typical for name in self.ours.names("grad") if name not in scales}
        # The backward runs from the last parameter to the first.
        return self._parameters("gradients", "grad", dict(reversed(scales.items())), dict.fromkeys(scales, 0.0))

    def weights(self, step_size: float) -> tuple[Check, float]:
        """Errors are measured against `step_size`, about how far Adam has moved each weight."""
        floors = {}
        for name in self.truth.names("weight"):
            weight = self.truth[f"weight.{name}"]
            floors[name] = FLOAT32_EPSILON * _root_mean_square(weight) / step_size
            if self.dtype.itemsize == 2:
                # Rounding can turn one small gradient's sign, and Adam then takes full steps the other way.
                floors[name] = max(floors[name], 2 / math.sqrt(max(1, weight.numel())) / self.tolerance.multiple)
        return self._parameters("weights", "weight", dict.fromkeys(floors, step_size), floors)

    def series(self, name: str, *, noise: float, first_step: int = 0) -> Check:
        """One number per step. A single number's error can be small by luck, so `noise` gives it a floor."""
        truth = self.truth.values[name][first_step:]

        def errors(values: list[float]) -> list[float]:
            return [abs(value - true) / max(abs(true), 1e-3) for value, true in zip(values, truth, strict=True)]

        limit = self.tolerance.limit(*errors(self.noise_run.values[name][first_step:]), noise)
        found = errors(self.ours.values[name])
        step = next((step for step, error in enumerate(found) if not error <= limit), None)
        return verdict_on(
            name, max(found) if step is None else found[step], limit, f"step {first_step + (step or 0) + 1}"
        )

    def _output_error(self, actual: torch.Tensor, truth: torch.Tensor, mask: torch.Tensor | None) -> float:
        """The worst position's error; in 16 bits, where single positions are erratic, the mean one."""
        width = truth.shape[-1] if truth.ndim > 1 else 1
        usual, squares = _usual_size(truth), []
        for ours, true in _chunks(actual.reshape(-1, width), truth.reshape(-1, width)):
            # An outlier, such as a token banned with -1e9, is judged by its own size and cannot drown the others.
            shrink = (usual / true.abs()).clamp_(max=1)
            squares.append(
                torch.stack([(ours - true).mul_(shrink).square_().sum(-1), (true * shrink).square_().sum(-1)])
            )
        errors, sizes = torch.cat(squares, 1)
        if mask is not None and mask.shape == truth.shape[:-1]:
            errors, sizes = errors[mask.flatten()], sizes[mask.flatten()]
        worst = errors.mean() if self.dtype.itemsize == 2 else errors.max()
        return float((worst / sizes.mean().clamp(min=1e-300)).sqrt())

    def _parameters(
        self, title: str, prefix: str, scales: dict[str, float], floors: dict[str, float]
    ) -> tuple[Check, float]:
        def error(observation: Observation, name: str) -> float:
            pair = [each.get(f"{prefix}.{name}") for each in (observation, self.truth)]
            present = [tensor for tensor in pair if tensor is not None]
            if len(present) < 2:
                return math.inf if prefix == "weight" else sum(map(_root_mean_square, present)) / scales[name]
            return _distance(*present) / scales[name]

        noises = {name: error(self.noise_run, name) for name in scales}
        # A small parameter's error, too, can be small by luck.
        typical = math.sqrt(statistics.fmean(noise**2 for noise in noises.values()))
        layers = [
            LayerError(name, error(self.ours, name), self.tolerance.limit(noises[name], typical, floors[name]))
            for name in scales
        ]
        wrong = [layer for layer in layers if not layer.error <= layer.limit]  # type: ignore[operator]
        shown = wrong[0] if wrong else max(layers, key=lambda layer: layer.error / layer.limit)  # type: ignore[operator]
        if wrong and not self.layers:
            self.layers = layers
        check = verdict_on(title, float(shown.error or 0), float(shown.limit or 0), shown.name)
        check.detail = f"{len(wrong)} of {len(layers)} parameters differ" if wrong else f"{len(layers)} parameters"
        return check, typical


def verdict_on(name: str, error: float, limit: float, where: str) -> Check:
    """NaN compares false, so it fails."""
    passed = error <= limit
    return Check(name, passed, error if math.isfinite(error) else None, limit, None if passed else where)


def _chunks(actual: torch.Tensor, truth: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    rows = max(1, _CHUNK // max(1, truth[:1].numel()))
    for ours, true in zip(actual.split(rows), truth.split(rows), strict=True):
        ours, true = ours.double(), true.double()
        # Some heads rule tokens out with the lowest number there is. Where both do, they agree.
        lowest = max(-1e30, torch.finfo(actual.dtype).min)
        if (ruled_out := true <= lowest).any():
            ruled_out &= ours <= lowest
            ours, true = ours.masked_fill(ruled_out, 0), true.masked_fill(ruled_out, 0)
        yield ours, true


def _usual_size(truth: torch.Tensor) -> float:
    """Ten times the median magnitude, leaving out zeros and values that only mask."""
    sample = truth.reshape(-1)[:: truth.numel() // 2**16 | 1].abs().double()
    ordinary = sample[(sample > 0) & (sample < 1e4)]
    return 10 * float(ordinary.median()) if len(ordinary) else 1e4


def _distance(actual: torch.Tensor, truth: torch.Tensor) -> float:
    if actual.shape != truth.shape:
        return math.inf
    total = sum(float((ours - true).square().sum()) for ours, true in _chunks(actual.view(-1), truth.view(-1)))
    return math.sqrt(total / max(1, truth.numel()))


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) / math.sqrt(max(1, tensor.numel()))
