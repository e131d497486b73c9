"""Compares the ranks with each other: the same weights, optimizer states and gradients."""

import math
from collections.abc import Callable
from typing import Any

from parallelx.check.faults import LOCAL_SGD
from parallelx.check.record import Parameter, ParameterUpdate, RecordedStep, Step, WholeTensor
from parallelx.check.replay.findings import ScriptFindings
from parallelx.errors import Unsupported
from parallelx.jobs.reporting.text import count
from parallelx.result import Check
from parallelx.verdict.compare.replicas import REPLICA_LIMIT, fingerprint_difference
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on

Select = Callable[[Parameter], WholeTensor | None]


def check_same_models(step: RecordedStep) -> None:
    for rank, other in enumerate(step.ranks):
        if other.models.keys() != step.first.models.keys() or other.parameters.keys() != step.first.parameters.keys():
            raise Unsupported(
                f"In step {step.number}, rank {rank} trains other parameters than rank 0, as in a pipeline. Only the "
                "pipelines of parallelize can be watched."
            )


def start_alike(step: RecordedStep) -> bool:
    return _compare(step, "", lambda each: each.weight, REPLICA_LIMIT)[0].passed


def check_first_weights(step: RecordedStep, findings: ScriptFindings) -> bool:
    check, rank, names = _compare(step, "first weights", lambda each: each.weight, REPLICA_LIMIT)
    findings.add(check, is_explained=True)
    if names:
        findings.diagnose("different first weights", f"rank {rank} and rank 0 start with {_some(names, 'weight')}.")
    return check.passed


