"""Finds what got worse since an earlier set of results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import JobLabels, settings
from parallelx.jobs.reporting.ranking import Ranking, agree, hardware, is_rankable, is_slower, step_seconds
from parallelx.result import Result


@dataclass
class Comparison:
    """One job beside the baseline's jobs with the same config, and what has changed."""

    name: str
    before: list[Result]
    now: Result | None
    regressions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Changes:
    rows: list[Comparison]
    regressions: list[str]
    # Worth reading, but no reason to fail a build.
    notes: list[str]
    matched: int

    @property
    def summary(self) -> str:
        found = text.count(len(self.regressions), "regression") if self.regressions else "No regressions"
        return f"{found}; {text.count(self.matched, 'job')} matched the baseline."


def compare_with_baseline(groups: Sequence[Ranking], baseline: Sequence[Result], *, tolerance: float) -> Changes:
    earlier: dict[tuple[str, str], list[tuple[Result, dict[str, Any]]]] = defaultdict(list)
    for result in baseline:
        job = JobLabels.of(result)
        earlier[job.model, job.setup].append((result, settings(result)))

    rows = []
    for group in groups:
        for entry in group.entries:
            wanted = settings(entry.result)
            candidates = earlier[entry.job.model, entry.job.setup]
            exact = [old for old, config in candidates if config == wanted]
            matches = exact or [old for old, config in candidates if agree(wanted, config)]
            if not matches and wanted.get("task.cache") == "auto":
                # Results that were stored before `auto` existed have the default of their time.
                matches = [old for old, config in candidates if agree(wanted | {"task.cache": "dynamic"}, config)]
            row = Comparison(f"{group.title} {entry.label}", matches, entry.result)
            rows.append(row)
            _compare_verdicts(entry.result, matches, row)
            _compare_speeds(entry.result, matches, tolerance, row)
    matched = sum(bool(row.before) for row in rows)
    seen = {id(old) for row in rows for old in row.before}
    missing = {JobLabels.of(result).name: result for result in baseline if id(result) not in seen}
    rows += [Comparison(name, [old], None, notes=["only in the baseline."]) for name, old in missing.items()]
    regressions = [f"{row.name}: {line}" for row in rows for line in row.regressions]
    notes = [f"{row.name}: {line}" for row in rows for line in row.notes]
    rows.sort(key=lambda row: (not row.regressions, not (row.regressions or row.notes)))
    return Changes(rows, regressions, notes, matched)


def _compare_verdicts(result: Result, matches: list[Result], row: Comparison) -> None:
    before = {match.verdict for match in matches}
    worked = any(match.succeeded for match in matches)
    broken = result.verdict in ("fail", "error")
    was = " or ".join(sorted(before)) or "not in the baseline"
    if (worked and not result.succeeded) or (broken and not before & {"fail", "error"}):
        row.regressions.append(f"now {result.verdict}, was {was}. {result.reason or ''}".strip())
    elif broken:
        row.notes.append(f"{result.verdict}, and was {was} in the baseline too.")
    elif result.verdict not in before:
        row.notes.append(f"now {result.verdict}, was {was}.")


def _compare_speeds(result: Result, matches: list[Result], tolerance: float, row: Comparison) -> None:
    timed = [match for match in matches if is_rankable(match)]
    if not timed or result.verdict != "pass":
        return
    alike = [match for match in timed if (match.work, hardware(match)) == (result.work, hardware(result))]
    if not is_rankable(result) or not alike:
        why = "the work or the hardware differs" if is_rankable(result) else "it has no valid timing"
        row.notes.append(f"speed not compared, because {why}.")
        return
    typical = typical_of(alike)
    now, before = step_seconds(result), step_seconds(typical)
    times = f"{text.seconds(now)} a step, was {text.seconds(before)}"
    if is_slower(result, typical, tolerance=tolerance):
        row.regressions.append(f"{now / before - 1:.0%} slower ({times}).")
    elif is_slower(typical, result, tolerance=tolerance):
        row.notes.append(f"faster ({times}).")


def typical_of(results: list[Result]) -> Result:
    """The one with the median step, among those that are ranked if any is."""
    timed = list(filter(is_rankable, results)) or results
    return sorted(timed, key=step_seconds)[len(timed) // 2]
