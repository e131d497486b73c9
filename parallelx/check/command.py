"""Starts the checked command below a `keeper` process, and reads its exit status and its output."""

import contextlib
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psutil

from parallelx.check.folder import REPLAY_VARIABLE, RecordFolder
from parallelx.check.keeper import DONE, STOP, STOPPED
from parallelx.utils.redaction import redact, remember_secrets

_LAST_BYTES = 2**18
_LAST_LINES = 30
_LONGEST_LINE = 400
# What torchrun and DeepSpeed's launcher print once a rank has died would push the rank's own error out.
_LAUNCHER_SUMMARY = re.compile(
    r"^.*(Sending process \d+ closing signal|failed \(exitcode:|Killing subprocess \d+)", re.M
)
_EXCEPTION = re.compile(r"^(\[rank\d+\]: )?([\w.]+(Error|Exception)\b.*)$", re.M)
# Inductor starts its workers, and its test of the CPU, with a PYTHONPATH of its own. They run nothing of the script's.
_OF_THE_COMPILER = re.compile(r"torch/_inductor/compile_worker|cdll\.LoadLibrary\(")

# A script's own W&B run would capture the command line and the output, which may hold keys and rows.
_NO_WANDB_CAPTURE = {"WANDB_CONSOLE": "off", "WANDB__DISABLE_META": "true", "WANDB_DISABLE_JOB_CREATION": "true"}


class Command:
    """A running command, whose Python processes load the `sitecustomize` in `folder`.

    Leaving the context kills every process that it started, and with `guards_files` undoes its changes to files.
    """

    def __init__(
        self, arguments: Sequence[str], folder: RecordFolder, log: Path, *, guards_files: bool, is_replay: bool = False
    ) -> None:
        self._folder, self._log = folder, log
        self._status: int | None = None
        self._unwatched: set[int] = set()
        # For each command line and environment that was seen, whether a watched process had them.
        self._is_watched: dict[tuple, bool] = {}
        self._has_stopped, self._started = False, time.time_ns()
        keeper = [sys.executable, "-m", "parallelx.check.keeper", str(folder.path), _python_path(str(folder.path))]
        environment = {"PYTHONUNBUFFERED": "1", "PYTHONPATH": _python_path(folder.settings.root), **_NO_WANDB_CAPTURE}
        if is_replay:
            environment[REPLAY_VARIABLE] = "1"
        with log.open("wb") as output:
            self._keeper = subprocess.Popen(
                [*keeper, "guarded" if guards_files else "unguarded", *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=os.environ | environment,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._send(DONE)
        # The record must outlast the restoring of files, also after a second Ctrl-C.
        while self._keeper.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):
                self._keeper.communicate()

    def stop(self) -> None:
        """Kill the command's processes. Its files stay as they are until the context ends."""
        self._send(STOP)
        while not self._has_stopped:
            self._read_line()

    def poll(self, seconds: float) -> int | None:
        """The exit status, or None if the command still runs after `seconds`."""
        assert self._keeper.stdout is not None
        if self._status is not None:
            time.sleep(seconds)
        elif select.select([self._keeper.stdout], [], [], seconds)[0]:
            self._read_line()
        return self._status

    def unwatched_process(self) -> str | None:
        """The command line of a process that has loaded torch without our `sitecustomize`, if there is one.

        A fork may take long to mark itself, so it counts as watched if it has a watched process's command line and
        environment. In case its parent ended before it was seen, a process must also be found on two calls in a row.
        On the way this learns the secrets that a wrapper script has given its processes, which they may print.
        """
        earlier, self._unwatched = self._unwatched, set()
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._keeper.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    arguments, environment = process.cmdline(), process.environ()
                    if (program := (*arguments, *environment.items())) not in self._is_watched:
                        self._is_watched[program] = False
                        remember_secrets([arguments, environment])
                    is_compiler = any(map(_OF_THE_COMPILER.search, arguments))
                    self._is_watched[program] |= is_compiler or self._folder.knows_process(process.pid)
                    if not self._is_watched[program] and _has_loaded_torch(process.pid):
                        if process.pid in earlier:
                            return " ".join(redact(arguments))
                        self._unwatched.add(process.pid)
        return None

    def last_output(self) -> list[str]:
        """The last lines of its output. Of a progress bar, only the final state is kept."""
        lines = (line.rstrip().rpartition("\r")[2] for line in self._tail().split("\n"))
        return [line[:_LONGEST_LINE] for line in lines if line][-_LAST_LINES:]

    def traceback(self) -> list[str]:
        """The last lines of the first exception that has ended one of its Pythons, if one has."""
        found = redact(self._folder.first_exception(self._started) or "").splitlines()
        return [line[:_LONGEST_LINE] for line in found if line.strip(" ^~")][-_LAST_LINES:]

    def exception(self) -> str | None:
        """The first exception that ended a process. Those of other ranks follow from it."""
        found = _EXCEPTION.search(self._tail().partition("Traceback (most recent")[2])
        found = _EXCEPTION.search("".join(self.traceback()[-1:])) or found
        return found[2][:_LONGEST_LINE] if found else None

    def _send(self, word: bytes) -> None:
        assert self._keeper.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._keeper.stdin.write(word)

    def _read_line(self) -> None:
        assert self._keeper.stdout is not None
        line = self._keeper.stdout.readline()
        self._has_stopped = line in (STOPPED, b"")
        if self._status is None:
            self._status = 1 if self._has_stopped else int(line)

    def _tail(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _LAST_BYTES))
            return redact(_LAUNCHER_SUMMARY.split(file.read().decode(errors="replace"))[0])


def _python_path(first: str) -> str:
    return os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")]))


def _has_loaded_torch(pid: int) -> bool:
    return b"libtorch_python" in Path(f"/proc/{pid}/maps").read_bytes()
