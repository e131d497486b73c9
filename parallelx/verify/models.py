"""Small things that any plain model needs in order to be replayed."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from parallelx.utils.trees import map_tensors


def placed(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Copies of the inputs on `device`, with real numbers in `dtype`. A model may write into what it is given."""
    return map_tensors(lambda value: value.to(device, dtype if value.is_floating_point() else None, copy=True), inputs)


def load_parameters(model: nn.Module, weights: Mapping[str, Callable[[], torch.Tensor]]) -> None:
    """Copy `weights` into the model. Any that is missing or misshapen is skipped; the `weights` check names it."""
    for name, parameter in model.named_parameters():
        if name in weights and (values := weights[name]()).shape == parameter.shape:
            parameter.data.copy_(values)


def copied_weights(model: nn.Module, dtype: torch.dtype) -> dict[str, Callable[[], torch.Tensor]]:
    return {name: weight.detach().to("cpu", dtype, copy=True).detach for name, weight in model.named_parameters()}


def take_gradients(model: nn.Module, scale: float) -> dict[str, torch.Tensor]:
    """The parameters' gradients over `scale`. The model is left without any."""
    gradients = {
        name: parameter.grad.to_dense() if scale == 1 else parameter.grad.to_dense().div_(scale)
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    model.zero_grad()
    return gradients


def nudged(name: str, weight: torch.Tensor, share: float) -> torch.Tensor:
    """The weight with each value moved up, down or not at all by `share` of itself. `name` seeds the choice."""
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    signs = torch.randint(-1, 2, weight.shape, generator=generator, device=weight.device, dtype=weight.dtype)
    return weight.addcmul(weight, signs, value=share)


def redrawn(read: Callable[[], torch.Tensor], seed: str, share: float) -> torch.Tensor:
    """The weight with one value in 64 moved by `share` of itself.

    That hardly changes what the model computes, but gives all of it other rounding errors.
    """
    weight = read()
    draws = torch.randint(128, weight.shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())))
    return weight.addcmul(weight, (draws == 0).to(weight) - (draws == 1).to(weight), value=share)


def nudge_all(model: nn.Module, share: float) -> None:
    for name, parameter in model.named_parameters() if share else ():
        parameter.data = nudged(name, parameter.data, share)
