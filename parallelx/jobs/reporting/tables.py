"""Tables for both the terminal and the page: predicted memory, the layouts that were considered, and the profile."""

from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import metric, setting
from parallelx.result import PredictedMemory, Profile, RankProfile, Result

_PARTS = ("weights", "gradients", "optimizer", "activations", "cache", "buffers", "process", "peak")
MAX_CANDIDATES = 16
MAX_RANKS = 16


def memory_rows(prediction: list[PredictedMemory]) -> list[list[str]]:
    """The table of predicted memory, with its header."""
    rows = [["rank", *_PARTS]]
    for group in prediction:
        first, last = group.first_rank, group.first_rank + group.ranks - 1
        sizes = [text.size(getattr(group, f"{part}_bytes") or None) for part in _PARTS]
        rows.append([f"{first}-{last}" if last > first else str(first), *sizes])
    return rows


def candidate_rows(result: Result) -> list[list[str]]:
    """The table of layouts, with its header. Without `hardware`, predicted times are only relative to the best."""
    fitting = [each for each in result.candidates if each.status != "too large"]
    least = min(filter(None, (each.estimated_seconds for each in fitting)), default=None)
    rows = [["layout", "predicted peak", "predicted time", "measured step", "status"]]
    for each in result.candidates[:MAX_CANDIDATES]:
        time = text.ratio(each.estimated_seconds / least if each.estimated_seconds and least else None)
        if metric(result, "predicted_step_seconds"):
            time = text.seconds(each.estimated_seconds)
        settings = {key: value for key, value in each.layout.items() if key == "microbatches"} | each.task
        name = " ".join([each.name, *(f"{key}={value}" for key, value in settings.items())])
        status = text.one_line(": ".join(filter(None, [each.status, each.reason])), 120)
        peak, measured = text.size(each.predicted_peak_bytes), text.seconds(each.measured_seconds)
        rows.append([text.one_line(name), peak, time, measured, status])
    return rows


def predicted_speed(result: Result) -> str | None:
    if not (step := metric(result, "predicted_step_seconds")):
        return None
    rate = metric(result, "predicted_tokens_per_second")
    tokens = f", {text.rate((rate, 'tokens/s'))}" if rate else ""
    hardware = text.one_line(setting(result, "hardware.name"))
    return f"predicted for hardware={hardware}: {text.seconds(step)} a step{tokens}"


def profile_rows(profile: Profile) -> list[list[str]]:
    """Each rank's shares of the step, under a header. Of many ranks, those that worked longest are shown."""
    busiest = sorted(profile.ranks, key=lambda rank: -rank.working)[:MAX_RANKS]
    step = profile.seconds or 1
    return [["rank", "stage", *RankProfile.PARTS]] + [
        [str(rank.rank), str(rank.stage), *(f"{getattr(rank, part) / step:.0%}" for part in RankProfile.PARTS)]
        for rank in sorted(busiest, key=lambda rank: rank.rank)
    ]
