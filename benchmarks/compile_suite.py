"""Writes the table in results/compile-suite.md from the results of `experiment=compile_suite`."""

import argparse
from pathlib import Path

from grid import fill, machine, table

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.cli import find_results, load_results
from parallelx.jobs.reporting.labels import JobLabels, metric, setting, speedup
from parallelx.jobs.reporting.ranking import geometric_means
from parallelx.result import Result

HEADER = ["Model", "Task", "Batch x length", "Verdict", "Closeness", "Eager", "Compiled", "Speed-up", "Memory"]
HEADER += ["Compiling", "Graphs", "Breaks"]


def row(result: Result) -> list[str]:
    job, is_cached = JobLabels.of(result), bool(metric(result, "compile_cache_hits"))
    return [
        job.model,
        job.task,
        f"{setting(result, 'task.batch_size')} x {setting(result, 'task.seq_len')}",
        result.verdict,
        text.scientific(next((check.error for check in result.checks if check.name == "closeness"), None)),
        text.seconds(metric(result, "eager_step_seconds")),
        text.seconds(metric(result, "step_seconds")),
        text.ratio(speedup(result, "compile_speedup")),
        text.ratio(metric(result, "compile_memory_ratio")),
        text.seconds(metric(result, "compile_seconds")) + " (cached)" * is_cached,
        text.number(metric(result, "compiled_graphs")),
        text.number(metric(result, "graph_breaks")),
    ]


def section(results: list[Result]) -> str:
    setups = {
        f"{machine(result.environment)}; {JobLabels.of(result).dtype}, {JobLabels.of(result).setup}; "
        f"{setting(result, 'measure.warmup')} warm-up and {setting(result, 'measure.repeats')} timed turns."
        for result in results
        if result.environment
    }
    remarks = geometric_means(results) + [
        f"{JobLabels.of(each).work}: {each.reason}" for each in results if each.reason
    ]
    parts = [*sorted(setups), table(HEADER, list(map(row, results))), "\n".join(f"- {line}" for line in remarks)]
    return "\n\n".join(filter(None, parts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="the sweep's output folder, or several")
    parser.add_argument("--print", action="store_true", help="show the table and write no results")
    options = parser.parse_args()
    if missing := [str(folder) for folder in options.folders if not folder.exists()]:
        parser.error(f"{', '.join(missing)} does not exist.")
    results, unreadable = load_results(find_results(options.folders))
    if unreadable or not results:
        parser.error("\n".join(unreadable) or "There is no result.json there.")
    if options.print:
        print(section(results))
    else:
        fill("compile-suite.md", "compile_suite", section(results), [result.environment for result in results])


if __name__ == "__main__":
    main()
