"""torch's default generators, and a stream of random numbers that branches off one."""

import contextlib
import contextvars
import zlib
from collections.abc import Iterator

import torch

from parallelx.utils import gpu

_SHARED_SEEDS: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("shared seeds", default=None)


def generator_of(device: torch.device) -> torch.Generator:
    if not gpu.is_gpu(device):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


@contextlib.contextmanager
def own_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Draw this rank's own random numbers, where its peers work on other values. They are in step again afterwards."""
    generator = generator_of(device)
    # The seeds come from the common stream, so a recomputed forward draws the same masks.
    common = generator.get_state()
    seed = zlib.crc32(common.numpy().data)
    fresh = generator.manual_seed(seed + 1 + rank).get_state()
    shared = [seed]
    token = _SHARED_SEEDS.set(shared)
    try:
        yield
    finally:
        _SHARED_SEEDS.reset(token)
        was_used = len(shared) > 1 or not generator.get_state().equal(fresh)
        generator.set_state(common)
        # The next layer needs another seed. Without dropout, sampling must find the stream where it was.
        if was_used:
            torch.rand(1, device=device)


@contextlib.contextmanager
def shared_stream(device: torch.device) -> Iterator[None]:
    """Within `own_stream`, draw what the peers draw: for a choice about a whole row, such as stochastic depth's."""
    if (shared := _SHARED_SEEDS.get()) is None:
        yield
        return
    generator = generator_of(device)
    own = generator.get_state()
    shared.append(zlib.crc32(b"next", shared[-1]))
    generator.manual_seed(shared[-1])
    try:
        yield
    finally:
        generator.set_state(own)
