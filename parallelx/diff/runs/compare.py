"""Two runs from top to bottom, step by step, in the order in which each step's data flows."""

from dataclasses import dataclass, field
from pathlib import Path

from parallelx.diff.findings import Differences, both, listed
from parallelx.diff.runs.matching import StepPair, paired_steps, take_over_names
from parallelx.diff.runs.parameters import compare_first_weights, compare_gradients
from parallelx.diff.runs.record import Record
from parallelx.diff.runs.rows import RowPair, compare_modules, match_rows
from parallelx.diff.runs.targets import compare_targets
from parallelx.diff.runs.updates import UpdateComparison, compare_first_state, compare_optimizers
from parallelx.errors import UserError
from parallelx.models.randomness import RATE
from parallelx.models.settings import differing
from parallelx.result import Check

_TOO_NOISY = "the rounding of this dtype hides whether that is a fault. Record both runs in float32."


def compare_runs(folders: list[Path], found: Differences) -> None:
    a, b = (Record.load(label, folder) for label, folder in zip("AB", folders, strict=True))
    if a.run.probe != b.run.probe:
        raise UserError("The two records' versions of torch sample tensors differently. Record both with one version.")
    take_over_names(a, b)
    pairs = paired_steps(a, b)
    _describe(a, b, pairs, found)
    _compare_settings(a, b, found)
    comparison = _Comparison(found)
    for pair in pairs:
        comparison.compare(pair, is_first=pair is pairs[0])
    _compare_random_states(a, b, pairs[0], found)


def _describe(a: Record, b: Record, pairs: list[StepPair], found: Differences) -> None:
    one, other = (each.run.versions | each.run.setup for each in (a, b))
    if changes := [f"{key} {one.get(key, '-')} and {other.get(key, '-')}" for key, *_ in differing(one, other)]:
        found.suspects.append(f"A and B ran with {'; '.join(changes)}.")
    for record in (each for each in (a, b) if each.run.verdict == "fail"):
        faults = record.run.diagnoses or [f"its {name}" for name in record.run.failures]
        found.suspects.append(f"{record.label}'s own check failed: {listed(faults)}.")
    numbers = f"step {pairs[0].number}" if len(pairs) == 1 else f"steps {pairs[0].number} to {pairs[-1].number}"
    found.note(f"The comparison is of {numbers}.")
    found.output["steps"] = [pair.number for pair in pairs]


def _compare_settings(a: Record, b: Record, found: Differences) -> None:
    """Two versions of transformers may spell one setting in two ways, so there only the results can tell."""
    changed = (each for each in differing(a.run.settings, b.run.settings) if not RATE.search(each[0]))
    places = [(f"config.{key}", both(one, other)) for key, one, other in changed]
    if a.run.versions.get("transformers") != b.run.versions.get("transformers"):
        places = [(key, seen) for key, seen in places if _are_numbers(key.removeprefix("config."), a, b)]
    if not (a.run.settings and b.run.settings):
        places = []
    if a.run.dropout != b.run.dropout:
        places.append(("the rates of dropout", both(*(each.run.dropout or "off" for each in (a, b)))))
    if places:
        found.differ_first("settings", places)
    else:
        found.same("settings", None)


def _are_numbers(key: str, a: Record, b: Record) -> bool:
    return all(type(each.run.settings.get(key)) in (int, float) for each in (a, b))


def _compare_random_states(a: Record, b: Record, first: StepPair, found: Differences) -> None:
    are_starts = first.one is a.run.steps[0] and first.other is b.run.steps[0]
    is_resume = are_starts and a.run.skipped != b.run.skipped and a.run.setup == b.run.setup
    if is_resume and a.run.dropout and a.run.random_state != b.run.random_state:
        found.gaps.append(
            f"torch's random state differs as step {first.number} starts, so with dropout on the runs part there. "
            "Save and restore it with the checkpoint."
        )


@dataclass
class _Comparison:
    found: Differences
    # Once the weights have parted, later steps' numbers differ for that reason alone.
    _has_parted: bool = False
    _updates: UpdateComparison = field(default_factory=UpdateComparison)

    def compare(self, pair: StepPair, *, is_first: bool) -> None:
        found = self.found
        rows, are_all = match_rows(pair, found)
        starts_alike = not is_first or compare_first_weights(pair, found)
        agrees = False
        if not self._has_parted:
            growth = _growth(pair) if starts_alike else 1.0
            compare_modules(pair, rows, growth, found)
            if is_first:
                _compare_own_outputs(pair, found)
            agrees = are_all and self._compare_backward(pair, rows, growth)
        agrees &= compare_optimizers(pair, found)
        if is_first:
            agrees &= compare_first_state(pair, found)
        if not self._has_parted and not (agrees and starts_alike and self._updates.compare(pair, found)):
            self._has_parted = True
            if not are_all:
                found.note(f"From step {pair.number} on the rows differ, so gradients and updates were not compared.")

    def _compare_backward(self, pair: StepPair, rows: list[RowPair], growth: float) -> bool:
        found, targets = self.found, compare_targets(pair, rows, growth)
        spread = targets.spread if targets and targets.check.passed else 0.0
        gradients = compare_gradients(pair, growth, spread)
        if gradients is None:
            return True
        clips_alone = bool(pair.one.clipping) != bool(pair.other.clipping)
        applied = compare_gradients(pair, growth, spread, clipped=True) if clips_alone else None
        if applied and applied.check.passed and not gradients.check.passed:
            found.note("One run clips its gradients by its own code, so they were compared after clipping.")
            gradients, clips_alone = applied, False
        if targets is None:
            found.note("What each target counts for could not be read from both records. The gradients show it.")
        elif (
            not targets.check.passed
            and gradients.check.passed
            and (targets.check.error or 0) > 3 * gradients.resolution
        ):
            found.note("The losses weight their targets differently, and one run makes up for that after the backward.")
        else:
            self._add(targets.check, pair, f"the targets' weights differ by {targets.check.error or 0:.0%}")
        self._add(gradients.check, pair, f"the gradients differ by {gradients.check.error or 0:.2g}")
        if not gradients.check.passed:
            found.note_layers(gradients.layers)
        if clips_alone:
            clips, other = ("A", "B") if pair.one.clipping else ("B", "A")
            seen = f"{clips} clips {' and '.join(pair.one.clipping + pair.other.clipping)}, and {other} does not"
            found.differ("clipping", "its limit", seen, step=pair.number)
        return gradients.check.passed and not clips_alone

    def _add(self, check: Check, pair: StepPair, seen: str) -> None:
        if not check.passed or check.decided:
            self.found.add(check, pair.number)
        elif check.error and not self.found.gaps:
            self.found.gaps.append(f"In step {pair.number} {seen}, and {_TOO_NOISY}")


def _growth(pair: StepPair) -> float:
    """How many times the noise of one step two equal runs may be apart, given how far their weights are."""
    distance, size = pair.distance(pair.names)[0], pair.distance(pair.trained or pair.names)[1]
    return 1 + distance / (size or 1.0) / pair.tolerance.floor


def _compare_own_outputs(pair: StepPair, found: Differences) -> None:
    """The records have the plain models' outputs. Each check has compared those with its ranks'."""
    places = [record.run.failures.get("outputs") for record in (pair.a, pair.b)]
    if places[0] != places[1]:
        label, where = ("A", places[0]) if places[0] else ("B", places[1])
        found.differ("modules", where or "", f"{label}'s ranks do not compute what its own plain model does")
