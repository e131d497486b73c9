"""Constructs modules whose parameters take no memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parallelx.models.structure import owner

_INITIALISERS = ("normal_", "uniform_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "erfinv_", "clamp_")


@contextlib.contextmanager
def constructing(seed: int) -> Iterator[None]:
    """A context with a seed of its own, in which initialisers pass over meta tensors."""
    with torch.random.fork_rng(devices=[]), _SkipInitialisers():
        torch.default_generator.manual_seed(seed)
        yield


def fill_meta_buffers(model: nn.Module) -> None:
    """Give zeros to the buffers that were made in the likeness of a parameter on the meta device."""
    for name, buffer in list(model.named_buffers()):
        if buffer.is_meta:
            setattr(*owner(model, name), torch.zeros_like(buffer, device="cpu"))


class _SkipInitialisers(TorchFunctionMode):
    """Skips weight initialisers on meta tensors.

    There they do nothing, but take longer than all the rest of building a small model.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _INITIALISERS and (target := args[0] if args else kwargs["tensor"]).is_meta:
            return target
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def parameters_on_meta(keep_vectors: bool = False) -> Iterator[None]:
    """Have the parameters that modules get in the block take no memory."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or (keep_vectors and parameter.ndim < 2):
            return None
        return nn.Parameter(parameter.detach().to("meta"), requires_grad=parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
