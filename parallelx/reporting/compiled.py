"""Sums up a sweep's speed-ups of compiled over eager code."""

import statistics
from collections.abc import Sequence

from parallelx.reporting import text
from parallelx.reporting.labels import JobLabels, speedup
from parallelx.result import Result


def geometric_means(results: Sequence[Result]) -> list[str]:
    """A sentence for each compiler and task that was timed in several jobs. It says how many had no speed-up."""
    groups: dict[tuple[str, str], list[float | None]] = {}
    for result in results:
        if (job := JobLabels.of(result)).compile != "none":
            groups.setdefault((job.compile, job.task), []).append(speedup(result, "compile_speedup"))
    lines = []
    for (compiler, task), jobs in groups.items():
        if len(jobs) > 1 and (gains := [gain for gain in jobs if gain is not None and gain > 0]):
            mean = text.ratio(statistics.geometric_mean(gains))
            line = f"{compiler}, {task}: {mean} over eager, the geometric mean of {text.count(len(gains), 'job')}"
            if len(gains) < len(jobs):
                line += f" ({len(jobs) - len(gains)} more did not pass or had no valid timing)"
            lines.append(f"{line}.")
    return lines
