"""Smaller forms of a large tensor, which keep a training run's record within a few bytes a parameter."""

import functools
import math

import torch
from torch.nn.functional import pad

RUN = 256
# Elements that are worked on together, so that intermediate values stay in the processor's cache.
CHUNK = 2**18
_FINGERPRINT = 64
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
    signs = _signs().to(tensor.device)
    return torch.cat([runs_of(part).double() @ signs for part in tensor.detach().reshape(-1).split(CHUNK)]).cpu()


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


@functools.cache
def _signs() -> torch.Tensor:
    return torch.randint(2, (RUN,), generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2 - 1
