"""How much of each GPU every process holds, in memory that all processes of a simulated machine share.

A machine is the first process that loads the device, and all that it starts. Each process has a row, on which it holds
a lock. The system releases that when the process dies, and so its memory is free again however it ended.
"""

import contextlib
import fcntl
import mmap
import os

import numpy

_VARIABLE, _NAME = "SIMULATED_GPU_LEDGER", "simulated-gpus"
_ROW = numpy.dtype([("gpu", "i8"), ("held", "i8")])
_ROWS = 256


def own_gpu():
    """Each rank has its own GPU unless all share one. A process that is no rank has rank 0's, as `cuda:0` is."""
    return 0 if os.environ.get("SIMULATED_GPU_SHARED") else int(os.environ.get("RANK", 0))


def join_machine():
    """The ledger's path. The file has no name on disk, and lasts as long as the process that has made it."""
    with contextlib.suppress(KeyError, OSError):
        if _NAME in os.readlink(path := os.environ[_VARIABLE]):
            return path
    descriptor = os.memfd_create(_NAME)
    os.ftruncate(descriptor, _ROWS * _ROW.itemsize)
    os.environ[_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"
    return os.environ[_VARIABLE]


class Ledger:
    """One process's view of it."""

    def __init__(self):
        self._descriptor = os.open(join_machine(), os.O_RDWR)
        self._rows = numpy.frombuffer(mmap.mmap(self._descriptor, 0), _ROW)
        self._own = next(row for row in range(_ROWS) if self._try_lock(row, fcntl.LOCK_EX))
        self._gpu = own_gpu()
        self._rows[self._own] = self._gpu, 0

    def hold(self, size):
        self._rows["held"][self._own] = size

    def held_by_all(self):
        """The bytes in use on this process's GPU. Those of the dead count until `forget_the_dead`."""
        return int(self._rows["held"] @ (self._rows["gpu"] == self._gpu))

    def forget_the_dead(self):
        for row in self._rows["held"].nonzero()[0].tolist():
            if row != self._own and self._try_lock(row, fcntl.LOCK_SH):
                self._rows["held"][row] = 0
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, row)

    def _try_lock(self, row, kind):
        try:
            fcntl.lockf(self._descriptor, kind | fcntl.LOCK_NB, 1, row)
        except OSError:
            return False
        return True
