"""Matches two steps' rows by their contents, and compares their labels and their modules' outputs."""

import collections
import dataclasses
import math
from dataclasses import dataclass

import torch

from parallelx.check.kept import OUTPUT, KeptRow, KeptStep
from parallelx.check.row_contents import digest
from parallelx.data.batch import IGNORED_LABEL
from parallelx.data.tokenizer_differences import parting
from parallelx.diff.findings import Differences
from parallelx.diff.runs.matching import Drift, StepPair
from parallelx.diff.runs.record import Record
from parallelx.jobs.reporting.text import count
from parallelx.result import LayerError
from parallelx.verdict.compare.distance import norm_of

# So many tokens in a row make two rows versions of one text.
_TELLING_TOKENS = 4
# From the same weights, the plain models' outputs are float32's, and have far less than the noise of 16 bits.
_SHARE_OF_COARSE_NOISE = 0.02
# An update changes a module's output by at most about this share.
_CHANGE_BY_AN_UPDATE = 0.1
# A step's rows by their key.
Rows = dict[str, list[KeptRow]]


@dataclass
class RowPair:
    """One row of both runs. Each side has it once for each time that the step does."""

    one: list[KeptRow]
    other: list[KeptRow]

    @property
    def place(self) -> str:
        return f"a row that A has in {self.one[0].micro_batch}"


def match_rows(pair: StepPair, found: Differences) -> tuple[list[RowPair], bool]:
    """The rows that both steps have, and whether those are all, with the same labels."""
    own, theirs = _by_key(pair.one), _by_key(pair.other)
    theirs = _with_ends_matched(pair, own, theirs)
    shared = [key for key in own if key in theirs]
    counts = [{key: sum(map(_counts, rows)) for key, rows in side.items()} for side in (own, theirs)]
    repeated = [key for key in shared if counts[0][key] != counts[1][key] and counts[0][key] and counts[1][key]]
    if repeated and own.keys() == theirs.keys():
        seen = f"they have the same rows, but not as often: {len(repeated)} come more often in one"
        found.differ("rows", f"step {pair.number}", f"{seen}; A has {len(pair.one.rows)} and B {len(pair.other.rows)}")
    elif own.keys() == theirs.keys():
        found.same("rows", f"{count(len(pair.one.rows), 'row')} in step {pair.number}, matched by content")
    else:
        sizes = f"A has {count(len(own), 'row')} and B {len(theirs)}, with {len(shared) or 'none'} in common"
        seen = "; ".join(filter(None, [_why_other_rows(pair, own, theirs), sizes]))
        found.differ("rows", f"step {pair.number}", seen)
    pairs, wrong = [], []
    for key in shared:
        names = sorted(own[key][0].labels.keys() & theirs[key][0].labels.keys())
        sides = _by_labels(pair.a, own[key], names), _by_labels(pair.b, theirs[key], names)
        if sides[0].keys() == sides[1].keys():
            pairs += [RowPair(sides[0][labels], sides[1][labels]) for labels in sides[0]]
        else:
            wrong.append((RowPair(_unmatched(*sides), _unmatched(*sides[::-1])), names))
    padded = [sum(row.padding_targets for row in step.rows) for step in (pair.one, pair.other)]
    if wrong:
        seen = f"{_label_difference(pair, *wrong[0])}; those of {len(wrong)} of {count(len(shared), 'row')} differ"
        found.differ("labels", wrong[0][0].place, seen, step=pair.number)
    elif padded[0] != padded[1] and own.keys() == theirs.keys():
        seen = f"{count(padded[0], 'position')} of padding count as target tokens in A, and {padded[1]} in B"
        found.differ("labels", "the padding", seen, step=pair.number)
    elif any(each.one[0].labels.keys() & each.other[0].labels.keys() for each in pairs):
        found.same("labels", None)
    return pairs + [each for each, _ in wrong], own.keys() == theirs.keys() and not (wrong or repeated)


