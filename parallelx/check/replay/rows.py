"""Checks that each row of a step is there once: not on several data ranks, and not twice on one."""

import collections
import itertools
import zlib

import torch

from parallelx.check.record import MicroBatch, RecordedStep, WatchedCall
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.losses import Loss, rows_in
from parallelx.data.batch import IGNORED_LABEL
from parallelx.result import Check
from parallelx.utils.trees import raw_bytes

# These say nothing about which row it is.
_SETTINGS = ("cache_position", "logits_to_keep", "cu_seq")
# Rows with fewer values than this may well be equal by chance.
_TELLING_VALUES = 8
_CHANCE = 1e-3
# A row's checksum, and the number of values in its largest entry.
Row = tuple[int, int]


def check_tensor_ranks_rows(step: RecordedStep, model: int, findings: ScriptFindings) -> bool:
    stages = [each.models[model].setup.stage for each in step.ranks]
    sections = [[call.section for call in each.calls if call.model == model and not call.is_fed] for each in step.ranks]
    for first, *others in step.groups:
        for rank in others:
            if stages[rank] == stages[first] and sections[rank] != sections[first]:
                seen = f"ranks {first} and {rank} each hold a shard of the same layers, but are given different inputs."
                findings.fail("rows", f"rank {rank}", "tensor ranks with different rows", seen, step.number)
                return False
    return True


def check_data_ranks_rows(steps: list[RecordedStep], findings: ScriptFindings) -> None:
    """Fail if two data ranks share their rows in every step. Small data sets repeat some rows by chance."""
    groups = steps[0].groups
    if len(groups) == 1:
        return
    rows: list[list[list[Row]]] = [[[] for _ in steps] for _ in groups]
    for at, step in enumerate(steps):
        for batch in step.micro_batches():
            rows[batch.data_rank][at] += _rows_of(batch, step)
    for one, other in itertools.combinations(range(len(groups)), 2):
        if all(map(_are_shared, rows[one], rows[other])):
            shared = sum(sum(row in theirs for row in own) for own, theirs in zip(rows[one], rows[other], strict=True))
            seen = (
                f"{shared} of the {sum(map(len, rows[one]))} rows of rank {groups[one][0]} also went to rank "
                f"{groups[other][0]} in the same step, so that rank adds work and no data."
            )
            return findings.fail("rows", f"rank {groups[other][0]}", "same rows on every rank", seen)
    # An epoch may end among the steps.
    for number in range(len(steps), 0, -1):
        if overlap := _overlap([[row for in_step in own[:number] for row in in_step] for own in rows]):
            return findings.fail("rows", "the sampler", "same rows on every rank", overlap)
    if _have_same_labels(steps):
        findings.note(
            "The data ranks had the same labels in every step. If their inputs differ only by random augmentation, "
            "they have the same rows, and need a DistributedSampler."
        )
    total = sum(len(own) for rank in rows for own in rank)
    findings.add(Check("rows", True, None, None, detail=f"{total} rows, divided among {len(groups)} data ranks"))


def check_repeats(steps: list[RecordedStep], losses: list[list[Loss]], findings: ScriptFindings) -> None:
    """Fail if rows come twice on a rank: in every step, or in two steps one after the other.

    Rows that are equal by chance, or in a small data set, repeat between all steps alike.
    """
    counts = [
        collections.Counter(row for loss in own for row in _distinct_views(loss, step))
        for step, own in zip(steps, losses, strict=True)
    ]
    telling = [[number for (_, (_, size)), number in each.items() if size >= _TELLING_VALUES] for each in counts]
    copies, total = [sum(numbers) - len(numbers) for numbers in telling], sum(each.total() for each in counts)
    # Under other losses, a sampled completion may equal another, and a batch may serve for several steps.
    is_usual = not any(loss.obstacle for own in losses for loss in own)
    least = 0.25 if is_usual else 0.5
    are_equal = [one == other for one, other in itertools.pairwise(counts)]
    if all(each and number >= least * each.total() for number, each in zip(copies, counts, strict=True)):
        seen = f"{sum(copies)} of the {total} rows were copies of another in the same step, on the same rank."
        if _chance_within(counts) > 4 * _chance_between(counts):
            findings.fail("rows", "the data loader", "repeated rows", seen, size=sum(copies) / total)
        else:
            findings.note(f"{seen} They repeat between steps too, as those of a small data set do.")
    elif any(are_equal) and all(telling):
        seen = f"steps {are_equal.index(True) + 1} and {are_equal.index(True) + 2} had the same rows."
        if is_usual and not all(are_equal):
            findings.fail("rows", "the data loader", "repeated rows", seen)
        elif is_usual:
            findings.note(
                f"{seen.capitalize()} Is the data that small, or do the loader's workers each read all of it?"
            )


