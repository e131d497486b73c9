"""Activations that torch has as one operator, and transformers as several."""

from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation


def fuse_activations(model: nn.Module) -> None:
    """Run GPT-2's GELU as one operator, which keeps one tensor for the backward instead of four."""
    for module in model.modules():
        if type(module) is NewGELUActivation and "forward" not in vars(module):
            module.forward = _tanh_gelu


def _tanh_gelu(input: torch.Tensor, unpatched: Any = NewGELUActivation.forward) -> torch.Tensor:
    if NewGELUActivation.forward is not unpatched:
        return NewGELUActivation()(input)
    return nn.functional.gelu(input, approximate="tanh")
