"""This machine: its processor and cores, its huge pages, and a cache of measurements that all its processes share."""

import contextlib
import functools
import hashlib
import json
import math
import mmap
import os
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from parallelx.utils.files import write_atomically


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@functools.cache
def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def map_huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE)
    # Only Linux has the advice, and not every kernel takes it.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)  # type: ignore[attr-defined, unused-ignore]
    return memory


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "parallelx"
    return Path(os.environ.get("PARALLELX_CACHE") or home).expanduser()


def measured_once(facts: list[Any], measure: Callable[[], Any]) -> Any:
    """What `measure` returned for the first process that asked with these `facts`. The others wait for it.

    Raises OSError, before measuring, if the cache cannot be written.
    """
    path = cache_folder() / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # One lock for all, since two measurements at once would disturb each other.
        with FileLock(path.with_name("measuring.lock")):
            if not path.exists():
                write_atomically(path, json.dumps({"facts": facts, "value": measure()}))
    try:
        return json.loads(path.read_bytes())["value"]
    except (ValueError, KeyError, TypeError) as error:
        raise OSError(f"{path} is damaged. Delete it.") from error


def memory_file(undo: contextlib.ExitStack, otherwise: Path) -> Path:
    """The path of a new file in memory, which the user's processes on this machine can open until `undo` is closed.

    Only Linux has such files, and it hides those of a process that has changed its user. There it is `otherwise`.
    """
    if sys.platform == "linux":
        descriptor = os.memfd_create("record")
        undo.callback(os.close, descriptor)
        path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        if path.exists() and path.parent.stat().st_uid == os.geteuid():
            return path
    otherwise.parent.mkdir(parents=True, exist_ok=True)
    return otherwise
