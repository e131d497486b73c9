"""Peak memory: what the CUDA allocator handed out, or on CPU the process's resident set."""

import contextlib
import ctypes
import gc
import re
import resource
import sys
from pathlib import Path

import psutil
import torch

_M_MMAP_THRESHOLD = -3


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """Reset the peak, so that it leaves out the checks, which gather whole tensors. On CPU this needs Linux."""
    gc.collect(1)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def return_freed_memory() -> None:
    """Have glibc give every freed tensor back. Its heap would keep several times what one block at a time needs."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)


def free_bytes(device_type: str) -> int:
    if device_type == "cuda":
        return torch.cuda.mem_get_info()[0]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