def compare_modules(pair: StepPair, rows: list[RowPair], drift: Drift, found: Differences) -> None:
    """Name the first module that differs, if the model's output does."""
    sums: dict[str, torch.Tensor] = collections.defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for each in rows:
        one, other = _outputs(pair.a, each.one[0]), _outputs(pair.b, each.other[0])
        if each.one[0].width != each.other[0].width or _targets_of(each.one[0]) != _targets_of(each.other[0]):
            one.pop(OUTPUT, None)
        if len(_tokens(pair.a, each.one[0])) != len(_tokens(pair.b, each.other[0])):
            one = {name: one[name] for name in one if name == OUTPUT}
        for name in filter(other.__contains__, one):
            (first, noise), (second, other_noise) = one[name], other[name]
            sums[name] += torch.tensor([norm_of(first - second), norm_of(first), max(noise, other_noise)]).square()
    layers, tolerance, growth = [], pair.tolerance, drift.growth
    if tolerance.is_coarse and growth == 1 and pair.have_same_buffers and all(each.one[0].tokens for each in rows):
        growth = _SHARE_OF_COARSE_NOISE
        tolerance = dataclasses.replace(tolerance, floor=tolerance.floor * growth)
    for name, squares in sums.items():
        error, size, noise = squares.sqrt().tolist()
        limit = tolerance.limit(growth * noise / (size or 1), _CHANGE_BY_AN_UPDATE * drift.share)
        layers.append(LayerError(name, error / (size or 1), limit))
    wrong = [layer for layer in layers if not (layer.error or 0) <= (layer.limit or 0)]
    # Inside, equal runs may differ: padding on the left moves the rotary positions, for one.
    last = next((layer for layer in layers if layer.name == OUTPUT), layers[-1] if layers else None)
    if last in wrong:
        seen = f"its output is the first that differs, of {len(wrong)} among {len(layers)}"
        found.differ("modules", wrong[0].name, seen, wrong[0].error, wrong[0].limit, pair.number)
        found.note_layers(layers)
    elif last:
        found.same("modules", f"{len(layers)} modules on {count(len(rows), 'row')}", last.error, last.limit)


def _targets_of(row: KeptRow) -> tuple:
    return row.positions or (), row.targets and row.targets.shape


def _outputs(record: Record, row: KeptRow) -> dict[str, tuple[torch.Tensor, float]]:
    if row.outputs is None or row.output_noises is None:
        return {}
    noises = record.read(row.output_noises).tolist()
    return dict(zip(row.modules, zip(record.read(row.outputs), noises, strict=True), strict=True))


def _by_key(step: KeptStep) -> Rows:
    rows = collections.defaultdict(list)
    for row in step.rows:
        rows[row.key].append(row)
    return dict(rows)


def _counts(row: KeptRow) -> bool:
    """A rank's filler repeats a row, and gives it no gradient."""
    return row.targets is None or row.targets.shape[0] > 0


def _with_ends_matched(pair: StepPair, own: Rows, theirs: Rows) -> Rows:
    """B's rows, under the key of one of A's if they differ only past an end that had to be guessed."""
    left = {key: _tokens(pair.a, rows[0]) for key, rows in own.items() if key not in theirs}
    unmatched = {key: _tokens(pair.b, rows[0]) for key, rows in theirs.items() if key not in own}

    def is_same_row(one: str, other: str) -> bool:
        first, second = left[one], unmatched[other]
        shorter = theirs[other][0] if len(second) < len(first) else own[one][0]
        return shorter.has_no_mask and parting(second, first) == min(len(first), len(second)) >= 2

    matched = {}
    for key, rows in theirs.items():
        match = next((each for each in left if key in unmatched and is_same_row(each, key)), key)
        left.pop(match, None)
        matched[match] = rows
    return matched


def _tokens(record: Record, row: KeptRow) -> list[int]:
    return record.stored(row.tokens).tolist() if row.tokens else []


