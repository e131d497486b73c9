"""Compares two steps' weights and gradients."""

import math

import torch

from parallelx.check.kept import Values
from parallelx.diff.findings import Differences
from parallelx.diff.rounding import Weight, likeness, precision_of
from parallelx.diff.runs.matching import StepPair
from parallelx.jobs.reporting.text import count
from parallelx.verdict.compare.distance import explain_scale, norm_of
from parallelx.verdict.compare.gradients import GradientVerdict, judge_gradients
from parallelx.verdict.compare.tolerance import FLOAT32_EPSILON
from parallelx.verdict.reference.reference import dtype_name

_FIRST = "first weights"
# After earlier steps, rounding alone has moved the weights apart, in each by at most this share of an update.
_DRIFT, _COARSE_DRIFT = 0.005, 0.15


def compare_first_weights(pair: StepPair, found: Differences) -> bool:
    one, other = pair.one.parameters, pair.other.parameters
    if odd := [name for name in one | other if name not in pair.names]:
        shapes = [each[odd[0]].weight.shape if odd[0] in each else "missing" for each in (one, other)]
        found.differ(_FIRST, odd[0], f"it is {shapes[0]} in A, and {shapes[1]} in B; {len(odd)} such parameters")
        return False
    values = {name: (one[name].weight, other[name].weight) for name in one}
    buffers = {name: (own, pair.other.buffers.get(name, own)) for name, own in pair.one.buffers.items()}
    values |= {
        name: both for name, both in buffers.items() if both[0] is not both[1] and both[0].shape == both[1].shape
    }
    errors = {name: _error(pair, *both) for name, both in values.items()}
    wrong = [name for name, (error, limit) in errors.items() if not error <= limit]
    cast = _cast_between(pair, [values[name] for name in wrong]) if wrong else None
    if wrong and not cast and set(wrong) <= set(pair.trained) and pair.number > 1:
        limit = (_COARSE_DRIFT if pair.tolerance.is_coarse else _DRIFT) * math.sqrt(pair.number)
        if 0 < (drift := max(_drift_of(pair, name) for name in wrong)) <= limit:
            found.same(_FIRST, "equal within the rounding error of the earlier steps", drift, limit)
            return True
    if wrong:
        seen = "; ".join(filter(None, [cast, f"{len(wrong)} of {count(len(values), 'tensor')} differ"]))
        if (pair.a.run.skipped > 0) != (pair.b.run.skipped > 0) and not cast:
            seen += ". A resume must load the checkpoint that the uninterrupted run saves after the skipped steps"
        found.differ(_FIRST, wrong[0], seen, *errors[wrong[0]])
    else:
        found.same(_FIRST, count(len(values), "tensor"), *max(errors.values(), key=lambda each: each[0] / each[1]))
    return not wrong


def _error(pair: StepPair, one: Values, other: Values) -> tuple[float, float]:
    """The relative distance and its limit. Runs that keep a weight in two dtypes may differ by the cast."""
    first, second = pair.a.stored(one.sample), pair.b.stored(other.sample)
    sketches = [each.nan_to_num(0, 1e30, -1e30) for each in (pair.a.read(one.sketch), pair.b.read(other.sketch))]
    error = norm_of(sketches[0] - sketches[1]) / (max(map(norm_of, sketches)) or 1.0)
    if first.dtype == second.dtype or not first.is_floating_point():
        return error, 8 * FLOAT32_EPSILON
    own = likeness(Weight(first), Weight(second), (first.dtype, second.dtype))
    if own.kind in ("equal", "rounded"):
        return error, own.limit
    return max(own.error, error), min(own.limit, own.error / 2)


def _drift_of(pair: StepPair, name: str) -> float:
    """The typical distance between a weight's values, in updates. It is infinite if no steps could explain one.

    Values whose gradient is all rounding, as a key's bias, part by a whole update in every step.
    """
    one, other = pair.one.parameters[name], pair.other.parameters[name]
    assert one.update is not None
    weight = pair.a.read(one.weight.sample)
    distances = (pair.b.read(other.weight.sample) - weight).abs()
    updates = (pair.a.read(one.update.after) - weight).abs()
    if not updates.any() or not distances.max() <= 4 * pair.number * updates.max():
        return math.inf
    return max(float(distances.median() / updates.square().mean().sqrt()), 1e-30)


def _cast_between(pair: StepPair, values: list[tuple[Values, Values]]) -> str | None:
    """A clause, if one run's weights are the other's after a trip through 16 bits, as by a checkpoint."""
    first = torch.cat([pair.a.read(one.sample) for one, _ in values]).float()
    second = torch.cat([pair.b.read(other.sample) for _, other in values]).float()
    for exact, rounded, labels in ((first, second, "BA"), (second, first, "AB")):
        dtype = precision_of(rounded)
        if dtype != precision_of(exact) and norm_of(rounded - exact) <= torch.finfo(dtype).eps * norm_of(exact):
            return f"{labels[0]}'s are {labels[1]}'s rounded to {dtype_name(dtype)}"
    return None


def compare_gradients(pair: StepPair, growth: float, spread: float, *, clipped: bool = False) -> GradientVerdict | None:
    """The judge takes A's for the truth. `spread` is how far the gradients at the targets are apart already."""
    actual, truth, noisy = {}, {}, {}
    for name in pair.names:
        one, other = pair.one.parameters[name], pair.other.parameters[name]
        factors = (one.clip_factor, other.clip_factor) if clipped else (1.0, 1.0)
        if other.gradient:
            actual[name] = (pair.b.read(other.gradient.sketch) * factors[1]).detach
        if one.gradient:
            truth[name] = pair.a.read(one.gradient.sketch) * factors[0]
            sides = zip((pair.a, pair.b), (one, other), factors, strict=True)
            noises = [record.read(each.noise) * factor for record, each, factor in sides if each.noise]
            # A parameter outside the models has no replay, and gets the others' typical noise.
            noisy[name] = truth[name] * (1 + spread) + growth * max(noises, key=norm_of, default=0.0)
    if not truth and not actual:
        return None
    verdict = judge_gradients(actual, truth, noisy, pair.tolerance)
    if not verdict.check.passed and (name := verdict.check.where or ""):
        wrong = sum(not (layer.error or 0) <= (layer.limit or 0) for layer in verdict.layers)
        seen = _likeness(truth.get(name), actual[name]() if name in actual else None)
        verdict.check.detail = "; ".join(filter(None, [seen, f"{wrong} of {len(verdict.layers)} parameters differ"]))
    return verdict


def _likeness(one: torch.Tensor | None, other: torch.Tensor | None) -> str | None:
    """Only the scale is told, since a sketch has mixed the rows and columns."""
    if one is None or other is None:
        return f"it trains only in {'B' if one is None else 'A'}"
    return explain_scale(other, one, "A", unexplained=0.25)
