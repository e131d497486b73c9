"""Compares what follows two steps' gradients: the optimizers' settings, their state, and their updates."""

import collections
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.check.kept import KeptUpdate
from parallelx.diff.findings import Differences, both
from parallelx.diff.runs.matching import StepPair
from parallelx.diff.runs.record import Record
from parallelx.jobs.reporting.text import count
from parallelx.result import Check, worst_of
from parallelx.verdict.compare.distance import explain_scale, norm_of
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.compare.updates import STEP_LIMIT

_STATE = "optimizer state"
# These choose a kernel, or are a scheduler's own.
_WITHOUT_EFFECT = {
    *("lr", "foreach", "fused", "capturable", "differentiable", "step", "param_names", "name"),
    *("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "decoupled_weight_decay"),
}
# An optimizer that mixes a parameter's values, as Muon does, may have noise of its own and magnify the gradient's.
_MIXING_LIMIT, _MAGNIFIED = 0.1, 30
# How far all parameters' state may be apart after earlier steps, if the weights are not the same to the bit.
_DRIFTED_STATE, _COARSE_DRIFTED_STATE = 0.05, 0.3


def compare_optimizers(pair: StepPair, found: Differences) -> bool:
    """The clipping, the learning rates and the other settings. Returns whether all agree."""
    updates, before = _updates(pair), len([each for each in found.comparisons if not each.passed])
    if pair.one.clipping != pair.other.clipping and pair.one.clipping and pair.other.clipping:
        seen = f"A clips {' and '.join(pair.one.clipping)}, and B {' and '.join(pair.other.clipping)}"
        found.differ("clipping", "its threshold", seen, step=pair.number)
    if odd := [name for name in pair.names if (name in updates) != any(_has_update(pair, name))]:
        seen = f"only {'A' if pair.one.parameters[odd[0]].update else 'B'} updates it; {len(odd)} such parameters"
        found.differ("optimizer settings", odd[0], seen, step=pair.number)
    keys = {key for one, other in updates.values() for key in one.settings.keys() & other.settings.keys()}
    for check, own in (("learning rates", {"lr"}), ("optimizer settings", keys - _WITHOUT_EFFECT)):
        wrong = {key: _other_setting(updates, key) for key in sorted(own)}
        if key := next(filter(wrong.__getitem__, wrong), None):
            one, other = updates[wrong[key][0]]
            seen = f"{key} is {one.settings[key]} in A, and {other.settings[key]} in B"
            seen += f", for {len(wrong[key])} of {count(len(updates), 'parameter')}"
            found.differ(check, wrong[key][0], seen, step=pair.number)
        elif updates:
            found.same(check, None)
    return before == len([each for each in found.comparisons if not each.passed])


def _has_update(pair: StepPair, name: str) -> list[bool]:
    return [step.parameters[name].update is not None for step in (pair.one, pair.other)]


def _updates(pair: StepPair) -> dict[str, tuple[KeptUpdate, KeptUpdate]]:
    pairs = {name: (pair.one.parameters[name].update, pair.other.parameters[name].update) for name in pair.names}
    return {name: (one, other) for name, (one, other) in pairs.items() if one and other}


def _other_setting(updates: dict[str, tuple[KeptUpdate, KeptUpdate]], key: str) -> list[str]:
    known = {name: [each.settings.get(key) for each in pair] for name, pair in updates.items()}
    return [name for name, values in known.items() if None not in values and not _are_close(*values)]


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_close, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        # One may have been kept in float32.
        return math.isclose(one, other, rel_tol=2e-7)
    # An object's text may have its address.
    return one == other or (isinstance(one, str) and " at 0x" in one)


def compare_first_state(pair: StepPair, found: Differences) -> bool:
    """The state that each optimizer starts from, if either has a past."""
    checks = []
    # By key and parameter, the state's distance and its size.
    distances: dict[str, dict[str, tuple[float, float]]] = collections.defaultdict(dict)
    for name, (one, other) in _updates(pair).items():
        has_past = [_has_past(pair.a, one), _has_past(pair.b, other)]
        counts = [each.counters.get("step") for each in (one, other)]
        if has_past[0] != has_past[1]:
            lacking, having = ("B", "A") if has_past[0] else ("A", "B")
            seen = f"{lacking} starts without the optimizer state that {having} has"
            checks.append(Check(_STATE, False, None, None, name, seen))
        elif counts[0] != counts[1] and all(counts):
            checks.append(Check(_STATE, False, None, None, name, f"its step count differs: {both(*counts)}"))
        elif has_past[0]:
            checks.append(Check(_STATE, True, None, None))
            for key in (key for key in one.state if key in other.state):
                first, second = pair.a.read(one.state[key]), pair.b.read(other.state[key])
                if first.shape == second.shape:
                    distances[key][name] = norm_of(first - second), max(norm_of(first), norm_of(second))
    is_drifted = bool(pair.distance(pair.trained)[0])
    for key, own in distances.items():
        shares = {name: distance / (size or 1.0) for name, (distance, size) in own.items()}
        worst = max(shares, key=shares.__getitem__)
        error, limit = shares[worst], STEP_LIMIT
        if is_drifted:
            error = statistics.median(shares.values())
            limit = _COARSE_DRIFTED_STATE if pair.tolerance.is_coarse else _DRIFTED_STATE
        checks.append(verdict_on(_STATE, error, limit, worst, f"its {key} differs"))
    if checks:
        found.add(worst_of(checks), pair.number)
    return all(check.passed for check in checks)


def _has_past(record: Record, update: KeptUpdate) -> bool:
    """Some engines make a state of zeros before the first step."""
    if update.state:
        return any(bool(record.stored(each).any()) for each in update.state.values())
    return update.has_state and update.counters.get("step") != 0


@dataclass
class UpdateComparison:
    """Compares updates on the half of each weight's values whose gradients have agreed best so far.

    Where a gradient is near zero, Adam turns its rounding into a step of the full size, in either direction.
    """

    # By parameter, each sampled gradient's largest relative disagreement in any step.
    _disagreement: dict[str, torch.Tensor] = field(default_factory=dict)

    def compare(self, pair: StepPair, found: Differences) -> bool:
        updates = _updates(pair)
        checks = [self._compare(pair, name, *own) for name, own in updates.items()]
        if not checks:
            return True
        check = worst_of(checks)
        if check.passed:
            check.detail = count(len(checks), "parameter")
        else:
            one, other = updates[check.where or ""]
            kinds = f"A has {one.optimizer} and B {other.optimizer}" if one.optimizer != other.optimizer else None
            kinds = kinds or ("the optimizers' code differs" if _has_other_code(pair, one, other) else None)
            wrong = f"{sum(not each.passed for each in checks)} of {len(checks)} parameters differ"
            check.detail = "; ".join(filter(None, [check.detail, kinds, wrong]))
        found.add(check, pair.number)
        return check.passed

    def _compare(self, pair: StepPair, name: str, one: KeptUpdate, other: KeptUpdate) -> Check:
        own, theirs = pair.one.parameters[name], pair.other.parameters[name]
        weight = pair.a.read(own.weight.sample)
        first = pair.a.read(one.after) - weight
        second = pair.b.read(other.after) - pair.b.read(theirs.weight.sample)
        gradients = [
            record.read(each.gradient.sample) * each.clip_factor if each.gradient else torch.zeros_like(weight)
            for record, each in ((pair.a, own), (pair.b, theirs))
        ]
        now = ((gradients[0] - gradients[1]).abs() / gradients[0].abs().maximum(gradients[1].abs())).nan_to_num(0)
        disagreement = self._disagreement[name] = now.maximum(self._disagreement.get(name, now))
        # Values without a gradient, as an embedding's unused rows, agree in any case.
        active = disagreement[(gradients[0] != 0) | (gradients[1] != 0)]
        worst = float(active.median()) if len(active) else 0.0
        kept = disagreement <= worst
        is_elementwise = all(each.is_elementwise or "Adam" in each.optimizer for each in (one, other))
        first, second, weight = (each[kept] if is_elementwise else each for each in (first, second, weight))
        size = max(norm_of(first), norm_of(second))
        if not size:
            return Check("updates", True, 0.0, STEP_LIMIT)
        epsilon = max(torch.finfo(getattr(torch, each.after.dtype)).eps for each in (one, other))
        rounding = epsilon * norm_of(weight) / size + 2 * pair.tolerance.multiple * worst
        if one.is_elementwise and other.is_elementwise:
            limit = STEP_LIMIT + rounding
        elif one.optimizer == other.optimizer and not _has_other_code(pair, one, other):
            # Each check has replayed that same code, so this need only show what it has missed.
            limit = _MIXING_LIMIT + rounding + _MAGNIFIED * worst
        else:
            limit = 10 * STEP_LIMIT + rounding
        return verdict_on("updates", norm_of(first - second) / size, limit, name, explain_scale(second, first, "A"))


def _has_other_code(pair: StepPair, one: KeptUpdate, other: KeptUpdate) -> bool:
    return one.code != other.code and pair.a.run.versions["python"] == pair.b.run.versions["python"]