def check_gradients_agree(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Check that all ranks have the same gradients.

    Tensor ranks get some room: each computes its own copy of some, and a GPU's sums may round differently.
    """
    groups = step.groups
    limit = Tolerance.of(step.rounding).limit(0.0) if len(groups) < len(step.ranks) else REPLICA_LIMIT
    check, rank, names = _compare(step, "replicas", _applied_gradient, limit)
    is_data_rank = rank not in groups[0]
    if names and is_data_rank:
        seen = f"rank {rank} and rank 0 take step {step.number} with {_some(names, 'gradient')}."
        findings.diagnose("gradients not synchronised", seen)
    check.detail = f"rank {rank} and rank 0 have different gradients" if names else None
    findings.add(check, step.number, is_explained=is_data_rank)
    return check.passed


def check_weights_agree(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Check that all ranks have the same weights after the update.

    Where their gradients differ by rounding, the limit is wider, since Adam magnifies that.
    """
    is_exact = _compare(step, "replicas", _applied_gradient, REPLICA_LIMIT)[0].passed
    limit = REPLICA_LIMIT if is_exact else Tolerance.of(step.rounding).limit(1e-5)
    check, rank, names = _compare(
        step, "replicas", lambda each: each.update.after if each.update else each.weight, limit
    )
    seen = _other_setting(step, names[0], rank) if names else None
    if seen:
        findings.diagnose("different optimizer settings", seen)
    check.detail = f"rank {rank} and rank 0 have different weights" if names else None
    findings.add(check, step.number, is_explained=bool(seen))
    return check.passed


def _other_setting(step: RecordedStep, name: str, rank: int) -> str | None:
    """Describe the first of the optimizer's settings for this parameter in which `rank` differs from rank 0."""
    updates = (step.ranks[at].parameters[name].update for at in (0, rank))
    first, other = (update.settings if update else {} for update in updates)
    for key in first:
        if first[key] != other.get(key):
            shown = [f"{value:.4g}" if isinstance(value, float) else value for value in (first[key], other.get(key))]
            return f"in step {step.number}, {key} is {shown[0]} on rank 0 and {shown[1]} on rank {rank}."
    return None


def _applied_gradient(parameter: Parameter) -> WholeTensor | None:
    return parameter.gradient if parameter.update else None


def _compare(step: RecordedStep, name: str, select: Select, limit: float) -> tuple[Check, int, list[str]]:
    """Compare every rank with rank 0. Also returns the first rank that differs, and the parameters in which it does."""
    worst = 0.0
    for rank, other in enumerate(step.ranks[1:], 1):
        errors = {
            key: _difference(select(other.parameters[key]), select(own)) for key, own in step.first.parameters.items()
        }
        if wrong := [key for key, error in errors.items() if not error <= limit]:
            return verdict_on(name, errors[wrong[0]], limit, wrong[0]), rank, wrong
        worst = max(worst, *errors.values())
    return verdict_on(name, worst, limit, ""), 0, []


def _difference(one: WholeTensor | None, other: WholeTensor | None) -> float:
    if one is None or other is None:
        return 0.0 if one is other else math.inf
    return fingerprint_difference(one.fingerprint, other.fingerprint)


def _some(names: list[str], noun: str) -> str:
    example = f"first {names[0]}" if len(names) > 1 else names[0]
    return f"{count(len(names), f'different {noun}')} ({example})"


def check_process_group(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Fail if the ranks train apart, since they have not met. They may share their gradients by other means."""
    agree = _compare(step, "replicas", _applied_gradient, REPLICA_LIMIT)[0].passed
    if step.first.has_process_group or (agree and not _have_same_inputs(step)):
        return True
    seen = f"the {len(step.ranks)} ranks share no process group, so each trains a model of its own."
    findings.fail("replicas", "the process group", "no process group", seen)
    return False


def _have_same_inputs(step: RecordedStep) -> bool:
    return len({tuple(call.section for call in rank.calls) for rank in step.ranks}) == 1


def check_optimizer_states(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Check that the optimizers of all ranks start from the same state."""
    for rank, other in enumerate(step.ranks[1:], 1):
        names = [name for name, own in step.updates.items() if _state(own) != _state(other.parameters[name].update)]
        if names:
            seen = f"the optimizer states of rank {rank} and rank 0 differ, for {count(len(names), 'parameter')}."
            findings.fail("optimizer state", names[0], "different optimizer states", seen)
            return False
    return True


def _state(update: ParameterUpdate | None) -> Any:
    if update is None or update.state_before is None:
        return None
    tensors: Any = update.state_before.tensors or {}
    counters = {key: repr(each) for key, each in update.state_before.counters.items()}
    return counters, {key: each.fingerprint for key, each in tensors.items()}


def follow_local_sgd(steps: list[RecordedStep], findings: ScriptFindings) -> list[RecordedStep] | None:
    """Under local SGD, the steps with only the ranks that share rank 0's gradients. Otherwise None."""
    peers = [[each for each in step.ranks if _share_gradients(each, step)] for step in steps]
    parted = [at for at, step in enumerate(steps) if len(peers[at]) < len(step.groups) == len(step.ranks)]
    if not parted or not (
        LOCAL_SGD in findings.accepted
        or steps[0].first.has_model_averager
        or any(_were_averaged(steps[at], steps[at + 1]) for at in parted if at + 1 < len(steps))
    ):
        return None
    what = "each rank takes its own steps and the weights are averaged, which is not one device's training. "
    findings.leave_unchecked(LOCAL_SGD, f"{what}Only rank 0's steps were checked.")
    return [RecordedStep(step.number, own) for step, own in zip(steps, peers, strict=True)]


def _share_gradients(rank: Step, step: RecordedStep) -> bool:
    return _compare(RecordedStep(step.number, [step.first, rank]), "", _applied_gradient, REPLICA_LIMIT)[0].passed


def _were_averaged(step: RecordedStep, later: RecordedStep) -> bool:
    """Whether the ranks start the later step from the same weights, and those are not what rank 0's update left."""
    weights = later.first.parameters
    has_changed = any(each.after and not each.after.equals(weights[name].weight) for name, each in step.updates.items())
    return has_changed and start_alike(later)
