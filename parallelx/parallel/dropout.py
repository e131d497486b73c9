"""Which ranks draw the same dropout masks: tensor ranks do, except inside a split, and no others."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import nn

from parallelx.planning.plan import TensorPlan
from parallelx.utils.generators import generator_of, own_stream
from parallelx.utils.scopes import temporarily


class RandomStreams:
    """Random numbers for the model alone. The caller's generators, which may be shuffling data, are left as they were.

    Each stage of each micro-batch of each call has its own seed, so a micro-batch that runs twice draws the same
    masks, whatever the order. Until there is a `seed`, the model draws from the caller's generators.
    """

    def __init__(self, device: torch.device) -> None:
        self.seed: int | None = None
        self.calls = 0
        self._device = device
        self._microbatch: tuple[int, int] | None = None

    def advance(self) -> None:
        self.calls += 1

    @contextlib.contextmanager
    def seeded(self, data_rank: int, index: int) -> Iterator[None]:
        """Seed the generators for one micro-batch while the block runs, and then restore the caller's states."""
        if self.seed is None:
            yield
            return
        states = generator_states(self._device)
        try:
            with temporarily(self, _microbatch=(data_rank, index)):
                self.start_stage(0)
                yield
        finally:
            set_generator_states(states, self._device)

    def start_stage(self, stage: int) -> None:
        if self._microbatch is not None:
            digest = hashlib.blake2b(repr((self.seed, self.calls, self._microbatch, stage)).encode(), digest_size=7)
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

    Otherwise heads on different ranks would drop alike, and uneven shards would put the ranks out of step.
    """
    for name, split in plan.by_scope():
        if split.kind == "paired":
            scope, stream = model.get_submodule(name), _OwnStream(device, rank)
            for column in split.columns:
                scope.get_submodule(column).register_forward_pre_hook(stream.enter)
            scope.get_submodule(str(split.row)).register_forward_pre_hook(stream.leave)
            # Activation checkpointing ends its second run with an exception, perhaps before the row.
            scope.register_forward_hook(stream.leave, always_call=True)


class _OwnStream:
    """Hooks that enter `own_stream` and leave it."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._rank = device, rank
        self._entered: contextlib.ExitStack | None = None

    @torch.compiler.disable
    def enter(self, module: nn.Module, *_: Any) -> None:
        if module.training and self._entered is None:
            self._entered = contextlib.ExitStack()
            self._entered.enter_context(own_stream(self._device, self._rank))

    @torch.compiler.disable
    def leave(self, *_: Any) -> None:
        if self._entered is not None:
            self._entered.close()
            self._entered = None
