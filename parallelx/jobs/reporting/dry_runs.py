"""The table that compares several dry runs, for the terminal and the page."""

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import JobLabels, metric
from parallelx.jobs.reporting.overrides import differing_keys, shown, value_of
from parallelx.result import Result

DRY_RUN_MEASURES = ("predicted step", "predicted tokens/s", "predicted peak")


def dry_run_rows(results: list[Result]) -> list[list[str]]:
    """The header, then a row for each job, with a column for each key in which they differ."""
    keys = differing_keys(results)
    # `hardware` changes no job's result, so it is not among the settings that are compared.
    if "hardware" not in keys and len({shown(value_of(result, "hardware")) for result in results}) > 1:
        keys.append("hardware")
    rows = [[*(map(text.one_line, keys) if keys else ["job"]), *DRY_RUN_MEASURES, "fits"]]
    for result in results:
        names = [shown(value_of(result, key)) for key in keys] or [JobLabels.of(result).name]
        step = text.seconds(metric(result, "predicted_step_seconds"))
        rate = text.number(metric(result, "predicted_tokens_per_second"))
        peak = text.size(metric(result, "predicted_peak_memory_bytes"))
        rows.append([*names, step, rate, peak, _fit(result)])
    return rows


def _fit(result: Result) -> str:
    if not result.succeeded:
        return result.verdict
    if (fits := result.metrics.get("predicted_to_fit")) is None:
        return text.MISSING
    return "yes" if fits else "no"
