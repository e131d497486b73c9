"""Hands a script's updates to the replay, and finds the faults of updates that only a script can have."""

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parallelx.check.replay.clipping import gradient
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.recorded import RecordedStep
from parallelx.jobs.reporting.text import count
from parallelx.parallel.training.optimizer import ELEMENTWISE
from parallelx.result import Check
from parallelx.verdict.compare.updates import STEP_LIMIT
from parallelx.verdict.record.step import ParameterState, Update
from parallelx.verdict.record.tensor_file import sample_of
from parallelx.verdict.updates import judge_updates

# Of a larger parameter, an elementwise optimizer is replayed on this many values.
_SAMPLED = 2**18


def check_updates(steps: list[RecordedStep], findings: ScriptFindings) -> None:
    """Replay every update, and compare the weights and the optimizer state that it leaves."""
    verdict = judge_updates([update for step in steps for update in _updates_in(step)])
    for check in verdict.checks:
        findings.add(check, check.step)
    findings.note_resolution("updates", STEP_LIMIT)
    if not verdict.has_moved:
        findings.note("No weight moved in these steps, as at the start of a warm-up. Raise --steps to check an update.")


def check_stale_parameters(step: RecordedStep, findings: ScriptFindings) -> None:
    """Fail if the optimizer or the clipping has parameters from before sharding, which get no gradient."""
    parameters = step.first.parameters
    holders = {
        "the optimizer": {name for name, each in parameters.items() if each.update},
        "the clipping": {name for clip in step.first.clips for name in clip.names},
    }
    for holder, held in holders.items():
        idle = {each.weight.shape for name in held if not (each := parameters[name]).aliases and not each.gradient}
        missed = [name for name, each in parameters.items() if each.gradient and name not in held]
        if missed := [name for name in missed if parameters[name].weight.shape in idle]:
            seen = f"{holder} lacks {count(len(missed), 'parameter')}, such as {missed[0]}, and has old copies of them."
            findings.fail("weights", missed[0], "stale parameters", seen, step.number)


def check_updates_persist(steps: list[RecordedStep], findings: ScriptFindings) -> None:
    """Fail if a weight is back at its old value when the next step starts. Any other change between steps is noted."""
    changed = []
    for earlier, step in itertools.pairwise(steps):
        for name in (each for each in earlier.first.parameters if each in step.first.parameters):
            before = earlier.first.parameters[name]
            now = step.first.parameters[name].weight
            if before.update and before.update.after and not now.equals(before.update.after):
                if now.equals(before.weight):
                    findings.add(Check("weights", False, None, None, name, "the update was undone"), earlier.number)
                    return
                changed.append(name)
    if changed:
        findings.note(f"The script changes {changed[0]} between steps. That change was not checked.")


def _updates_in(step: RecordedStep) -> Iterator[Update]:
    """One update for each optimizer that stepped."""
    recorded = {name: each.update for name, each in step.first.parameters.items() if each.update}
    for optimizer in dict.fromkeys(update.optimizer for update in recorded.values()):
        assert optimizer is not None
        own = {name: update for name, update in recorded.items() if update.optimizer == optimizer}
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
        return functools.partial(gradient, step.first, name, clipped=True)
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
