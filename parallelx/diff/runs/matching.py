"""Finds what corresponds in two records: their parameters and modules, and their steps."""

import math
from dataclasses import dataclass

from parallelx.check.kept import KeptStep
from parallelx.diff.runs.record import Record
from parallelx.errors import UserError
from parallelx.models.structure import ancestors, common_ancestor
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import Tolerance

# Weights that are nearer than this share of an update are taken for those of the same step.
_SAME_STEP = 0.5


@dataclass
class StepPair:
    """One step of each run. `number` is its place in the whole run, from 1."""

    a: Record
    b: Record
    one: KeptStep
    other: KeptStep
    number: int

    @property
    def tolerance(self) -> Tolerance:
        return max((Tolerance.of(each.rounding) for each in (self.a, self.b)), key=lambda each: each.floor)

    @property
    def names(self) -> list[str]:
        """The parameters that both have, in the same shape."""
        theirs = self.other.parameters
        own = self.one.parameters.items()
        return [name for name, each in own if name in theirs and each.weight.shape == theirs[name].weight.shape]

    @property
    def trained(self) -> list[str]:
        return [name for name in self.names if self.one.parameters[name].update and self.other.parameters[name].update]

    @property
    def have_same_buffers(self) -> bool:
        pairs = ((each, self.other.buffers.get(name)) for name, each in self.one.buffers.items())
        return all(other is None or self.a.read(one.sample).equal(self.b.read(other.sample)) for one, other in pairs)

    def distance(self, names: list[str]) -> tuple[float, float]:
        """Between the samples of these weights as the step starts, and the norm of A's."""
        pairs = [
            (
                self.a.read(self.one.parameters[name].weight.sample),
                self.b.read(self.other.parameters[name].weight.sample),
            )
            for name in names
        ]
        return math.hypot(*(norm_of(x - y) for x, y in pairs)), math.hypot(*(norm_of(x) for x, _ in pairs))


@dataclass(frozen=True)
class Drift:
    """How far rounding has moved two equal runs' weights apart when a step starts."""

    # How many times one step's noise that explains, if the weights have moved in no special direction.
    growth: float = 1.0
    # But Adam moves them where they matter most. This is their distance as a share of one update.
    share: float = 0.0

    @classmethod
    def at(cls, pair: StepPair) -> "Drift":
        distance, size = pair.distance(pair.names)[0], pair.distance(pair.trained or pair.names)[1]
        update = max(largest_update(pair.a), largest_update(pair.b))
        share = pair.distance(pair.trained)[0] / update if update and pair.number > 1 else 0.0
        return cls(1 + distance / (size or 1.0) / pair.tolerance.floor, min(share, 1.0))


def largest_update(record: Record) -> float:
    """The norm of the largest of a record's updates, on the samples."""

    def size(step: KeptStep) -> float:
        moved = (
            record.read(e.update.after) - record.read(e.weight.sample) for e in step.parameters.values() if e.update
        )
        return math.hypot(*map(norm_of, moved))

    return max(map(size, record.run.steps))


def take_over_names(a: Record, b: Record) -> None:
    """Give B's parameters and modules A's names, where a wrapper or another class has only renamed them."""
    own, theirs = ({name: None for step in each.run.steps for name in step.parameters} for each in (a, b))
    if own.keys() == theirs.keys():
        return
    inner = [{name.removeprefix(_common_prefix(list(names))): name for name in names} for names in (own, theirs)]
    shapes = [[each.weight.shape for each in record.run.steps[0].parameters.values()] for record in (a, b)]
    if inner[0].keys() == inner[1].keys():
        renamed = {inner[1][name]: inner[0][name] for name in inner[0]}
    elif shapes[0] == shapes[1] and len(own) == len(theirs):
        renamed = dict(zip(theirs, own, strict=True))
    elif own.keys().isdisjoint(theirs):
        raise UserError("The two records have no parameter in common. Give two runs of the same model.")
    else:
        return
    for old, new in list(renamed.items()):
        renamed |= dict(zip(ancestors(old), ancestors(new), strict=False))
    b.run.dropout = {_in_renamed(key, renamed): each for key, each in b.run.dropout.items()}
    b.run.batch_norms = {_in_renamed(key, renamed): each for key, each in b.run.batch_norms.items()}
    for step in b.run.steps:
        step.parameters = {renamed[name]: each for name, each in step.parameters.items()}
        for row in step.rows:
            row.modules = [_in_renamed(name, renamed) for name in row.modules]


