"""Writes all ranks' events as one trace, which Perfetto opens."""

import gzip
import json
from pathlib import Path

from parallelx.profiling.record import RankTrace


def write_timeline(traces: list[RankTrace], path: Path) -> None:
    events = []
    for trace in traces:
        events.append({"ph": "M", "name": "process_name", "pid": trace.rank, "args": {"name": f"rank {trace.rank}"}})
        events += [
            {"ph": "X", "name": name, "cat": category, "pid": trace.rank, "tid": thread}
            | {"ts": round(start, 3), "dur": round(stop - start, 3)}
            for name, category, thread, start, stop in trace.events
        ]
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), compresslevel=3))
