"""Tensors appended to one file as raw bytes, so that recording thousands of small ones is cheap."""

import functools
import itertools
import math
import uuid
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from parallelx.utils import progress
from parallelx.utils.trees import raw_bytes

Reader = Callable[[], torch.Tensor]
Readers = Mapping[str, Reader]
Tensors = Mapping[str, torch.Tensor]
Fingerprint = tuple[float, ...]

_MOST_VALUES = 2**24


@dataclass
class TensorFile:
    path: Path
    size: int = 0
    # The file's bytes, while it travels to a machine that cannot open `path`.
    contents: bytes | None = None
    is_temporary: bool = False

    @classmethod
    def temporary(cls, folder: Path) -> "TensorFile":
        """A new file, which is removed when nothing refers to it any more."""
        return cls(folder / uuid.uuid4().hex, is_temporary=True)

    def __del__(self) -> None:
        if self.is_temporary:
            self.path.unlink(missing_ok=True)

    def keep(self, tensor: torch.Tensor, rows: int | None = None) -> "StoredTensor":
        """Append a tensor. Given `rows`, it is only the first of that many, and `write_rows` adds the others."""
        progress.report()
        if not self.size:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        shape = tuple(tensor.shape) if rows is None else (rows, *tensor.shape[1:])
        stored = StoredTensor(self, self.size, shape, tensor.dtype)
        with self.path.open("ab" if self.size else "wb") as file:
            file.write(raw_bytes(tensor))
            self.size += math.prod(shape) * tensor.itemsize
            if rows is not None:
                file.truncate(self.size)
        return stored

    def take_along(self) -> None:
        """Move the bytes from the disk into this object, which is about to be sent to another machine."""
        self.contents = self.path.read_bytes() if self.size else b""
        # A file in memory goes with its descriptor.
        if not self.path.is_symlink():
            self.path.unlink(missing_ok=True)

    def put_down(self, path: Path) -> None:
        """Move the bytes that were taken along into a file, which other processes of this machine can read."""
        assert self.contents is not None
        path.write_bytes(self.contents)
        self.path, self.contents = path, None


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Reads one tensor when it is called."""

    file: TensorFile
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self) -> torch.Tensor:
        progress.report()
        tensor = torch.empty(self.shape, dtype=self.dtype)
        buffer, count = raw_bytes(tensor), tensor.nbytes
        if self.file.contents is not None and count:
            buffer[:] = memoryview(self.file.contents)[self.offset : self.offset + count]
        elif count:
            with self.file.path.open("rb") as file:
                file.seek(self.offset)
                if file.readinto(buffer) != count:
                    raise OSError(f"{file.name} was cut short while the job ran. Set TMPDIR to a folder with room.")
        return tensor

    def spans(self) -> list[slice]:
        """Parts of its first dim that are small enough to be read at once."""
        rows, *rest = self.shape
        size = max(1, _MOST_VALUES // max(1, math.prod(rest)))
        return [slice(start, start + size) for start in range(0, max(1, rows), size)]

    def rows(self, span: slice) -> torch.Tensor:
        """Read only this part of its first dim."""
        start, stop, _ = span.indices(self.shape[0])
        return StoredTensor(self.file, self._offset_of(start), (stop - start, *self.shape[1:]), self.dtype)()

    def write_rows(self, first: int, rows: torch.Tensor) -> None:
        with self.file.path.open("r+b") as file:
            file.seek(self._offset_of(first))
            file.write(raw_bytes(rows))

    def _offset_of(self, row: int) -> int:
        return self.offset + row * math.prod(self.shape[1:]) * self.dtype.itemsize


class LazyTensors(UserDict[str, Any]):
    """Takes readers by name, and reads a tensor whenever it is asked for."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.data[name]()


def times(read: Reader, factor: float) -> Reader:
    return lambda: read() * factor


RUN = 256
# Elements that are worked on together, so that intermediate values stay in the processor's cache.
CHUNK = 2**18
_FINGERPRINT = 64
_SKETCHED = 2**14
_LARGEST_HALF = 2.0**15


