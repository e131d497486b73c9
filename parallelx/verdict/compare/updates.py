"""How far updated weights and optimizer state may be from the replayed ones.

Both start from the same weights and gradients, so the limits come from rounding alone, and do not depend on the dtype
of the forward.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from parallelx.result import Check, worst_of
from parallelx.verdict.compare.distance import explain_scale, norm_of
from parallelx.verdict.compare.tolerance import FLOAT32_EPSILON, verdict_on
from parallelx.verdict.record.tensor_file import RUN, Tensors, checksums, runs_of

WEIGHTS, STATE = "weights", "optimizer state"
# The share of the learning rate by which an element may be off. Kernels that work out 1 - beta in float32 are 1e-5 off.
STEP_LIMIT = 1e-4
# Decay and the step round a weight once each.
_WEIGHT_ROUNDING = 2 * FLOAT32_EPSILON
# The factor of decay is itself rounded, and products with a factor so near 1 tend to round the same way.
_DECAY_ROUNDING = 0.7 * FLOAT32_EPSILON
# How far a 16-bit weight's change may be from the replay's, of the same dtype, as a share of it.
_NARROW_LIMIT = 0.05
# As a share of a tensor's norm. Of 8-bit codes, it lets about one in sixty be the next code.
_STATE_LIMIT = 1e-3


def compare_weights(before: Tensors, actual: Tensors, expected: Tensors, rates: Mapping[str, float]) -> Check:
    """Compare an update of the parameters in `expected`. `rates` are the sizes of their steps, where that is known."""
    narrow = [name for name in expected if before[name].itemsize == 2]
    checks = [_compare_narrow(name, before[name], actual[name], expected[name]) for name in narrow]
    if names := [name for name in expected if name not in narrow]:
        checks.append(_compare_wide(names, rates, before, actual, expected))
    return worst_of(checks)


def compare_state_entry(where: str, actual: Any, expected: Any, allowance: float) -> Check:
    """Compare one tensor or number of an optimizer's state. `allowance` is an error that is known to be harmless."""
    if actual is None or torch.as_tensor(actual).shape != torch.as_tensor(expected).shape:
        return Check(STATE, False, None, None, where, "it is missing or has another shape")
    size = max(distance(expected, 0), 1e-27)
    limit = _STATE_LIMIT
    if isinstance(actual, torch.Tensor) and actual.is_floating_point():
        limit = max(limit, torch.finfo(actual.dtype).eps)
    return verdict_on(STATE, distance(actual, expected) / size, max(limit, allowance / size), where)


def distance(one: Any, other: Any) -> float:
    """The norm of the difference between two tensors or numbers, of any dtype."""
    return norm_of(torch.as_tensor(one, dtype=torch.float64) - torch.as_tensor(other, dtype=torch.float64))


def compare_checksums(name: str, step: int, actual: torch.Tensor, rebuilt: torch.Tensor, step_error: float) -> Check:
    """A weight after `step`, known by its checksums, against the one that replaying all updates so far leads to.

    `step_error` is how far one update may move an element from where it should be, apart from rounding.
    """
    expected = checksums(rebuilt)
    sizes = runs_of(rebuilt).norm(dim=1).double()
    if actual.shape != expected.shape:
        return Check(WEIGHTS, False, None, None, name, "it has another shape")
    # Errors in the elements of a run add up at random; the limits on them are the worst case for each.
    limits = 3 * step * (sizes * _WEIGHT_ROUNDING + step_error * math.sqrt(RUN))
    shares = ((actual - expected).abs() / limits.clamp(min=1e-40)).nan_to_num(math.inf, math.inf)
    check = verdict_on(WEIGHTS, float(shares.max()) * STEP_LIMIT, STEP_LIMIT, name)
    if not check.passed:
        first = int((shares > 1).nonzero()[0]) * RUN
        check.detail = f"the update of step {step} is wrong, first among its elements {first} to {first + RUN - 1}"
    return check


def _compare_narrow(name: str, before: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> Check:
    """A few 16-bit values may be one rounding step off, as another kernel leaves them."""
    before, actual, expected = (each.reshape(-1).double() for each in (before, actual, expected))
    error = (actual - expected).abs().nan_to_num(torch.inf)
    near = (error > 0) & (error <= 2**-7 * expected.abs())
    if near.sum() <= max(2, 0.02 * len(error)):
        error[near] = 0
    return verdict_on(WEIGHTS, norm_of(error) / max(norm_of(expected - before), 1e-30), _NARROW_LIMIT, name)


def _compare_wide(names: list[str], rates: Mapping[str, float], *sides: Tensors) -> Check:
    """Each element against its own rounding; then each parameter's error along its weight, where decay acts.

    `sides` are the weights before, the actual and the expected. A step's size is its rate, or else its largest change.
    """
    # In one vector, so that a step takes a few operations however many parameters there are.
    before, actual, expected = (torch.cat([side[name].reshape(-1).double() for name in names]) for side in sides)
    sizes = torch.tensor([sides[0][name].numel() for name in names])

    def each(values: torch.Tensor, how: str = "sum") -> torch.Tensor:
        if len(names) == 1 and len(values):
            return (values.sum() if how == "sum" else values.max()).view(1)
        return torch.segment_reduce(values, how, lengths=sizes, initial=0)

    error = actual - expected
    change = expected - before
    steps = torch.tensor([rates.get(name, 0.0) for name in names]) if rates else each(change.abs(), "max")
    slack = torch.maximum(change.abs(), steps.repeat_interleave(sizes)).mul_(STEP_LIMIT).clamp_(min=1e-40)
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
        check = verdict_on(WEIGHTS, float(along[at]), float(limits[at]), names[at])
    else:
        check = verdict_on(WEIGHTS, float(shares[at]) * STEP_LIMIT, STEP_LIMIT, names[at])
    if not check.passed:
        start = int(sizes[:at].sum())
        own = slice(start, start + int(sizes[at]))
        moved = actual[own] - before[own]
        check.detail = explain_scale(moved, change[own]) if moved.any() else "the parameter did not move"
    return check
