"""Smaller forms of a large tensor, which keep a training run's record within a few bytes a parameter."""

import functools
import math
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from parallelx.verify.tensor_file import StoredTensor, TensorFile

RUN = 256
# Elements that are worked on together, so that intermediate values stay in the processor's cache.
CHUNK = 2**18
_FINGERPRINT = 64
_LARGEST_HALF = 2.0**15
# float16 is off by at most 2**-11, and a signed byte tells 2**8 steps of that range apart.
_STEPS_OF_THE_REST = 2.0**18
# Half a step. A tensor that was packed finely is off by some 60% of this, as a share of its norm.
PACKING_ERROR = 0.5 / _STEPS_OF_THE_REST


@dataclass(frozen=True)
class PackedTensor:
    """Reads a float32 tensor that was kept as float16, and perhaps a byte more for what float16 rounded away."""

    half: StoredTensor
    rest: StoredTensor | None
    scale: float

    @classmethod
    def write(cls, file: TensorFile, tensor: torch.Tensor, *, is_fine: bool) -> "PackedTensor | None":
        """Store each value to within 2**-11 of itself, or 2**-18 if `is_fine`.

        Returns None, and stores nothing, for a tensor that is not float32, not finite, or all but zero.
        """
        largest = max(map(abs, map(float, tensor.aminmax())))
        if tensor.dtype != torch.float32 or not 1e-30 < largest < torch.inf:
            return None
        scale = _LARGEST_HALF / largest
        half = torch.empty(tensor.shape, dtype=torch.float16, device=tensor.device)
        rest = torch.empty(tensor.shape, dtype=torch.int8, device=tensor.device)
        for values, high, low in zip(*map(_chunks, (tensor, half, rest)), strict=True):
            scaled = values * scale
            high.copy_(scaled)
            if is_fine:
                low.copy_(scaled.div_(high).sub_(1).mul_(_STEPS_OF_THE_REST).nan_to_num_(0).round_().clamp_(-127, 127))
        return cls(file.keep(half), file.keep(rest) if is_fine else None, scale)

    def __call__(self) -> torch.Tensor:
        values = self.half().float().div_(self.scale)
        if self.rest:
            for part, low in zip(_chunks(values), _chunks(self.rest()), strict=True):
                part.addcmul_(part, low.float(), value=1 / _STEPS_OF_THE_REST)
        return values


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
    signs = _signs().to(tensor.device)
    return torch.cat([runs_of(part).double() @ signs for part in _chunks(tensor.detach())]).cpu()


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A position-weighted checksum of each of 64 runs of values, so that a permutation changes it.

    The sums are in float64. Each kind of processor adds in its own order, which float32 would show.
    """
    sums = _weighted_sums(tensor.view(-1))
    return sums if sums.isfinite().all() else _weighted_sums(tensor.view(-1).nan_to_num(1e4, 1e4, -1e4))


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


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.reshape(-1).split(CHUNK)


@functools.cache
def _signs() -> torch.Tensor:
    return torch.randint(2, (RUN,), generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2 - 1
