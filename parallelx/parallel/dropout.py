"""Which ranks draw the same dropout masks: tensor ranks do, except inside a split, and no others."""

from typing import Any

import torch
from torch import nn

from parallelx.planning.plan import TensorPlan


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator


class OwnRandomness:
    """A stream for the model alone. The caller's generators, which may be shuffling data, stay equal across ranks."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = list(dict.fromkeys([torch.default_generator, generator_of(device)]))
        self._states = [torch.Generator(each.device).manual_seed(seed).get_state() for each in self._generators]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for index, generator in enumerate(self._generators):
            state, self._states[index] = self._states[index], generator.get_state()
            generator.set_state(state)


def separate_dropout(model: nn.Module, plan: TensorPlan, rank: int, device: torch.device) -> None:
    """Otherwise heads on different ranks would drop alike, and uneven shares would put the ranks out of step."""
    for split in plan.splits:
        for name in split.scopes if split.kind == "paired" else []:
            scope, stream = model.get_submodule(name), _OwnStream(generator_of(device), rank)
            for column in split.columns:
                scope.get_submodule(column).register_forward_pre_hook(stream.enter)
            scope.get_submodule(str(split.row)).register_forward_pre_hook(stream.leave)
            # Activation checkpointing ends its second run with an exception, perhaps before the row.
            scope.register_forward_hook(stream.leave, always_call=True)


class _OwnStream:
    def __init__(self, generator: torch.Generator, rank: int) -> None:
        self._generator, self._rank = generator, rank
        self._common: torch.Tensor | None = None

    @torch.compiler.disable
    def enter(self, module: nn.Module, *_: Any) -> None:
        if module.training and self._common is None:
            # The seed comes from the common stream, so a recomputed forward draws the same masks.
            seed = int(torch.randint(2**31, ())) + self._rank
            self._common = self._generator.get_state()
            self._generator.manual_seed(seed)

    @torch.compiler.disable
    def leave(self, *_: Any) -> None:
        if self._common is not None:
            self._generator.set_state(self._common)
            self._common = None
