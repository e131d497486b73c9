"""Imports a module in the fork server, unless that starts the GPU, after which no fork could use it.

An import cannot be undone, so it happens in a fork. That fork then either becomes the server or is thrown away.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
from multiprocessing import Pipe

from parallelx.ranks.local.processes import adopt_orphans

_CUDA_DRIVER = "libcuda.so.1"


def import_if_harmless(module: str) -> None:
    """Import `module` unless it starts the GPU. This may return in a fork, so no workers may be running."""
    reader, writer = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        is_harmless = False
        try:
            _import(module)
            is_harmless = not _has_started_gpu()
        finally:
            if not is_harmless:
                os._exit(0)
        with reader, writer:
            writer.send_bytes(b"taking over")
        return adopt_orphans()
    writer.close()
    with reader, contextlib.suppress(EOFError):
        reader.recv_bytes()
        os._exit(0)
    os.waitpid(pid, 0)


def _import(module: str) -> None:
    # Collecting while importing is wasted time, and collecting later would make each worker copy these pages.
    gc.disable()
    # A worker that needs the module imports it again, and reports the error.
    with contextlib.suppress(BaseException):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _has_started_gpu() -> bool:
    """Ask the CUDA driver and torch: triton starts the driver without torch, and torch also drives other GPUs."""
    return _driver_is_started() or _torch_refuses_forks()


def _driver_is_started() -> bool:
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return False
    # Before cuInit this fails, and starts nothing.
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _torch_refuses_forks() -> bool:
    if (cuda := sys.modules.get("torch.cuda")) is None:
        return False
    # Merely counting the GPUs can be enough, and torch admits that only to a fork.
    if (pid := os.fork()) == 0:
        os._exit(cuda._is_in_bad_fork())
    return os.waitpid(pid, 0)[1] != 0 or cuda.is_initialized()
