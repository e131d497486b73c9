"""Compares the ranks with each other: the same weights and gradients, and different rows."""

import collections
import itertools
import math
import zlib
from collections.abc import Callable

import torch

from parallelx.check.record import Parameter, RecordedStep, WatchedCall, WholeTensor
from parallelx.check.replay.findings import ScriptFindings
from parallelx.data.batch import IGNORED_LABEL, Batch
from parallelx.errors import Unsupported
from parallelx.jobs.reporting.text import count
from parallelx.result import Check
from parallelx.utils.trees import raw_bytes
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
    groups = step.groups(min(step.first.models))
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


def check_tensor_ranks_rows(step: RecordedStep, model: int, findings: ScriptFindings) -> bool:
    stages = [each.models[model].setup.stage for each in step.ranks]
    sections = [[call.section for call in each.calls if call.model == model] for each in step.ranks]
    for first, *others in step.groups(model):
        for rank in others:
            if stages[rank] == stages[first] and sections[rank] != sections[first]:
                seen = f"ranks {first} and {rank} each hold a part of the same layers, and are given different inputs."
                findings.fail("rows", f"rank {rank}", "tensor ranks with different rows", seen, step.number)
                return False
    return True


def check_rows(steps: list[RecordedStep], model: int, findings: ScriptFindings) -> None:
    """Fail if two data ranks share their rows in every step. Small data sets repeat some rows by chance."""
    groups, is_masked = steps[0].groups(model), steps[0].first.models[model].name.endswith("MaskedLM")
    if len(groups) == 1:
        return
    rows: list[list[list[int]]] = [[[] for _ in steps] for _ in groups]
    for at, step in enumerate(steps):
        for batch in (each for each in step.micro_batches(model) if each.call.has_gradient()):
            rows[batch.data_rank][at] += _row_checksums(batch.call, is_masked)
    for one, other in itertools.combinations(range(len(groups)), 2):
        if all(map(_are_shared, rows[one], rows[other])):
            shared = sum(sum(row in theirs for row in own) for own, theirs in zip(rows[one], rows[other], strict=True))
            seen = (
                f"{shared} of the {sum(map(len, rows[one]))} rows of rank {groups[one][0]} also went to rank "
                f"{groups[other][0]} in the same step, so that rank adds work and no data."
            )
            return findings.fail("rows", f"rank {groups[other][0]}", "same rows on every rank", seen)
    if _have_same_labels(steps, model):
        findings.note(
            "The data ranks had the same labels in every step. If their inputs differ only by random augmentation, "
            "they have the same rows, and need a DistributedSampler."
        )
    total = sum(len(own) for rank in rows for own in rank)
    findings.add(Check("rows", True, None, None, detail=f"{total} rows, divided among {len(groups)} data ranks"))


def _have_same_labels(steps: list[RecordedStep], model: int) -> bool:
    labels = collections.defaultdict(list)
    for batch in (batch for step in steps for batch in step.micro_batches(model)):
        if isinstance(own := batch.call.inputs().get("labels"), torch.Tensor):
            labels[batch.data_rank].append(zlib.crc32(raw_bytes(own).data))
    return len(labels) > 1 and len(set(map(tuple, labels.values()))) == 1


def _are_shared(own: list[int], theirs: list[int]) -> bool:
    has_repeats = len(set(own)) < len(own) or len(set(theirs)) < len(theirs)
    return bool(own) and (own == theirs or (not has_repeats and 2 * len(set(own) & set(theirs)) >= len(own)))


def _row_checksums(call: WatchedCall, is_masked: bool) -> list[int]:
    """A checksum of each row, without its padding and without the masks that each rank draws for a masked model."""
    batch = Batch(call.inputs())
    if is_masked and "input_ids" in batch and batch.get("labels") is not None:
        batch["input_ids"] = batch["labels"].where(batch["labels"] != IGNORED_LABEL, batch["input_ids"])
        del batch["labels"]
    mask = batch.get("attention_mask")
    names = [name for name in batch if isinstance(batch[name], torch.Tensor) and batch.row_dim(name) == 0]

    def unpadded(value: torch.Tensor, row: int) -> torch.Tensor:
        return value[row][mask[row].bool()] if mask is not None and mask.shape == value.shape[:2] else value[row]

    rows = range(batch.rows)
    return [zlib.crc32(b"".join(raw_bytes(unpadded(batch[name], row)).tobytes() for name in names)) for row in rows]
