"""The process above a command, which ends all that it started and restores its files, however the check itself ends.

python -m parallelx.check.keeper FOLDER PYTHONPATH guarded|unguarded COMMAND... prints the command's exit status. It
kills the command at the first byte of its input, and restores the files when that closes.
"""

import contextlib
import errno
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from parallelx.check.files.guard import FileGuard
from parallelx.check.files.seccomp import Listener, SystemCall
from parallelx.check.folder import REPLAY_VARIABLE, RecordFolder
from parallelx.errors import UserError
from parallelx.jobs.ranks.local.processes import SCHEDULER_SIGNALS, adopt_orphans, kill_session, reap_children

STOP, DONE, STOPPED = b"s", b"d", b"stopped\n"
_NOT_FOUND = 127
_SECONDS_BETWEEN_LOOKS = 0.25


def keep(folder: RecordFolder, python_path: str, command: list[str], *, is_guarded: bool) -> None:
    """Run `command`, with its output on this process's stderr.

    If stdin closes without `DONE`, the check has died, and so its record `folder` is removed here.
    """
    adopt_orphans()
    for number in SCHEDULER_SIGNALS:
        # Unlike SIG_IGN, a handler is not passed on to the command.
        signal.signal(number, lambda *_: None)
    guard = FileGuard(folder) if is_guarded else None
    has_started = threading.Event()

    def run() -> None:
        _run(command, os.environ | {"PYTHONPATH": python_path}, has_started)
        # Keep this thread alive: once no thread uses the filter, `select` always reports the listener as ready.
        threading.Event().wait()

    try:
        if guard:
            _serve(Listener(run), guard, folder, has_started)
        else:
            threading.Thread(target=run, daemon=True).start()
            has_started.wait()
            select.select([sys.stdin], [], [])
    finally:
        _kill_command()
        if guard:
            # On a full disk, the files are to be restored all the same.
            with contextlib.suppress(OSError):
                guard.command_has_ended()
        _send(STOPPED)
        # The replay comes first, since it may need what the command has installed.
        check_is_alive = DONE in sys.stdin.buffer.read()
        if guard:
            notes = guard.restore()
            with contextlib.suppress(OSError):
                folder.write("notes on files", notes)
        # The replay has a keeper too, which must not take the record from the one that restores.
        if not check_is_alive and REPLAY_VARIABLE not in os.environ:
            shutil.rmtree(folder.path, ignore_errors=True)


def _run(command: list[str], environment: dict[str, str], has_started: threading.Event) -> None:
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=environment)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        _send(b"%d\n" % _NOT_FOUND)
    else:
        threading.Thread(target=lambda: _send(b"%d\n" % process.wait()), daemon=True).start()
    finally:
        has_started.set()


def _serve(listener: Listener, guard: FileGuard, folder: RecordFolder, has_started: threading.Event) -> None:
    """Answer the command's system calls until the check writes to stdin or closes it."""
    next_look = 0.0
    while True:
        sources = [listener, sys.stdin] if has_started.is_set() else [listener]
        ready = select.select(sources, [], [], _SECONDS_BETWEEN_LOOKS)[0]
        if sys.stdin in ready:
            return
        if ready and (call := listener.receive()):
            try:
                _answer(listener, guard, call)
            except UserError as error:
                # The call gets no answer, so it waits until the command is killed.
                folder.write("failure", {"verdict": "error", "reason": str(error)})
        if (began := time.monotonic()) > next_look:
            guard.look()
            # With many processes or files, looking must not keep the command waiting.
            next_look = time.monotonic() + max(_SECONDS_BETWEEN_LOOKS, 10 * (time.monotonic() - began))


def _answer(listener: Listener, guard: FileGuard, call: SystemCall) -> None:
    try:
        paths = call.paths()
    except (OSError, OverflowError) as error:
        # A bad address fails the call itself.
        if getattr(error, "errno", errno.EIO) == errno.EIO or not listener.is_waiting(call):
            return listener.answer(call)
        raise UserError(
            f"The command was stopped, since the check may not see which file it is about to change ({error}). "
            "Set kernel.yama.ptrace_scope to 1 or less, or pass --unguarded-files."
        ) from error
    try:
        try:
            proceeds = guard.before(call, paths)
        except FileNotFoundError:
            # Another process has removed a file while it was being set aside.
            proceeds = guard.before(call, paths)
    except OSError as error:
        raise UserError(
            f"The command was stopped before it changed {os.path.realpath(paths[-1])}, which cannot be backed up "
            f"({error}). Make room for a copy on its disk, or have the script write elsewhere."
        ) from error
    listener.answer(call, pretend=not proceeds)


def _kill_command() -> None:
    # A launcher that saw a rank die would restart it, and a shell would go on to its next line.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.suspend()
    kill_session(os.getpid())
    reap_children()


def _send(line: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(1, line)


if __name__ == "__main__":
    keep(RecordFolder(Path(sys.argv[1])), sys.argv[2], sys.argv[4:], is_guarded=sys.argv[3] == "guarded")
