"""Peak memory: what a GPU's allocator handed out, or on CPU the process's resident set."""

import contextlib
import ctypes
import gc
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from parallelx.utils import gpu

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED")
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files with the limit and the usage, and the prefix of the counts that include subgroups.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def peak_bytes(device: torch.device) -> int:
    if gpu.is_gpu(device):
        return torch.get_device_module(device).max_memory_allocated(device)
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """Reset the peak, so that it leaves out the checks, which gather whole tensors. On CPU this needs Linux."""
    gc.collect(1)
    if gpu.is_gpu(device):
        torch.get_device_module(device).reset_peak_memory_stats(device)
        return
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def return_freed_memory() -> None:
    """Have glibc give every freed tensor back. Its heap would keep several times what one block at a time needs."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees for the next. The system would hand out every page again, and zero it."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError, and so do CUDA's libraries."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def release_cache(device: torch.device) -> None:
    """Give the GPU back what torch keeps for reuse, so that another process can have it."""
    if gpu.is_gpu(device):
        torch.get_device_module(device).empty_cache()


def free_bytes(device_type: str) -> int:
    if gpu.is_gpu(device_type):
        release_cache(torch.device(device_type))
        return torch.get_device_module(device_type).mem_get_info()[0]
    return min([_available_on_host(), *_room_in_cgroups()])


def _available_on_host() -> int:
    try:
        import psutil
    except ImportError:
        # The Python of a script that is checked.
        return int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    return psutil.virtual_memory().available


def _room_in_cgroups() -> Iterator[int]:
    """What is left under each limit that this process is under: its own cgroup's, and those above it.

    Slurm sets the limit on the job's cgroup, and puts each task in one further down.
    """
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if files := _CGROUP_FILES.get("memory" if "memory" in controllers.split(",") else controllers):
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):
                    yield _room_in(_CGROUP_ROOT / controllers / group.relative_to("/"), *files)


def _room_in(cgroup: Path, limit: str, usage: str, prefix: str) -> int:
    """The bytes left in one cgroup. Cached files count as free, since they are dropped when room is needed."""
    counts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return int((cgroup / limit).read_text()) - int((cgroup / usage).read_text()) + cached
