"""Finds what got worse since an earlier set of results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from parallelx.reporting import text
from parallelx.reporting.labels import JobLabels
from parallelx.reporting.ranking import Ranking, agree, hardware, is_rankable, is_slower, settings, step_seconds
from parallelx.result import Result


@dataclass
class Changes:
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
            _compare_verdicts(name, entry.result, matches, changes)
            _compare_speeds(name, entry.result, matches, tolerance, changes)
    missing = dict.fromkeys(JobLabels.of(result).name for result in baseline if id(result) not in seen)
    changes.notes += [f"{name}: only in the baseline." for name in missing]
    return changes


def _compare_verdicts(name: str, result: Result, matches: list[Result], changes: Changes) -> None:
    before = {match.verdict for match in matches}
    worked = any(match.succeeded for match in matches)
    broken = result.verdict in ("fail", "error")
    was = " or ".join(sorted(before)) or "not in the baseline"
    if (worked and not result.succeeded) or (broken and not before & {"fail", "error"}):
        changes.regressions.append(f"{name}: now {result.verdict}, was {was}. {result.reason or ''}".strip())
    elif broken:
        changes.notes.append(f"{name}: {result.verdict}, and was {was} in the baseline too.")
    elif result.verdict not in before:
        changes.notes.append(f"{name}: now {result.verdict}, was {was}.")


def _compare_speeds(name: str, result: Result, matches: list[Result], tolerance: float, changes: Changes) -> None:
    timed = [match for match in matches if is_rankable(match)]
    if not timed or result.verdict != "pass":
        return
    alike = [match for match in timed if (match.work, hardware(match)) == (result.work, hardware(result))]
    if not is_rankable(result) or not alike:
        why = "the work or the hardware differs" if is_rankable(result) else "it has no valid timing"
        changes.notes.append(f"{name}: speed not compared, because {why}.")
        return
    typical = sorted(alike, key=step_seconds)[len(alike) // 2]
    now, before = step_seconds(result), step_seconds(typical)
    times = f"{text.seconds(now)} a step, was {text.seconds(before)}"
    if is_slower(result, typical, tolerance=tolerance):
        changes.regressions.append(f"{name}: {now / before - 1:.0%} slower ({times}).")
    elif is_slower(typical, result, tolerance=tolerance):
        changes.notes.append(f"{name}: faster ({times}).")
