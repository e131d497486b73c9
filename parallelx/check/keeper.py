"""The process above a command, which ends all that the command started, however the check itself ends.

python -m parallelx.check.keeper FOLDER COMMAND... prints the command's exit status, and waits for its input to close.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil

from parallelx.ranks.local.processes import adopt_orphans, kill_session, reap_children

_NOT_FOUND = 127


def keep(folder: str, command: list[str]) -> None:
    """Run `command`, with its output on this process's stderr, and kill all of it once stdin has a byte or closes.

    If stdin closes without a byte, the check has died, and so its record `folder` is removed here.
    """
    adopt_orphans()
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        threading.Thread(target=lambda: _tell(process.wait()), daemon=True).start()
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        _tell(_NOT_FOUND)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    goes_on = os.read(0, 1)
    # A launcher that saw a rank die would restart it, and a shell would go on to its next line.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.suspend()
    kill_session(os.getpid())
    reap_children()
    if not goes_on:
        shutil.rmtree(folder, ignore_errors=True)


def _tell(status: int) -> None:
    with contextlib.suppress(OSError):
        os.write(1, f"{status}\n".encode())


if __name__ == "__main__":
    keep(sys.argv[1], sys.argv[2:])
