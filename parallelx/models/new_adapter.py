"""The first weights of a new LoRA adapter, with which it changes no output."""

import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from parallelx.models.structure import aliases, output_dim


class _AdaptedWeight(NamedTuple):
    name: str
    dtype: torch.dtype
    # The dim that runs over its layer's outputs.
    outputs: int


class NewAdapterWeights:
    """They are drawn as peft draws them, but each is seeded by its name, so that all processes have the same.

    `model` must not be split yet. DoRA's magnitudes start as the norms of the weights that `read_base` gives.
    """

    def __init__(self, model: nn.Module, seed: int, read_base: Callable[[str], torch.Tensor]) -> None:
        self._seed, self._read_base = seed, read_base
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        first = {alias: name for name, names in aliases(model).items() for alias in names}
        self._magnitudes = {}
        for name in self._shapes:
            path, is_magnitude, _ = name.partition(".lora_magnitude_vector.")
            if is_magnitude:
                layer, weight = model.get_submodule(f"{path}.base_layer"), first[f"{path}.base_layer.weight"]
                outputs = 1 if isinstance(layer, nn.Embedding) else output_dim(layer) or 0
                self._magnitudes[name] = _AdaptedWeight(weight, model.get_parameter(weight).dtype, outputs)

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        if base := self._magnitudes.get(name):
            rows = self._read_base(base.name).detach().to(base.dtype).movedim(base.outputs, 0).flatten(1)
            return rows.double().norm(dim=1).view(shape)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        if ".lora_A." in name:
            bound = math.prod(shape[1:]) ** -0.5
            return torch.empty(shape).uniform_(-bound, bound, generator=generator)
        return torch.randn(shape, generator=generator) if ".lora_embedding_B." in name else torch.zeros(shape)
