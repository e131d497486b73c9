"""Reads a run back from W&B's local files."""

import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

# A .wandb file is a LevelDB log: 32 KiB blocks of chunks, each after a checksum, a length and a kind.
FILE_HEADER_BYTES = 7
BLOCK_BYTES = 32768
CHUNK_HEADER = struct.Struct("<IHB")
WHOLE, LAST = 1, 4


@dataclass
class LoggedRun:
    directory: Path
    id: str = ""
    name: str = ""
    project: str = ""
    group: str = ""
    tags: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    # As W&B shows it: the last value of each history key, and whatever was set directly.
    summary: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    # For each pattern of keys, the key that its charts are drawn against.
    x_axes: dict[str, str] = field(default_factory=dict)
    finished: bool = False
    record_kinds: set[str] = field(default_factory=set)

    def table(self, key: str) -> list[dict[str, Any]]:
        table = json.loads((self.directory / "files" / self.summary[key]["path"]).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def read_runs(folder: Path) -> list[LoggedRun]:
    """Every run at or below `folder`."""
    return [_read(path) for path in sorted(folder.rglob("run-*.wandb"))]


def read_run(folder: Path) -> LoggedRun:
    """The one run at or below `folder`."""
    (run,) = read_runs(folder)
    return run


def _read(path: Path) -> LoggedRun:
    run = LoggedRun(path.parent)
    for record in _records(path.read_bytes()):
        kind = record.WhichOneof("record_type")
        run.record_kinds.add(kind)
        if kind == "run":
            run.id, run.name, run.project = record.run.run_id, record.run.display_name, record.run.project
            run.group, run.tags = record.run.run_group, list(record.run.tags)
            run.config.update(_values(record.run.config.update))
        elif kind == "config":
            run.config.update(_values(record.config.update))
        elif kind == "history":
            run.history.append(_values(record.history.item))
            run.summary.update(run.history[-1])
        elif kind == "summary":
            run.summary.update(_values(record.summary.update))
        elif kind == "metric":
            run.x_axes[record.metric.glob_name] = record.metric.step_metric
        elif kind == "exit":
            run.finished = record.exit.exit_code == 0
    return run


def _values(items: Iterable[Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        place = values
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = json.loads(item.value_json)
    return values


def _records(data: bytes) -> Iterator[Record]:
    offset, pending = FILE_HEADER_BYTES, b""
    while offset + CHUNK_HEADER.size <= len(data):
        left_in_block = BLOCK_BYTES - offset % BLOCK_BYTES
        if left_in_block < CHUNK_HEADER.size:
            offset += left_in_block
            continue
        _, length, kind = CHUNK_HEADER.unpack_from(data, offset)
        offset += CHUNK_HEADER.size
        pending += data[offset : offset + length]
        offset += length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""
