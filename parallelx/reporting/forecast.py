"""The tables of predicted memory and of the layouts that `parallel=auto` considered."""

from parallelx.reporting import text
from parallelx.result import Candidate, PredictedMemory

_PARTS = ("weights", "gradients", "optimizer", "activations", "cache", "buffers", "process", "peak")
MAX_CANDIDATES = 16


def memory_rows(prediction: list[PredictedMemory]) -> list[list[str]]:
    """The first row is the header."""
    rows = [["rank", *_PARTS]]
    for group in prediction:
        first, last = group.first_rank, group.first_rank + group.ranks - 1
        sizes = [text.size(getattr(group, f"{part}_bytes") or None) for part in _PARTS]
        rows.append([f"{first}-{last}" if last > first else str(first), *sizes])
    return rows


def candidate_rows(candidates: list[Candidate]) -> list[list[str]]:
    """The first row is the header. The cost model's rates are nominal, so its times are shown as ratios."""
    fitting = [each for each in candidates if each.status != "too large"]
    least = min(filter(None, (each.estimated_seconds for each in fitting)), default=None)
    rows = [["layout", "predicted peak", "predicted time", "measured step", "status"]]
    for each in candidates[:MAX_CANDIDATES]:
        ratio = each.estimated_seconds / least if each.estimated_seconds and least else None
        figures = text.size(each.predicted_peak_bytes), text.ratio(ratio), text.seconds(each.measured_seconds)
        status = text.one_line(": ".join(filter(None, [each.status, each.reason])), 120)
        rows.append([text.one_line(each.name), *figures, status])
    return rows
