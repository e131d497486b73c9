"""The places where the parent can have workers forked."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from pathlib import Path
from typing import Protocol

import psutil

from parallelx.jobs.ranks.local.processes import kill_session
from parallelx.jobs.ranks.messages import Channel, Inbox, Preload, Request, StartJob, Surroundings

STARTUP_MODULES = ["parallelx.jobs.ranks.local.preload"]

_BOOT = """
import json, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
from parallelx.jobs.ranks.local.server import keep
keep(**arguments)
"""
_SERVER_ENVIRONMENT = {
    # Without this, a library that calls torch.cuda.is_available() on import leaves CUDA unusable after a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}
_CLEAN_UP_SECONDS = 10.0


class Host(Protocol):
    """A fork server as the parent sees it: on this machine, or behind a follower."""

    channel: Channel

    def send(self, request: Request) -> None: ...

    def describe_loss(self) -> str:
        """What became of its workers, now that the channel has closed."""

    def abandon(self) -> None:
        """End its workers without waiting for an answer."""


class LocalHost:
    """A fork server on this machine, and the scratch folder that its keeper removes."""

    def __init__(self, modules: list[str], inbox: Inbox) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="parallelx-")).absolute()
        self._modules = list(modules)
        self._inbox = inbox
        self._lifeline_reader, self._lifeline = os.pipe()
        self._start()

    def _start(self) -> None:
        self.scratch.mkdir(mode=0o700, exist_ok=True)
        surroundings = Surroundings.current()
        # The package's own folder comes last, in case it was found through a working folder that has since changed.
        import_path = [*surroundings.import_path, str(Path(__file__).parents[3])]
        parent_end, server_end = Pipe()
        arguments = {"lifeline": self._lifeline_reader, "control": server_end.fileno(), "scratch": str(self.scratch)}
        with server_end, open(self.scratch / "server.log", "wb") as log:
            # In its own session, so that Ctrl-C reaches only the parent.
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, json.dumps([import_path, arguments])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=surroundings.environment | _SERVER_ENVIRONMENT,
                pass_fds=(self._lifeline_reader, server_end.fileno()),
                start_new_session=True,
            )
        self.channel = Channel(parent_end, self._inbox)
        self.channel.send(Preload(self._modules))

    def _replace_server(self) -> None:
        old_keeper = self._keeper
        kill_session(old_keeper.pid)
        self._start()
        old_keeper.kill()
        old_keeper.wait()

    def send(self, request: Request) -> None:
        if self.channel.closed and isinstance(request, Preload | StartJob):
            self._replace_server()
        if isinstance(request, StartJob):
            request = dataclasses.replace(request, surroundings=Surroundings.current())
        self.channel.send(request)

    def describe_loss(self) -> str:
        last_words = ""
        with contextlib.suppress(OSError, IndexError):
            last_words = f" (its last output: {(self.scratch / 'server.log').read_text().splitlines()[-1]})"
        return f"was lost because the server that forks it died{last_words}"

    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP holds the server, which otherwise may just be slow to import."""
        with contextlib.suppress(psutil.Error):
            keeper = psutil.Process(self._keeper.pid)
            return any(each.status() == psutil.STATUS_STOPPED for each in (keeper, *keeper.children()))
        return False

    def abandon(self) -> None:
        self.channel.close()
        kill_session(self._keeper.pid)

    def disown(self) -> None:
        """In a fork of this process, close its copies of the server's pipes."""
        self.channel.connection.close()
        self._drop_lifeline()

    def _drop_lifeline(self) -> None:
        """Close this process's ends of the pipe. Once all are closed, the keeper cleans up."""
        os.close(self._lifeline)
        os.close(self._lifeline_reader)

    def close(self) -> None:
        self.channel.close()
        self._drop_lifeline()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_CLEAN_UP_SECONDS)
