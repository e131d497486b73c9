"""Finds what got worse since an earlier set of results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from parallelx.reporting import text
from parallelx.reporting.labels import JobLabels
from parallelx.reporting.ranking import Ranking, agree, hardware, is_rankable, is_slower, settings, step_seconds
from parallelx.result import Result


class Comparison(NamedTuple):
    """One job beside its like in the baseline."""

    name: str
    before: list[Result]
    now: Result | None
    findings: list[str]
    is_regression: bool = False


@dataclass
class Changes:
    rows: list[Comparison] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)
    # Worth reading, but no reason to fail a build.
    notes: list[str] = field(default_factory=list)
    matched: int = 0

    @property
    def summary(self) -> str:
        found = text.count(len(self.regressions), "regression") if self.regressions else "No regressions"
        return f"{found}; {text.count(self.matched, 'job')} matched the baseline."


def compare_with_baseline(groups: Sequence[Ranking], baseline: Sequence[Result], *, tolerance: float) -> Changes:
    earlier: dict[tuple[str, str], list[tuple[Result, dict[str, Any]]]] = defaultdict(list)
    for result in baseline:
        job = JobLabels.of(result)
        earlier[job.model, job.setup].append((result, settings(result)))

    changes = Changes()
    seen: set[int] = set()
    for group in groups:
        for entry in group.entries:
            name, wanted = f"{group.title} {entry.label}", settings(entry.result)
            candidates = earlier[entry.job.model, entry.job.setup]
            exact = [old for old, config in candidates if config == wanted]
            matches = exact or [old for old, config in candidates if agree(wanted, config)]
            seen.update(map(id, matches))
            changes.matched += bool(matches)
            found = Changes()
            _compare_verdicts(entry.result, matches, found)
            _compare_speeds(entry.result, matches, tolerance, found)
            changes.regressions += [f"{name}: {line}" for line in found.regressions]
            changes.notes += [f"{name}: {line}" for line in found.notes]
            findings = found.regressions + found.notes
            changes.rows.append(Comparison(name, matches, entry.result, findings, bool(found.regressions)))
    missing = {JobLabels.of(result).name: result for result in baseline if id(result) not in seen}
    changes.notes += [f"{name}: only in the baseline." for name in missing]
    changes.rows += [Comparison(name, [old], None, ["only in the baseline."]) for name, old in missing.items()]
    changes.rows.sort(key=lambda row: (not row.is_regression, not row.findings))
    return changes


def _compare_verdicts(result: Result, matches: list[Result], changes: Changes) -> None:
    before = {match.verdict for match in matches}
    worked = any(match.succeeded for match in matches)
    broken = result.verdict in ("fail", "error")
    was = " or ".join(sorted(before)) or "not in the baseline"
    if (worked and not result.succeeded) or (broken and not before & {"fail", "error"}):
        changes.regressions.append(f"now {result.verdict}, was {was}. {result.reason or ''}".strip())
    elif broken:
        changes.notes.append(f"{result.verdict}, and was {was} in the baseline too.")
    elif result.verdict not in before:
        changes.notes.append(f"now {result.verdict}, was {was}.")


def _compare_speeds(result: Result, matches: list[Result], tolerance: float, changes: Changes) -> None:
    timed = [match for match in matches if is_rankable(match)]
    if not timed or result.verdict != "pass":
        return
    alike = [match for match in timed if (match.work, hardware(match)) == (result.work, hardware(result))]
    if not is_rankable(result) or not alike:
        why = "the work or the hardware differs" if is_rankable(result) else "it has no valid timing"
        changes.notes.append(f"speed not compared, because {why}.")
        return
    typical = typical_of(alike)
    now, before = step_seconds(result), step_seconds(typical)
    times = f"{text.seconds(now)} a step, was {text.seconds(before)}"
    if is_slower(result, typical, tolerance=tolerance):
        changes.regressions.append(f"{now / before - 1:.0%} slower ({times}).")
    elif is_slower(typical, result, tolerance=tolerance):
        changes.notes.append(f"faster ({times}).")


def typical_of(results: list[Result]) -> Result:
    """The one with the median step, among those that are ranked if any is."""
    timed = list(filter(is_rankable, results)) or results
    return sorted(timed, key=step_seconds)[len(timed) // 2]