def scaled_to_half(tensor: torch.Tensor) -> tuple[torch.Tensor, float] | None:
    """A float32 tensor in float16, and the scale that it took to fit. None if it is all but zero, or not finite."""
    largest = max(map(abs, map(float, tensor.aminmax())))
    if tensor.dtype != torch.float32 or not 1e-30 < largest < torch.inf:
        return None
    scale = _LARGEST_HALF / largest
    return torch.mul(tensor, scale, out=torch.empty_like(tensor, dtype=torch.float16)), scale


def sample_of(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """At most `size` elements, spread over the whole tensor, and the same ones of any tensor as large."""
    flat = tensor.detach().reshape(-1)
    return (flat if len(flat) <= size else flat[_spread(len(flat), size).to(flat.device)]).cpu()


@functools.lru_cache(64)
def _spread(count: int, size: int) -> torch.Tensor:
    offsets = torch.randint(count // size, (size,), generator=torch.Generator().manual_seed(count))
    return torch.arange(size) * count // size + offsets


def checksums(tensor: torch.Tensor) -> torch.Tensor:
    """One checksum for each run of 256 elements: their sum with fixed random signs, which an error in any changes."""
    signs = random_signs(RUN).to(tensor.device)
    return torch.cat([runs_of(part).double() @ signs for part in tensor.detach().reshape(-1).split(CHUNK)]).cpu()


def sketch_of(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of about 256 of a large tensor's elements each, with random signs. A small tensor is its own sketch.

    Sketches add up, and keep the root mean square of any difference. The elements of one sum lie a prime number of
    places apart, so a wrong row or column is spread over many sums, and cannot cancel in one.
    """
    if tensor.numel() <= _SKETCHED:
        return tensor.detach().cpu()
    flat, count = tensor.detach().reshape(-1), _prime_from(tensor.numel() // RUN)
    terms, left_over = divmod(len(flat), count)
    signs = random_signs(CHUNK).to(flat.device, torch.promote_types(flat.dtype, torch.float32)).view(RUN, -1)
    parts = flat[: terms * count].view(terms, count).split(signs.shape[1], dim=1)
    sums = torch.cat([(part * signs[:terms, : part.shape[1]]).sum(0) for part in parts])
    sums[:left_over] += flat[terms * count :]
    return sums.mul_(math.sqrt(count / len(flat))).cpu()


@functools.cache
def _prime_from(least: int) -> int:
    candidates = itertools.count(least + 1)
    return next(each for each in candidates if all(each % factor for factor in range(2, math.isqrt(each) + 1)))


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """A position-weighted checksum of each of 64 runs of values, so that a permutation changes it.

    The sums are in float64. Each kind of processor adds in its own order, which float32 would show.
    """
    sums = _weighted_sums(tensor.view(-1))
    if not sums.isfinite().all():
        sums = _weighted_sums(tensor.view(-1).nan_to_num(1e4, 1e4, -1e4))
    return tuple(sums.tolist())


def _weighted_sums(flat: torch.Tensor) -> torch.Tensor:
    length = max(1, math.ceil(len(flat) / _FINGERPRINT))
    whole, weights = len(flat) - len(flat) % length, _position_weights(length)
    sums = [rows.double() @ weights for rows in flat[:whole].view(-1, length).split(max(1, CHUNK // length))]
    return torch.cat([*sums, (flat[whole:].double() @ weights[: len(flat) - whole]).view(1)])


@functools.lru_cache(16)
def _position_weights(length: int) -> torch.Tensor:
    weights = torch.arange(length, dtype=torch.float64, device="cpu").mul_(0.7548776662).frac_().sub_(0.5)
    return weights + weights.sign() * 0.5


def runs_of(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in rows of `RUN`, with zeros to fill the last."""
    flat = tensor.reshape(-1)
    return (pad(flat, (0, -len(flat) % RUN)) if len(flat) % RUN else flat).view(-1, RUN)


@functools.cache
def random_signs(count: int) -> torch.Tensor:
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2 - 1