def _chance_within(counts: list[collections.Counter]) -> float:
    """That two rows of one step are equal."""
    equal = sum(number * (number - 1) for each in counts for number in each.values())
    return equal / sum(each.total() * (each.total() - 1) for each in counts)


def _chance_between(counts: list[collections.Counter]) -> float:
    pairs = list(itertools.combinations(counts, 2))
    equal = sum(number * other[row] for one, other in pairs for row, number in one.items())
    return equal / max(1, sum(one.total() * other.total() for one, other in pairs))


def _distinct_views(loss: Loss, step: RecordedStep) -> list[tuple[int, Row]]:
    """The micro-batch's rows, with its data rank. A loss that compares views of one row has that row once."""
    rows = _rows_of(loss.batch, step)
    has_distance = len({term.kind for _, term in loss.terms}) > 1
    compares_rows = has_distance or loss.obstacle or loss.main[0].classes in (len(rows), len(rows) // 2)
    return [(loss.batch.data_rank, row) for row in (dict.fromkeys(rows) if compares_rows else rows)]


def _overlap(rows: list[list[Row]]) -> str | None:
    """Describe it, if many rows go to several ranks and none comes twice on one, as when each shuffles in its own way.

    Equal rows in the data would fall on the same rank as often as on any other.
    """
    telling = [[row for row in own if row[1] >= _TELLING_VALUES] for own in rows]
    total = sum(map(len, telling))
    shared = total - len({row for own in telling for row in own})
    if any(len(set(own)) < len(own) for own in telling) or (1 - 1 / len(rows)) ** shared > _CHANCE:
        return None
    return f"{shared} of the {total} rows also went to another rank, so the ranks' parts of the data overlap."


def _have_same_labels(steps: list[RecordedStep]) -> bool:
    labels = collections.defaultdict[int, list[int]](list)
    for batch in (batch for step in steps for batch in step.micro_batches()):
        for call in batch.calls:
            given = [call.tensors().get("labels"), *(term.labels for term in call.terms)]
            labels[batch.data_rank] += [zlib.crc32(raw_bytes(each)) for each in given if each is not None]
    return len(labels) > 1 and all(labels.values()) and len(set(map(tuple, labels.values()))) == 1


def _are_shared(own: list[Row], theirs: list[Row]) -> bool:
    has_repeats = len(set(own)) < len(own) or len(set(theirs)) < len(theirs)
    return bool(own) and (own == theirs or (not has_repeats and 2 * len(set(own) & set(theirs)) >= len(own)))


def entering_calls(batch: MicroBatch) -> list[WatchedCall]:
    """The calls by which the micro-batch's rows enter the models."""
    calls = [call for call in batch.calls if call.path is not None and not call.is_fed and call.inputs.tensors]
    if not calls:
        return []
    # An embedding of positions is called with fewer values than one of tokens.
    largest = max(calls, key=lambda call: torch.Size(call.inputs.tensors[0].shape).numel())
    return [call for call in calls if rows_in(call) == rows_in(largest)]


def _rows_of(batch: MicroBatch, step: RecordedStep) -> list[Row]:
    """Each row of the micro-batch, as all the calls that it enters by have it."""
    each = [_checksums(call, step) for call in entering_calls(batch)]
    return [(hash(same), max(size for _, size in same)) for same in zip(*each, strict=True)]


def _checksums(call: WatchedCall, step: RecordedStep) -> list[Row]:
    """Each row without its padding, and without the masks that each rank draws for a masked model."""
    given, rows = call.tensors(), rows_in(call)
    is_masked = call.model in step.first.models and step.first.models[call.model].name.endswith("MaskedLM")
    if is_masked and {"input_ids", "labels"} <= given.keys():
        labels = given.pop("labels")
        given["input_ids"] = labels.where(labels != IGNORED_LABEL, given["input_ids"])
    mask = given.get("attention_mask")
    values = [each for name, each in given.items() if each.shape[:1] == (rows,) and not name.startswith(_SETTINGS)]
    found = []
    for row in range(rows):
        parts = [
            each[row][mask[row].bool()] if mask is not None and mask.shape == each.shape[:2] else each[row]
            for each in values
        ]
        found.append((zlib.crc32(b"".join(map(raw_bytes, parts))), max((part.numel() for part in parts), default=0)))
    return found
