"""Runs as one operator the activations that transformers writes out as several."""

import torch
from torch import nn
from transformers.activations import NewGELUActivation


def fuse_activations(model: nn.Module) -> None:
    """Run GPT-2's GELU as one operator, which keeps one tensor for the backward instead of four."""
    for module in model.modules():
        if type(module) is NewGELUActivation and "forward" not in vars(module):
            module.forward = _tanh_gelu


def _tanh_gelu(input: torch.Tensor) -> torch.Tensor:
    return nn.functional.gelu(input, approximate="tanh")
