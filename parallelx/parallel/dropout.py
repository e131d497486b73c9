"""Which ranks draw the same dropout masks: tensor ranks do, except inside a split, and no others."""

import contextlib
import hashlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn

from parallelx.planning.plan import TensorPlan
from parallelx.utils import gpu


def generator_of(device: torch.device) -> torch.Generator:
    if not gpu.is_gpu(device):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


class RandomStreams:
    """Random numbers for the model alone. The caller's generators, which may be shuffling data, are left as they were.

    Each stage of each piece of each call has a seed of its own, so a piece that runs twice draws the same masks,
    whatever the order. Until there is a `seed`, the model draws from the caller's generators.
    """

    def __init__(self, device: torch.device) -> None:
        self.seed: int | None = None
        self.calls = 0
        self._device = device
        self._piece: tuple[int, int] | None = None

    def advance(self) -> None:
        self.calls += 1

    @contextlib.contextmanager
    def piece(self, data_rank: int, index: int) -> Iterator[None]:
        """Seed the generators for one micro-batch while the block runs, and then restore the caller's states."""
        if self.seed is None:
            yield
            return
        outer, states = self._piece, generator_states(self._device)
        self._piece = data_rank, index
        try:
            self.start_stage(0)
            yield
        finally:
            self._piece = outer
            set_generator_states(states, self._device)

    def start_stage(self, stage: int) -> None:
        if self._piece is not None:
            digest = hashlib.blake2b(repr((self.seed, self.calls, self._piece, stage)).encode(), digest_size=7)
            seed = int.from_bytes(digest.digest())
            for generator in {torch.default_generator, generator_of(self._device)}:
                generator.manual_seed(seed)
            # Speech models mask their inputs with numpy's.
            numpy.random.seed(seed % 2**32)
            random.seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    """The states of torch's, numpy's and Python's global generators."""
    own = {"cpu": torch.get_rng_state(), device.type: generator_of(device).get_state()}
    return own | {"numpy": numpy.random.get_state(), "python": random.getstate()}


def set_generator_states(states: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type in states:
        generator_of(device).set_state(states[device.type])
    numpy.random.set_state(states["numpy"])
    random.setstate(states["python"])


def separate_dropout(model: nn.Module, plan: TensorPlan, rank: int, device: torch.device) -> None:
    """Give each tensor rank its own random stream between a pair's column layers and its row layer.

    Otherwise heads on different ranks would drop alike, and uneven shares would put the ranks out of step.
    """
    for split in plan.splits:
        for name in split.scopes if split.kind == "paired" else []:
            scope, stream = model.get_submodule(name), _OwnStream(device, rank)
            for column in split.columns:
                scope.get_submodule(column).register_forward_pre_hook(stream.enter)
            scope.get_submodule(str(split.row)).register_forward_pre_hook(stream.leave)
            # Activation checkpointing ends its second run with an exception, perhaps before the row.
            scope.register_forward_hook(stream.leave, always_call=True)


class _OwnStream:
    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._generator, self._rank = device, generator_of(device), rank
        # The common stream's state, and this one's before it was drawn from.
        self._states: tuple[torch.Tensor, torch.Tensor] | None = None

    @torch.compiler.disable
    def enter(self, module: nn.Module, *_: Any) -> None:
        if module.training and self._states is None:
            # The seed comes from the common stream, so a recomputed forward draws the same masks.
            common = self._generator.get_state()
            self._generator.manual_seed(zlib.crc32(common.numpy().data, self._rank))
            self._states = common, self._generator.get_state()

    @torch.compiler.disable
    def leave(self, *_: Any) -> None:
        if self._states is not None:
            (common, fresh), self._states = self._states, None
            was_used = not self._generator.get_state().equal(fresh)
            self._generator.set_state(common)
            # The next layer needs another seed. Without dropout, sampling must find the stream where it was.
            if was_used:
                torch.rand(1, device=self._device)
