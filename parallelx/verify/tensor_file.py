"""Tensors appended to one file as raw bytes, so that recording thousands of small ones is cheap."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy
import torch


@dataclass(frozen=True)
class Stored:
    """Where in its file a tensor lies."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class TensorFile:
    path: Path
    size: int = 0
    # The file's bytes, while it travels to a machine that cannot open `path`.
    contents: bytes | None = None
    # It is removed when nothing refers to it any more.
    is_temporary: bool = False

    def __del__(self) -> None:
        if self.is_temporary:
            self.path.unlink(missing_ok=True)

    def append(self, tensor: torch.Tensor) -> Stored:
        if not self.size:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        stored = Stored(self.size, tuple(tensor.shape), tensor.dtype)
        with self.path.open("ab" if self.size else "wb") as file:
            self.size += file.write(raw_bytes(tensor).data)
        return stored

    def read(self, stored: Stored) -> torch.Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype)
        buffer, count = raw_bytes(tensor).data, math.prod(stored.shape) * stored.dtype.itemsize
        if self.contents is not None and count:
            buffer[:] = memoryview(self.contents)[stored.offset : stored.offset + count]
        elif count:
            with self.path.open("rb") as file:
                file.seek(stored.offset)
                if file.readinto(buffer) != count:
                    raise OSError(f"{self.path} was cut short while the job ran. Set TMPDIR to a folder with room.")
        return tensor

    def take_along(self) -> None:
        """Move the bytes from the disk into this object, which is about to be sent to another machine."""
        self.contents = self.path.read_bytes() if self.size else b""
        self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class StoredTensor:
    """Reads one tensor when it is called."""

    file: TensorFile
    stored: Stored

    def __call__(self) -> torch.Tensor:
        return self.file.read(self.stored)

    def part(self, start: int, stop: int) -> torch.Tensor:
        """These of its elements, in row-major order."""
        stored, count = self.stored, math.prod(self.stored.shape)
        length = max(0, min(stop, count) - start)
        return self.file.read(Stored(stored.offset + start * stored.dtype.itemsize, (length,), stored.dtype))


def raw_bytes(tensor: torch.Tensor) -> numpy.ndarray:
    """A tensor's bytes in row-major order. For a contiguous tensor on the CPU they are its own memory."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided((len(flat),), (1,)).view(torch.uint8).numpy()
