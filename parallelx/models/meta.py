"""Builds a model without its weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from parallelx.models.structure import aliases, assign, owner

_INITIALISERS = ("normal_", "uniform_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "erfinv_", "clamp_")


def build_meta_model(construct: Callable[[], PreTrainedModel], dtype: torch.dtype, seed: int) -> PreTrainedModel:
    """Parameters go to the meta device as they are made. Buffers stay real, since no checkpoint has them all."""
    with torch.random.fork_rng(devices=[]), _parameters_on_meta(), _SkipInitialisers():
        torch.default_generator.manual_seed(seed)
        model = construct()
    for name, buffer in list(model.named_buffers()):
        if buffer.is_meta:
            # It was made in a parameter's likeness.
            setattr(*owner(model, name), torch.zeros_like(buffer, device="cpu"))
    _widen_fragile_modules(model, dtype)
    return model.eval()


class _SkipInitialisers(TorchFunctionMode):
    """On the meta device they do nothing, but take longer than all the rest of building a small model."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _INITIALISERS and (target := args[0] if args else kwargs["tensor"]).is_meta:
            return target
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(parameter.detach().to("meta"), requires_grad=parameter.requires_grad)

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        yield
    finally:
        handle.remove()


def _widen_fragile_modules(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Keep in float32 the modules that `from_pretrained` keeps in float32."""
    fragile = [*(model._keep_in_fp32_modules_strict or [])] if dtype.itemsize == 2 else []
    fragile += (model._keep_in_fp32_modules or []) if dtype == torch.float16 else []
    for name, names in aliases(model).items():
        if any(part in name for part in fragile):
            assign(model, names, model.get_parameter(name).detach().float())