def _in_renamed(name: str, renamed: dict[str, str]) -> str:
    """A module without parameters follows the one that holds it."""
    holder = next((each for each in ancestors(name) if each in renamed), None)
    return renamed[holder] + name[len(holder) :] if holder else name


def _common_prefix(names: list[str]) -> str:
    return f"{common}." if (common := common_ancestor(names)) and len(names) > 1 else ""


def paired_steps(a: Record, b: Record) -> list[StepPair]:
    """The steps of both, from the first pair that starts at the same weights.

    A resumed run does not know its own place, and a faulty one may count its steps wrongly.
    """
    starts = [(0, 0), *((i, 0) for i in range(1, len(a.run.steps))), *((0, j) for j in range(1, len(b.run.steps)))]

    def pairs_from(start: tuple[int, int]) -> list[StepPair]:
        steps = list(zip(a.run.steps[start[0] :], b.run.steps[start[1] :], strict=False))
        first = max(_place(a, start[0]), _place(b, start[1]))
        return [StepPair(a, b, one, other, first + at) for at, (one, other) in enumerate(steps)]

    def counts_agree(start: tuple[int, int]) -> bool:
        return _place(a, start[0]) == _place(b, start[1])

    distances = {start: (pair := pairs_from(start)[0]).distance(pair.trained)[0] for start in starts}
    nearest = min(starts, key=lambda start: (distances[start], not counts_agree(start)))
    if distances[nearest] <= _SAME_STEP * max(largest_update(a), largest_update(b)):
        # In a warm-up, neighbouring steps may start at almost the same weights.
        return pairs_from(
            next((s for s in starts if counts_agree(s) and distances[s] <= 2 * distances[nearest]), nearest)
        )
    earlier, later = sorted((a, b), key=lambda each: _place(each, 0))
    if may_be_uncounted := _place(earlier, 0) == 1 and later.run.skipped:
        _refuse_other_skip(earlier, later)
    if (counted := next(filter(counts_agree, starts), None)) or may_be_uncounted:
        return pairs_from(counted or (0, 0))
    first, other = _place(earlier, 0), _place(later, 0)
    raise UserError(
        f"The records have no step in common: {earlier.label} has steps {first} to {first + len(earlier.run.steps) - 1}"
        f", and {later.label} starts at step {other}. Check {earlier.label}'s command again with "
        f"--skip {earlier.run.skipped + other - first}."
    )


def _refuse_other_skip(resumed: Record, unbroken: Record) -> None:
    """A resume that shows no count of steps is at another one, unless its rows say that it has loaded no weights."""
    keys = {row.key for row in resumed.run.steps[0].rows}
    number = next((at for at, own in unbroken.run.skipped_rows.items() if keys.intersection(own)), None)
    if number != 1 and keys.isdisjoint(row.key for row in unbroken.run.steps[0].rows):
        skip = f"--skip {number - 1}" if number else "--skip at the number of steps that the checkpoint has taken"
        raise UserError(
            f"The records have no step in common: none starts at the same weights, or has the same rows. Check "
            f"{unbroken.label}'s command again with {skip}."
        )


def _place(record: Record, at: int) -> int:
    """The step's number in the whole run, as far as the record shows it."""
    return max(record.updates_before(record.run.steps[0]) or 0, record.run.skipped) + at + 1
