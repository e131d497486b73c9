"""Small things that any plain model needs in order to be replayed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from parallelx.utils.trees import map_tensors


def placed(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Copies of the inputs on `device`, with real numbers in `dtype`. A model may write into what it is given."""
    return map_tensors(lambda value: value.to(device, dtype if value.is_floating_point() else None, copy=True), inputs)


def load_parameters(model: nn.Module, weights: Mapping[str, Callable[[], torch.Tensor]]) -> None:
    """One that is missing or has another shape is left as it is; the check of the weights names it."""
    for name, parameter in model.named_parameters():
        if name in weights and (values := weights[name]()).shape == parameter.shape:
            parameter.data.copy_(values)


def nudge(weight: torch.Tensor, share: float, generator: torch.Generator) -> None:
    """Move each value up or down by `share` of itself, or leave it, at random."""
    signs = torch.randint(-1, 2, weight.shape, generator=generator, device=weight.device, dtype=weight.dtype)
    weight.addcmul_(weight, signs, value=share)
