"""Two runs from top to bottom, step by step, in the order in which each step's data flows."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from parallelx.diff.findings import Differences, listed
from parallelx.diff.runs.matching import Drift, StepPair, paired_steps, take_over_names
from parallelx.diff.runs.parameters import compare_first_weights, compare_gradients
from parallelx.diff.runs.record import Record
from parallelx.diff.runs.rows import RowPair, compare_modules, match_rows
from parallelx.diff.runs.settings import compare_random_states, compare_settings
from parallelx.diff.runs.targets import compare_targets
from parallelx.diff.runs.updates import UpdateComparison, compare_first_state, compare_optimizers
from parallelx.errors import NoReference, UserError
from parallelx.models.settings import differing
from parallelx.result import Check

_TOO_NOISY = "this dtype's rounding error is too large to tell whether that is a fault. Record both runs in float32."


def compare_runs(folders: list[Path], found: Differences) -> None:
    a, b = (Record.load(label, folder) for label, folder in zip("AB", folders, strict=True))
    if a.run.probe != b.run.probe:
        raise UserError("The two records' versions of torch sample tensors differently. Record both with one version.")
    take_over_names(a, b)
    pairs = paired_steps(a, b)
    _describe(a, b, pairs, found)
    compare_settings(pairs[0], found)
    comparison = _Comparison(found)
    for pair in pairs:
        comparison.compare(pair)
    compare_random_states(pairs[0], found)
    _compare_own_checks(a, b, found)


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


@dataclass
class _Comparison:
    found: Differences
    # Once the weights have parted, later steps' numbers differ for that reason alone.
    _has_parted: bool = False
    _is_first: bool = True
    _updates: UpdateComparison = field(default_factory=UpdateComparison)

    def compare(self, pair: StepPair) -> None:
        found, is_first = self.found, self._is_first
        rows, are_all = match_rows(pair, found)
        starts_alike = not is_first or compare_first_weights(pair, found)
        agrees = False
        drift = Drift.at(pair) if starts_alike and not self._has_parted else Drift()
        self._has_parted = self._has_parted or self._report_overflow(pair, rows, drift)
        if not self._has_parted:
            compare_modules(pair, rows, drift, found)
            if is_first:
                _compare_own_outputs(pair, found)
            agrees = are_all and self._compare_backward(pair, rows, drift)
        agrees &= compare_optimizers(pair, found)
        if is_first:
            agrees &= compare_first_state(pair, found)
        if not self._has_parted and not (agrees and starts_alike and self._updates.compare(pair, found)):
            self._has_parted = True
            if not are_all:
                found.note(f"From step {pair.number} on the rows differ, so gradients and updates were not compared.")
        self._is_first = False

    def _report_overflow(self, pair: StepPair, rows: list[RowPair], drift: Drift) -> bool:
        """Returns whether a gradient is NaN or infinite. In one run that gives `fail`, and in both `partial`."""
        places = {"A": pair.a.overflow_in(pair.one), "B": pair.b.overflow_in(pair.other)}
        labels = [label for label, place in places.items() if place]
        if len(labels) == 2:
            self.found.gaps.append(
                f"In step {pair.number} both runs' gradients are NaN or infinite, so nothing from there on is proved."
            )
        elif labels:
            with contextlib.suppress(NoReference):
                compare_modules(pair, rows, drift, self.found)
            seen = f"it is NaN or infinite only in {labels[0]}"
            self.found.differ("gradients", places[labels[0]] or "", seen, step=pair.number)
        return bool(labels)

    def _compare_backward(self, pair: StepPair, rows: list[RowPair], drift: Drift) -> bool:
        found, targets = self.found, compare_targets(pair, rows, drift)
        growth, spread = drift.growth, drift.share + (targets.spread if targets and targets.check.passed else 0.0)
        # The weights may have drifted only where that has no effect. A wider limit would then hide a clear answer.
        gradients = compare_gradients(pair, 1.0, 0.0)
        if gradients and not gradients.check.passed:
            gradients = compare_gradients(pair, growth, spread)
        if gradients is None:
            return True
        clips_alone = bool(pair.one.clipping) != bool(pair.other.clipping)
        applied = compare_gradients(pair, growth, spread, clipped=True) if clips_alone else None
        if applied and applied.check.passed and not gradients.check.passed:
            found.note("One run clips its gradients by its own code, so they were compared after clipping.")
            gradients, clips_alone = applied, False
        if targets is None:
            found.note("The target tokens' weights in the loss are not in both records. The gradients would show them.")
        elif (
            not targets.check.passed
            and gradients.check.passed
            and (targets.check.error or 0) > 3 * gradients.resolution
        ):
            found.note("The losses weight their target tokens differently, and one run corrects it after the backward.")
        else:
            self._add(targets.check, pair, f"the target tokens' weights differ by {targets.check.error or 0:.0%}")
        self._add(gradients.check, pair, f"the gradients differ by {gradients.check.error or 0:.2g}")
        if not gradients.check.passed:
            found.note_layers(gradients.layers)
        if clips_alone:
            clips, other = ("A", "B") if pair.one.clipping else ("B", "A")
            seen = f"{clips} clips {' and '.join(pair.one.clipping + pair.other.clipping)}, and {other} does not"
            found.differ("clipping", "its threshold", seen, step=pair.number)
        return gradients.check.passed and not clips_alone

    def _add(self, check: Check, pair: StepPair, seen: str) -> None:
        if not check.passed or check.decided:
            self.found.add(check, pair.number)
        elif check.error and self._is_first:
            self.found.gaps.append(f"In step {pair.number} {seen}, and {_TOO_NOISY}")
        elif check.error:
            self.found.note("Rounding has moved the weights too far apart to compare the later steps' gradients.")


def _compare_own_checks(a: Record, b: Record, found: Differences) -> None:
    """Later steps are compared loosely, and only on the first rank. A run's own check sees more of those."""
    for name in ("gradients", "weights", "replicas"):
        failed = [each.label for each in (a, b) if name in each.run.failures]
        if len(failed) == 1 and found.passed:
            found.gaps.append(f"Only {failed[0]}'s own check failed, at its {name}. Fix that, and compare again.")


def _compare_own_outputs(pair: StepPair, found: Differences) -> None:
    """The records have the plain models' outputs. Each check has compared those with its ranks'."""
    places = [record.run.failures.get("outputs") for record in (pair.a, pair.b)]
    if places[0] != places[1]:
        label, where = ("A", places[0]) if places[0] else ("B", places[1])
        found.differ("modules", where or "", f"{label}'s ranks do not compute what its unsplit model does")