def _by_labels(record: Record, rows: list[KeptRow], names: list[str]) -> dict[str, list[KeptRow]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[digest([_labels(record, row, name) for name in names])].append(row)
    return groups


def _unmatched(own: dict[str, list[KeptRow]], theirs: dict[str, list[KeptRow]]) -> list[KeptRow]:
    """The copies of a row with labels that the other run lacks; or else any."""
    return own[max(own, key=lambda labels: labels not in theirs)]


def _labels(record: Record, row: KeptRow, name: str) -> torch.Tensor:
    labels = record.stored(row.labels[name]).flatten()
    # A causal model never predicts its first token, so a packed row need not have that label.
    if name == "labels" and row.positions is not None and row.tokens and len(labels) > 1:
        tokens = record.stored(row.tokens)[: len(labels)]
        labels[0] = IGNORED_LABEL if labels[0] == tokens[0] else labels[0]
    return labels


def _label_difference(pair: StepPair, rows: RowPair, names: list[str]) -> str:
    for name in names:
        one, other = _labels(pair.a, rows.one[0], name).tolist(), _labels(pair.b, rows.other[0], name).tolist()
        if (at := parting(one, other)) is None:
            continue
        labels = [each[at] if at < len(each) else IGNORED_LABEL for each in (one, other)]
        if IGNORED_LABEL in labels:
            return f"its token {at + 1} is a target only in {'AB'[labels[0] == IGNORED_LABEL]}"
        return f"{name}[{at}] is {labels[0]:g} in A, and {labels[1]:g} in B"
    return "its labels differ"


def _why_other_rows(pair: StepPair, own: Rows, theirs: Rows) -> str | None:
    for record, other, keys in ((pair.a, pair.b, theirs.keys() - own), (pair.b, pair.a, own.keys() - theirs)):
        if keys and (number := _step_with(record, pair, set(keys))):
            again = ", so it has restarted its data from the beginning" if number == 1 else ""
            return f"{other.label} has the rows of {record.label}'s step {number}{again}"
    if own.keys() < theirs.keys() or theirs.keys() < own.keys():
        return "the batch sizes differ"
    texts = [
        [record.stored(rows[0].tokens).tolist() for key, rows in side.items() if rows[0].tokens and key not in rest]
        for record, side, rest in ((pair.a, own, theirs), (pair.b, theirs, own))
    ]
    versions = (_version_of(one, other) for one in texts[0][:8] for other in texts[1])
    return next(filter(None, versions), "they have drawn different rows")


def _step_with(record: Record, pair: StepPair, keys: set[str]) -> int | None:
    """The number of the record's step that has most of these rows, if that is half of them or more."""
    step = pair.one if record is pair.a else pair.other
    first = pair.number - next(at for at, each in enumerate(record.run.steps) if each is step)
    rows = {first + at: [row.key for row in each.rows] for at, each in enumerate(record.run.steps)}
    rows = {first - record.run.skipped - 1 + number: own for number, own in record.run.skipped_rows.items()} | rows
    number = max(rows, key=lambda each: len(keys.intersection(rows[each])))
    return number if 2 * len(keys.intersection(rows[number])) >= len(keys) else None


def _version_of(one: list[int], other: list[int]) -> str | None:
    """How two rows differ, if most of the shorter is in the longer too."""
    start, end = parting(one, other), parting(one[::-1], other[::-1])
    if start is None or end is None:
        return "a row has the same tokens in both, but its other inputs differ"
    shorter, extra = min(len(one), len(other)), abs(len(one) - len(other))
    if start + end < max(_TELLING_TOKENS, math.ceil(0.75 * shorter)):
        return None
    longer = "A" if len(one) > len(other) else "B"
    if max(start, end) >= shorter:
        side = "end" if start >= shorter else "start"
        return f"a row has {count(extra, 'token')} more at its {side} in {longer}, and is otherwise the same"
    return f"a row is the same text tokenized differently, from its token {start + 1} on"
