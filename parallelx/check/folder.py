"""The folder through which a check and the ranks of its command talk. Every machine must see it.

The command gets it as its PYTHONPATH, which launchers pass on to other machines, and so needs no other variable.
"""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

RECORD_PREFIX = "record-"
# What `--keep-record` leaves in --out: a folder with an index and the tensors that it lists.
KEPT_FOLDER, KEPT_INDEX, KEPT_TENSORS = "record", "record.json", "tensors.bin"
# Set for the replay, which borrows the same packages as the ranks and is not watched.
REPLAY_VARIABLE = "PARALLELX_REPLAYS"


def library_stamps() -> dict[str, str]:
    """What tells the torch and the transformers that this process has loaded from any other."""
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "transformers")}
    return {name: f"{file} {os.stat(file).st_mtime_ns}" for name, file in files.items() if file}


@dataclass(frozen=True)
class CheckSettings:
    steps: int
    # The folders that hold the two packages which the script's Python borrows.
    root: str
    cloudpickle_root: str
    # The names of the findings that are taken as intended.
    accepted: Sequence[str] = ()
    guards_files: bool = True
    # The optimizer steps that pass unwatched before the first watched one.
    skip: int = 0
    keeps_record: bool = False


@dataclass(frozen=True)
class End:
    """Why a rank has stopped recording. If `verdict` is None, the replay of its steps decides that."""

    reason: str = ""
    verdict: str | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class RankStatus:
    world_size: int
    python: str
    # Its `sys.path`, and its `library_stamps`.
    path: list[str]
    libraries: dict[str, str]
    steps: int = 0
    end: End | None = None


@dataclass(frozen=True)
class RecordFolder:
    path: Path

    @property
    def settings(self) -> CheckSettings:
        return CheckSettings(**self.read("settings"))

    @property
    def lead(self) -> "RecordFolder":
        """The folder that all ranks record into. With a check on each machine, that is one of theirs."""
        return RecordFolder(self.path.with_name(self.read("lead") or self.path.name))

    @property
    def is_over(self) -> bool:
        """Whether the command has been stopped."""
        return not self.path.exists() or bool(self.read("over"))

    @property
    def guards_this_process(self) -> bool:
        """Whether the file guard hears this process. It lets any removal from the record seem to succeed."""
        try:
            (self.path / "never written").unlink()
        except OSError:
            return False
        return True

    def file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def of_rank(self, rank: int) -> Path:
        return self.path / f"rank-{rank}"

    def step_file(self, rank: int, step: int) -> Path:
        return self.of_rank(rank) / f"step-{step}.pickle"

    def set_status(self, rank: int, status: RankStatus) -> None:
        self.write(f"status-{rank}", asdict(status))

    def statuses(self) -> dict[int, RankStatus]:
        found = {int(path.stem.removeprefix("status-")): self.read(path.stem) for path in self.path.glob("status-*")}
        return {
            rank: RankStatus(**each | {"end": each["end"] and End(**each["end"])})
            for rank, each in sorted(found.items())
            if each
        }

    def note_exception(self, traceback: str) -> None:
        self.write(f"exception-{time.time_ns()}", traceback)

    def first_exception(self, since: int) -> str | None:
        """The traceback of the first that ended a process since that time. Those of other ranks follow from it."""
        times = (int(path.stem.removeprefix("exception-")) for path in self.path.glob("exception-*"))
        return self.read(f"exception-{min((each for each in times if each >= since), default=None)}")

    def mark_process(self) -> None:
        """Say that this process is being watched."""
        with contextlib.suppress(OSError):
            self._marker(os.getpid()).touch()

    def knows_process(self, pid: int) -> bool:
        return self._marker(pid).exists()

    def write(self, name: str, value: Any) -> None:
        """Write a JSON value atomically: a reader sees all of it, or the one before."""
        partial = self.path / f".{name}-{socket.gethostname()}-{os.getpid()}"
        partial.write_text(json.dumps(value))
        partial.replace(self.file(name))

    def tell(self, name: str, value: Any) -> None:
        """Write a hint that only saves time, if that can be done."""
        with contextlib.suppress(OSError):
            self.write(name, value)

    def read(self, name: str) -> Any:
        """The value under `name`; None if it has not been written, or if another machine is replacing it."""
        try:
            return json.loads(self.file(name).read_text())
        except OSError:
            return None

    def _marker(self, pid: int) -> Path:
        return self.path / f"process-{socket.gethostname()}-{pid}"
