"""torch's default generators, and a stream of random numbers that branches off one."""

import contextlib
import zlib
from collections.abc import Iterator

import torch

from parallelx.utils import gpu


def generator_of(device: torch.device) -> torch.Generator:
    if not gpu.is_gpu(device):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


@contextlib.contextmanager
def own_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Draw this rank's own random numbers, where its peers work on other values. They are in step again afterwards."""
    generator = generator_of(device)
    # The seed comes from the common stream, so a recomputed forward draws the same masks.
    common = generator.get_state()
    fresh = generator.manual_seed(zlib.crc32(common.numpy().data, rank)).get_state()
    try:
        yield
    finally:
        was_used = not generator.get_state().equal(fresh)
        generator.set_state(common)
        # The next layer needs another seed. Without dropout, sampling must find the stream where it was.
        if was_used:
            torch.rand(1, device=device)
