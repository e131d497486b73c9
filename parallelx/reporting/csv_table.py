"""report.csv: one row for each job."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from parallelx.reporting.labels import finite, location, peak_memory, setting, speedup
from parallelx.reporting.ranking import Entry, Ranking
from parallelx.reporting.text import one_line

FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
# Always present, and in this order. Any other metric that a job has follows them.
METRICS = ("timing_valid", "step_seconds", "tokens_per_second", "examples_per_second", "speedup", "peak_memory_bytes")


def render_csv(groups: Sequence[Ranking], folder: Path) -> str:
    rows = [_row(group, entry, folder) for group in groups for entry in group.entries]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    file = io.StringIO()
    # Quoted, so that a spreadsheet which splits on semicolons cannot find a formula inside a cell.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return file.getvalue()


def _row(group: Ranking, entry: Entry, folder: Path) -> dict[str, Any]:
    result = entry.result
    metrics = {**dict.fromkeys(METRICS), **result.metrics, "peak_memory_bytes": peak_memory(result)}
    metrics |= {name: speedup(result, name) for name in ("speedup", "compile_speedup") if name in metrics}
    row = {
        "group": group.title,
        "place": entry.place,
        "setup": entry.label,
        "verdict": result.verdict,
        **asdict(entry.job),
        "batch_size": setting(result, "task.batch_size"),
        "seq_len": setting(result, "task.seq_len"),
        "reason": result.reason,
        "hardware": group.hardware,
        "work": result.work,
        "commit": result.environment.get("commit"),
        "folder": location(result, folder),
    }
    return row | {name: value for name, value in metrics.items() if name not in row}


def _cell(value: Any) -> float | str:
    if isinstance(value, bool):
        return str(value).lower()
    if (number := finite(value)) is not None:
        return number
    if value is None or isinstance(value, float):
        return ""
    cell = one_line(value)
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_STARTS) else cell
