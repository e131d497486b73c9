"""transformers' kernel for stacked experts, made to follow autocast.

Autocast does not cover `grouped_mm` (https://github.com/pytorch/pytorch/issues/174763), and transformers then casts the
input to the weight's dtype. With float32 weights, CUDA would run the experts one by one, in float32.
"""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from parallelx.models.kernels import Target, nested_configs
from parallelx.models.structure import AUTOCAST_EXPERTS, GROUPED_EXPERTS, ROW_ALIGNMENT

# Older versions of transformers have no "auto".
_DEFAULT = ALL_EXPERTS_FUNCTIONS["auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"]


class _Cast:
    """Stands for a stack of experts, with its matrices in another dtype."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts = experts
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            setattr(self, name, getattr(experts, name).to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def autocast_experts_forward(experts: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    device = hidden_states.device.type
    if not torch.is_autocast_enabled(device):
        return _DEFAULT(experts, hidden_states, *args, **kwargs)
    dtype = torch.get_autocast_dtype(device)
    cast: Any = _Cast(experts, dtype)
    if any(size * dtype.itemsize % ROW_ALIGNMENT for size in cast.down_proj.shape[1:]):
        # `grouped_mm` cannot take such rows. The model's own loop over its experts can, and follows autocast.
        return inspect.unwrap(type(experts).forward)(experts, hidden_states, *args, **kwargs)
    return _DEFAULT(cast, hidden_states, *args, **kwargs)


ALL_EXPERTS_FUNCTIONS.register(AUTOCAST_EXPERTS, autocast_experts_forward)


def let_experts_autocast(model: nn.Module, asked: PreTrainedConfig, target: Target) -> None:
    """For mixed precision, replace the experts' default kernel, which ignores autocast. `asked` is the job's config."""
    is_default = all(each._experts_implementation is None for each in nested_configs(asked))
    if not (is_default and target.trains and target.dtype.itemsize == 2):
        return
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and config._experts_implementation in GROUPED_EXPERTS:
            config._experts_implementation_internal = AUTOCAST_EXPERTS
