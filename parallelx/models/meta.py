"""Builds a model without its weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights, no_tie_weights

from parallelx.models.contents import Contents
from parallelx.models.loading import follow_checkpoint, widen_fragile_tensors
from parallelx.models.structure import owner

_INITIALISERS = ("normal_", "uniform_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "erfinv_", "clamp_")


def build_meta_model(
    construct: Callable[[], PreTrainedModel],
    dtype: torch.dtype,
    seed: int,
    contents_of: Callable[[PreTrainedModel], Contents] | None = None,
    *,
    keep_vectors: bool = False,
) -> PreTrainedModel:
    """Construct a model with its parameters on the meta device. Buffers stay real, since no checkpoint has them all.

    Given `contents_of`, the model is left as `from_pretrained` would leave it after loading that checkpoint.
    With `keep_vectors`, parameters of at most one dim are real too.
    """
    with torch.random.fork_rng(devices=[]), _SkipInitialisers():
        torch.default_generator.manual_seed(seed)
        with parameters_on_meta(keep_vectors), _unfinished() if contents_of else contextlib.nullcontext():
            model = construct()
        fill_meta_buffers(model)
        if contents_of:
            follow_checkpoint(model, contents_of(model), dtype)
        else:
            widen_fragile_tensors(model, dtype)
    return model.eval()


def fill_meta_buffers(model: nn.Module) -> None:
    """Give zeros to the buffers that were made in the likeness of a parameter on the meta device."""
    for name, buffer in list(model.named_buffers()):
        if buffer.is_meta:
            setattr(*owner(model, name), torch.zeros_like(buffer, device="cpu"))


@contextlib.contextmanager
def _unfinished() -> Iterator[None]:
    """Leave out the initialising and tying that `from_pretrained` puts off until it has loaded."""
    with no_init_weights(), no_tie_weights():
        yield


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

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        yield
    finally:
        handle.remove()
