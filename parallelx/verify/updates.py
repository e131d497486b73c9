"""Replays updates from our weights and our gradients, with the optimizer's own class; Adam's in float64.

The moments are rebuilt from our gradients of every step, so an engine need not show its own, and wrong ones are found
by the steps they cause. An update is computed element by element, so its error is bounded by rounding alone and does
not depend on the dtype of the forward.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.checkpoint.files import restored_counter
from parallelx.result import Check
from parallelx.verify.compact import RUN, checksums, runs_of
from parallelx.verify.explain import scaled_by
from parallelx.verify.tolerance import FLOAT32_EPSILON, verdict_on

Tensors = Mapping[str, torch.Tensor]
# The share of the learning rate by which an element may be off. Kernels that work out 1 - beta in float32 are 1e-5 off.
STEP_LIMIT = 1e-4
# Decay and the step round a weight once each.
_WEIGHT_ROUNDING = 2 * FLOAT32_EPSILON
# The factor of decay is itself rounded, and products with a factor so near 1 tend to round the same way.
_DECAY_ROUNDING = 0.7 * FLOAT32_EPSILON
_MOMENT_LIMIT = 1e-3


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer's class and arguments, and the norm to which gradients are clipped."""

    kind: Any
    settings: dict[str, Any]
    clip: float | None = None
    # Each step's learning rate, if that is not the settings'.
    schedule: Callable[[int], float] | None = None
    # The weights' dtype. Only Adam is replayed in a wider one, where other optimizers might compute something else.
    dtype: torch.dtype = torch.float32
    # The parameters' shapes, for an optimizer that is not elementwise and so is replayed on whole parameters.
    shapes: Mapping[str, torch.Size] | None = None

    @property
    def is_adam(self) -> bool:
        """Adam moves every element by about the learning rate, which is then the measure of its errors."""
        return self.kind in (torch.optim.Adam, torch.optim.AdamW)

    def rate(self, step: int) -> float:
        return self.schedule(step) if self.schedule else self.settings["lr"]

    def optimizer(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        kernel = {"fused": True, "foreach": None, "capturable": False} if self.is_adam else {}
        return self.kind(parameters, **self.settings | kernel)

    def step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        optimizer.param_groups[0]["lr"] = self.rate(step)
        optimizer.step()

    def clipping(self, norm: float) -> float:
        """What gradients of this norm are multiplied by."""
        return min(1.0, self.clip / (norm + 1e-6)) if self.clip else 1.0


@dataclass
class Update:
    """One step: our gradients before clipping, their norm as we reported it, and our weights afterwards."""

    step: int
    gradients: Tensors
    norm: float
    after: Tensors
    # A float16 step whose gradients overflow must leave the weights alone.
    is_skipped: bool = False


@dataclass
class OptimizerState:
    """For each parameter, samples of its moments, and what else the optimizer keeps as a checkpoint has it."""

    moments: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    counters: dict[str, dict[str, Any]] = field(default_factory=dict)


def sample_of(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """At most `size` elements, spread over the whole tensor, and the same ones of any tensor as large."""
    flat = tensor.detach().reshape(-1)
    return (flat if len(flat) <= size else flat[_spread(len(flat), size).to(flat.device)]).cpu()


@functools.lru_cache(64)
def _spread(count: int, size: int) -> torch.Tensor:
    offsets = torch.randint(count // size, (size,), generator=torch.Generator().manual_seed(count))
    return torch.arange(size) * count // size + offsets


def judge_updates(
    first: Tensors, updates: Callable[[], Iterable[Update]], settings: UpdateRule, state: OptimizerState
) -> tuple[Check, int, OptimizerState]:
    """Replay `updates` from the weights `first` and from `state`. Also returns the step it got to, and the state."""
    check, step, final = _replay(first, updates(), settings, state)
    if check.passed:
        return check, step, final
    guesses = {
        "the gradients were not clipped": dataclasses.replace(settings, clip=None),
        "the learning rate did not follow its schedule": dataclasses.replace(settings, schedule=None),
    }
    if "weight_decay" in settings.settings:
        undecayed = settings.settings | {"weight_decay": 0.0}
        guesses["the weights were not decayed"] = dataclasses.replace(settings, settings=undecayed)
    for words, guess in guesses.items():
        other, other_step, _ = _replay(first, updates(), guess, state)
        if other.passed or other_step > step:
            check.detail = f"the update of step {step} is wrong; {words}"
    return check, step, final


def judge_checksums(name: str, step: int, ours: torch.Tensor, rebuilt: torch.Tensor, step_error: float) -> Check:
    """Our weight after `step`, known by its checksums, against the one that replaying all updates so far leads to.

    `step_error` is how far one update may move an element from where it should be, apart from rounding.
    """
    expected, sizes = checksums(rebuilt), runs_of(rebuilt).norm(dim=1).double()
    if ours.shape != expected.shape:
        return Check("weights", False, None, None, name, "it has another shape")
    # Errors in the elements of a run add up at random; the limits on them are the worst case for each.
    limits = 3 * step * (sizes * _WEIGHT_ROUNDING + step_error * math.sqrt(RUN))
    shares = ((ours - expected).abs() / limits.clamp(min=1e-40)).nan_to_num(math.inf, math.inf)
    check = verdict_on("weights", float(shares.max()) * STEP_LIMIT, STEP_LIMIT, name)
    if not check.passed:
        first = int((shares > 1).nonzero()[0]) * RUN
        check.detail = f"the update of step {step} is wrong, first among its elements {first} to {first + RUN - 1}"
    return check


def check_moments(saved: OptimizerState, replayed: OptimizerState) -> str | None:
    """The first entry of a saved optimizer state that is not what the replayed steps lead to."""
    for name, expected in replayed.moments.items():
        if saved.counters.get(name, {}).get("step") != replayed.counters[name].get("step"):
            return f"step.{name}"
        for key, true in expected.items():
            found, limit = saved.moments.get(name, {}).get(key), _MOMENT_LIMIT * float(true.norm()) + 1e-30
            if found is None or found.shape != true.shape or not (found - true).norm() <= limit:
                return f"{key}.{name}"
    return None


def _replay(
    first: Tensors, updates: Iterable[Update], settings: UpdateRule, state: OptimizerState
) -> tuple[Check, int, OptimizerState]:
    """Replay each update from our weights before it, and stop at the first that is wrong.

    All parameters lie in one vector, so that a step takes a few operations however many there are.
    """
    names, sizes = list(first), [tensor.numel() for tensor in first.values()]
    before = torch.cat([tensor.reshape(-1) for tensor in first.values()]).double()
    expected, lengths = before.to(torch.float64 if settings.is_adam else settings.dtype, copy=True), torch.tensor(sizes)
    parts = zip(names, expected.split(sizes), strict=True)
    parameters = {name: part.view(settings.shapes[name] if settings.shapes else -1) for name, part in parts}
    optimizer = settings.optimizer(parameters.values())
    for name in names & state.moments.keys():
        parameter = parameters[name]
        optimizer.state[parameter] = {
            **{key: value.to(parameter, copy=True).view_as(parameter) for key, value in state.moments[name].items()},
            **{key: restored_counter(value, parameter) for key, value in state.counters[name].items()},
        }
    worst, step = Check("weights", True, 0.0, STEP_LIMIT), 0
    for update in updates:
        step = update.step
        if odd := [n for n, size in zip(names, sizes, strict=True) if _count(update.after.get(n)) != size]:
            return Check("weights", False, None, None, odd[0], "it is missing or has another shape"), step, state
        factor = settings.clipping(update.norm)
        for name, parameter in parameters.items():
            gradient = None if update.is_skipped else update.gradients.get(name)
            parameter.grad = None
            if gradient is not None and gradient.numel() == parameter.numel():
                parameter.grad = gradient.reshape(parameter.shape).to(parameter) * factor
        settings.step(optimizer, step)
        after = torch.cat([update.after[name].reshape(-1) for name in names]).double()
        rate = settings.rate(step) if settings.is_adam else None
        check = compare_update(before, after, expected.double(), names, lengths, rate)
        if not check.passed:
            check.detail = f"the update of step {step} is wrong" + (f"; {check.detail}" if check.detail else "")
            return check, step, state
        worst = max(worst, check, key=lambda each: (each.error or 0) / (each.limit or 1))
        before = after
        expected.copy_(after)
    final = OptimizerState()
    for name, parameter in parameters.items():
        if kept := optimizer.state.get(parameter):
            is_moment = {key: key != "step" and getattr(v, "shape", None) == parameter.shape for key, v in kept.items()}
            final.moments[name] = {key: value.reshape(-1) for key, value in kept.items() if is_moment[key]}
            final.counters[name] = {"step": float(kept["step"])} if "step" in kept else {}
    return worst, step, final


def _count(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.numel()


def compare_update(
    before: torch.Tensor,
    after: torch.Tensor,
    expected: torch.Tensor,
    names: list[str],
    sizes: torch.Tensor,
    lr: float | None,
) -> Check:
    """Each element against its own rounding; then each parameter's error along its weight, where decay acts.

    Without `lr` as the size of a step, a parameter's largest change is.
    """

    def each(values: torch.Tensor, how: str = "sum") -> torch.Tensor:
        if len(names) == 1 and len(values):
            return (values.sum() if how == "sum" else values.max()).view(1)
        return torch.segment_reduce(values, how, lengths=sizes, initial=0)

    error, change = after - expected, expected - before
    size = each(change.abs(), "max").repeat_interleave(sizes) if lr is None else torch.tensor(lr)
    slack = torch.maximum(change.abs(), size).mul_(STEP_LIMIT).clamp_(min=1e-40)
    shares = each((error.abs() / (before.abs() * _WEIGHT_ROUNDING + slack)).nan_to_num_(math.inf, math.inf), "max")
    # At a small learning rate, decay is within the rounding of each element, but it moves them all the same way.
    squares = before.square()
    length = each(squares).clamp_(min=1e-300)
    along = each(error * before).abs_() / length
    by_chance = 3 * FLOAT32_EPSILON * each(squares.square()).sqrt_() + each(slack.square_() * squares).sqrt_()
    limits = _DECAY_ROUNDING + (by_chance + STEP_LIMIT * each(change * before).abs_()) / length
    worst = torch.maximum(shares, (along / limits).nan_to_num_(0))
    at = int((worst > 1).int().argmax() if worst.max() > 1 else worst.argmax())
    if along[at] / limits[at] > shares[at]:
        check = verdict_on("weights", float(along[at]), float(limits[at]), names[at])
    else:
        check = verdict_on("weights", float(shares[at]) * STEP_LIMIT, STEP_LIMIT, names[at])
    if not check.passed:
        start = int(sizes[:at].sum())
        own = slice(start, start + int(sizes[at]))
        check.detail = _likeness(after[own] - before[own], change[own])
    return check


def _likeness(ours: torch.Tensor, expected: torch.Tensor) -> str | None:
    if not ours.any():
        return "the parameter did not move"
    slope = float(ours @ expected / (expected @ expected).clamp(min=1e-300))
    is_scaled = (ours - slope * expected).norm() < 0.1 * (ours - expected).norm()
    return scaled_by(slope) if is_scaled else None
