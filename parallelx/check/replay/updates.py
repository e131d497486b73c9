"""Checks what follows the backward: the norm that gradients are clipped by, and the update."""

import dataclasses
import functools
import itertools
import math
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parallelx.check.record import Clip, ParameterUpdate, RecordedStep
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.rounding import check_rounding
from parallelx.jobs.reporting.text import count
from parallelx.result import Check
from parallelx.utils.optimizers import ELEMENTWISE
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.compare.updates import STEP_LIMIT
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import sample_of
from parallelx.verdict.updates import Update, judge_updates

# Of a larger parameter, an elementwise optimizer is replayed on this many values.
_SAMPLED = 2**18
# One long float32 sum is off by 1e-4, and a 16-bit norm is rounded at least twice.
_NORM_LIMIT, _NARROW_NORM_LIMIT = 2e-3, 2e-2


def check_clipping(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Check each clipping's norm, and return whether the gradients from before it can be recovered.

    Call it only if the ranks have equal gradients.
    """
    clips = [clip for each in step.ranks for clip in each.clips]
    if early := [clip for clip in clips if clip.is_early]:
        seen = "gradients are clipped between micro-batches, by the norm of a part of the step's gradient."
        findings.fail("gradient norm", "the clipping", "clipping during accumulation", seen, step.number)
        return all(clip.factor == 1 and clip.norm is not None for clip in early)
    for at, clip in enumerate(step.first.clips):
        if clip.norm is None:
            continue
        dtypes = [value.dtype for name in clip.names if (value := step.first.parameters[name].gradient)]
        is_narrow = any(dtype.itemsize == 2 for dtype in dtypes) or (clip.is_pending and step.dtype.itemsize == 2)
        limit = _NARROW_NORM_LIMIT if is_narrow else _NORM_LIMIT
        for rank, other in enumerate(step.ranks):
            norm = other.clips[at].norm if at < len(other.clips) else None
            if norm is not None and math.isfinite(norm) and not math.isclose(norm, clip.norm, rel_tol=limit / 100):
                seen = (
                    f"rank 0 clips by a norm of {clip.norm:.4g} and rank {rank} by {norm:.4g}; neither is the model's."
                )
                findings.fail("gradient norm", "the clipping", "clipping by one rank's norm", seen, step.number)
                return all(each.factor == 1 for each in clips)
        _check_norm(step, clip, limit, findings)
    return True


def _check_norm(step: RecordedStep, clip: Clip, limit: float, findings: ScriptFindings) -> None:
    assert clip.norm is not None
    earlier = step.first.clips[: step.first.clips.index(clip)]
    norms = []
    for name in clip.names:
        if step.first.parameters[name].gradient:
            values = step.first.gradient(name, clipped=False)
            norm = norm_of(values) if clip.norm_type == 2 else float(values.double().norm(clip.norm_type))
            norms.append(norm * math.prod(each.factor for each in earlier if name in each.names))
    own = float(torch.tensor(norms or [0.0], dtype=torch.float64).norm(clip.norm_type))
    if not math.isfinite(own) and not math.isfinite(clip.norm):
        return
    check = verdict_on("gradient norm", abs(clip.norm - own) / max(own, 1e-30), limit, "the clipping")
    scale, is_scaled = step.first.loss_scale, False
    if not check.passed:
        check.detail = f"it used a norm of {clip.norm:.4g}, where the gradients have {own:.4g}"
        if is_scaled := scale != 1 and math.isclose(clip.norm, own * scale, rel_tol=_NARROW_NORM_LIMIT):
            seen = f"a gradient of norm {own:.4g} is clipped as if it had {clip.norm:.4g}; the loss scale is {scale:g}."
            findings.diagnose("clipping scaled gradients", seen)
    findings.step(step.number).grad_norm = clip.norm
    findings.add(check, step.number, is_explained=is_scaled)


def check_updates(steps: list[RecordedStep], findings: ScriptFindings) -> None:
    """Replay every update, and compare the weights and the optimizer state that it leaves."""
    _check_stale_parameters(steps[0], findings)
    if "stale parameters" not in findings.diagnoses:
        _check_all_are_optimized(steps, findings)
    _check_updates_persist(steps, findings)
    has_moved = False
    for run in _unbroken_runs(steps, findings):
        verdict = judge_updates([update for step in run for update in _updates_in(step)])
        for check in verdict.checks:
            findings.add(check, check.step)
        has_moved |= verdict.has_moved
    findings.note_resolution("updates", STEP_LIMIT)
    check_rounding(steps, list(_updates_in(steps[0])), findings)
    if not has_moved and "update lost to rounding" not in findings.diagnoses:
        findings.note("No weight moved in these steps, as at the start of a warm-up. Raise --steps to check an update.")


def _check_all_are_optimized(steps: list[RecordedStep], findings: ScriptFindings) -> None:
    """Fail if a parameter gets gradients and is never updated. Optimizers may take turns."""
    updated = {name for step in steps for name in step.updates}
    sizes = {}
    for step in steps:
        for name, size in step.first.without_optimizer.items():
            # Only a parameter of a model that trains has the same name in the steps that update it.
            is_always = all(name in other.first.without_optimizer for other in steps)
            if is_always or (name in step.first.parameters and name not in updated):
                sizes[name] = size
    if not sizes:
        return
    trained = sum(math.prod(steps[0].first.parameters[name].weight.shape) for name in steps[0].updates)
    first, share = next(iter(sizes)), sum(sizes.values()) / (sum(sizes.values()) + trained)
    others = f", like {count(len(sizes) - 1, 'other parameter')}" if len(sizes) > 1 else ""
    seen = f"{first} has a gradient and no optimizer{others}. That is {share:.1%} of the weights that could train."
    findings.fail("weights", first, "parameter without optimizer", seen, size=share)


def _unbroken_runs(steps: list[RecordedStep], findings: ScriptFindings) -> list[list[RecordedStep]]:
    """Cut the steps wherever the optimizer has lost its state, and fail for that."""
    runs = [[steps[0]]]
    for earlier, step in itertools.pairwise(steps):
        before = earlier.updates
        lost = [name for name, each in step.updates.items() if name in before and _has_lost_state(before[name], each)]
        if lost:
            seen = (
                f"step {step.number} starts without the optimizer state that step {earlier.number} left, "
                f"for {len(lost)} of {count(len(step.updates), 'parameter')}."
            )
            findings.fail("optimizer state", lost[0], "optimizer state lost", seen, size=len(lost) / len(step.updates))
            # A state that was put back is not in the record.
            if any(step.updates[name].has_state for name in lost):
                break
            runs.append([])
        runs[-1].append(step)
    return runs


def _has_lost_state(earlier: ParameterUpdate, update: ParameterUpdate) -> bool:
    counts = [float(each.counters.get("step", 0)) if each else 0 for each in (earlier.state_after, update.state_before)]
    return earlier.keeps_state and (not update.has_state or (update.state_before is not None and counts[1] < counts[0]))


def _check_stale_parameters(step: RecordedStep, findings: ScriptFindings) -> None:
    """Fail if the optimizer or the clipping has parameters from before sharding, which get no gradient."""
    parameters = step.first.parameters
    clipped = {name for clip in step.first.clips for name in clip.names}
    for holder, held in (("the optimizer", set(step.updates)), ("the clipping", clipped)):
        idle = {each.weight.shape for name in held if not (each := parameters[name]).aliases and not each.gradient}
        missed = [name for name, each in parameters.items() if each.gradient and name not in held]
        if missed := [name for name in missed if parameters[name].weight.shape in idle]:
            seen = f"{holder} lacks {count(len(missed), 'parameter')}, such as {missed[0]}, and has old copies of them."
            findings.fail("weights", missed[0], "stale parameters", seen, step.number)


def _check_updates_persist(steps: list[RecordedStep], findings: ScriptFindings) -> None:
    """Fail if a weight is back at its old value when the next step starts. Any other change between steps is noted."""
    changed = []
    for earlier, step in itertools.pairwise(steps):
        for name, update in earlier.updates.items():
            now = step.first.parameters.get(name)
            if now and update.after and not now.weight.equals(update.after):
                if now.weight.equals(earlier.first.parameters[name].weight):
                    findings.add(Check("weights", False, None, None, name, "the update was undone"), earlier.number)
                    return
                changed.append(name)
    if changed:
        findings.note(f"The script changes {changed[0]} between steps. That change was not checked.")


def _updates_in(step: RecordedStep) -> Iterator[Update]:
    """One update for each optimizer that stepped."""
    for optimizer in dict.fromkeys(update.optimizer for update in step.updates.values()):
        assert optimizer is not None
        own = {name: update for name, update in step.updates.items() if update.optimizer == optimizer}
        kind = pickle.loads(optimizer.kind)
        part = _sampled if kind in ELEMENTWISE else lambda read: read
        gradients = {name: _applied_gradient(step, name) for name in own}
        yield Update(
            step.number,
            kind,
            functools.partial(optimizer.build, settings={name: update.settings for name, update in own.items()}),
            before={name: part(step.first.parameters[name].weight) for name in own},
            gradients={name: part(read) for name, read in gradients.items() if read},
            after={name: part(update.after) for name, update in own.items()},
            state_before={name: _part_of(each.state_before, part) for name, each in own.items() if each.state_before},
            state_after={name: _part_of(each.state_after, part) for name, each in own.items() if each.state_after},
        )


def _applied_gradient(step: RecordedStep, name: str) -> Callable | None:
    parameter = step.first.parameters[name]
    if parameter.gradient:
        return functools.partial(step.first.gradient, name, clipped=True)
    is_deepspeed = any(model.setup.engine == "deepspeed" for model in step.first.models.values())
    if is_deepspeed and parameter.weight.dtype != parameter.dtype:
        # Beside master weights, DeepSpeed takes a missing gradient for zero.
        return functools.partial(torch.zeros, parameter.weight.shape)
    return None


def _sampled(read: Any) -> Callable[[], torch.Tensor]:
    return lambda: sample_of(read(), _SAMPLED)


def _part_of(state: ParameterState, part: Callable) -> ParameterState:
    if state.tensors is None:
        return state
    return dataclasses.replace(state, tensors={key: part(read) for key, read in state.tensors.items()})
