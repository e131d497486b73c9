"""Runs functions in fresh processes, forked from a server that has already done the slow imports."""

import atexit
import itertools
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

from parallelx.ranks.context import Rank
from parallelx.ranks.hosts import LocalHost
from parallelx.ranks.job import Job, OnProgress, Worker
from parallelx.ranks.messages import Preload, Start

STARTUP_MODULES = ["parallelx.preload"]

_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}


class Launcher:
    """Runs one job at a time.

    `call` and `run_ranks` raise a worker's UserError or Unsupported as it is, and WorkerFailed for anything else.
    `timeout` is the seconds for which no worker may call `progress.report`, and `on_progress` gets its texts.
    """

    def __init__(self, modules: list[str]) -> None:
        self._local = LocalHost(modules)
        self._job_numbers = itertools.count()
        self._lock = threading.Lock()
        self.scratch: Path = self._local.scratch
        self.world_size: int | None = None

    def preload(self, modules: list[str]) -> None:
        """Have the server import these, so that later workers need not. Returns at once."""
        with self._lock:
            self._local.revive()
            self._local.send(Preload(modules))

    def call(
        self, function: str, *args: Any, name: str, logs: Path, timeout: float, on_progress: OnProgress | None = None
    ) -> Any:
        """Return "module:function"(*args) from one fresh process on this machine."""
        with self._lock:
            self._local.revive()
            number = next(self._job_numbers)
            worker = Worker(name, logs / f"{name}.log", self._local)
            request = Start(number, function, _pickle(args), [None], _LOOPBACK_ONLY)
            return Job(number, [worker], timeout=timeout, on_progress=on_progress).run({self._local: request})[0]

    def run_ranks(
        self,
        function: str,
        *args: Any,
        world_size: int,
        logs: Path,
        timeout: float,
        on_progress: OnProgress | None = None,
    ) -> list[Any]:
        """Return "module:function"(Rank, *args) from each of `world_size` fresh processes, in rank order."""
        with self._lock:
            self._local.revive()
            number = next(self._job_numbers)
            store = self.scratch / f"store-{number}"
            ranks = [Rank(rank, world_size, rank, world_size, f"file://{store}") for rank in range(world_size)]
            workers = [Worker(f"rank {rank}", logs / f"rank{rank}.log", self._local) for rank in range(world_size)]
            request = Start(number, function, _pickle(args), list(ranks), _LOOPBACK_ONLY)
            try:
                return Job(number, workers, timeout=timeout, on_progress=on_progress).run({self._local: request})
            finally:
                store.unlink(missing_ok=True)

    def close(self) -> None:
        self._local.close()

    def disown(self) -> None:
        self._local.disown()


def _pickle(args: tuple[Any, ...]) -> bytes:
    return pickle.dumps(args, pickle.HIGHEST_PROTOCOL)


_launcher: Launcher | None = None


def get_launcher() -> Launcher:
    """This process's launcher. The first call starts the server, and does not wait for its imports."""
    global _launcher
    if _launcher is None:
        _launcher = Launcher(STARTUP_MODULES)
    return _launcher


@atexit.register
def close_launcher() -> None:
    global _launcher
    launcher, _launcher = _launcher, None
    if launcher:
        launcher.close()


def _forget_launcher() -> None:
    """A fork of the parent must neither talk to its server nor keep it alive."""
    global _launcher
    launcher, _launcher = _launcher, None
    if launcher:
        launcher.disown()


os.register_at_fork(after_in_child=_forget_launcher)
