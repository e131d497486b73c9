"""Where a replay keeps what it needs later: on the device while that has room, then on the host, and last on disk."""

import collections
import functools
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from parallelx.utils.memory import free_bytes
from parallelx.verdict.record.tensor_file import Reader, TensorFile
from parallelx.verdict.reference.budget import ReferenceBudget

# The bytes that this process's spools hold, by the type of device.
_held: collections.Counter[str] = collections.Counter()


class Spool:
    """Make it before the plain model takes the memory that its budget needs."""

    def __init__(self, budget: ReferenceBudget, folder: Path) -> None:
        self._folder = folder
        self._file: Callable[[], TensorFile | None] = lambda: None
        free = {device: free_bytes(device) + _held[device] for device in (budget.device, "cpu")}
        self._room = budget.spare(free)

    def keep(self, tensor: torch.Tensor, *, copy: bool = False) -> Reader:
        """The reader gives the tensor on any device. Its room is free again once the reader is dropped."""
        for device in (tensor.device, torch.device("cpu")):
            if _held[device.type] + tensor.nbytes <= self._room.get(device.type, 0):
                read = functools.partial(torch.detach, tensor.detach().to(device, copy=copy))
                _held[device.type] += tensor.nbytes
                weakref.finalize(read, _held.subtract, {device.type: tensor.nbytes})
                return read
        return self._open_file().keep(tensor)

    def start_file(self) -> None:
        """A file is removed when nothing in it is needed, so what lives longer than the rest should have its own."""
        self._file = lambda: None

    def _open_file(self) -> TensorFile:
        file = self._file() or TensorFile.temporary(self._folder)
        self._file = weakref.ref(file)
        return file
