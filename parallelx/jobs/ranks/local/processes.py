"""Finds and ends everything a job started."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

# Schedulers send these to every process of a job. A process that cleans up after the others must survive them.
SCHEDULER_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """On Linux, keep descendants findable even after they leave the session and their own parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_session(leader: int) -> None:
    """Kill the descendants of `leader` and the members of its session, except it and the calling process."""
    seen = {leader, os.getpid()}
    # A process may fork between being listed and being killed, so list until nothing is new.
    while found := _members(leader) - seen:
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        seen |= found


def reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _members(leader: int) -> set[int]:
    members = set()
    with contextlib.suppress(psutil.Error):
        members = {child.pid for child in psutil.Process(leader).children(recursive=True)}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if pid and os.getsid(pid) == leader:
                members.add(pid)
    return members
