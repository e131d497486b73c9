"""A whole model that takes the memory of one module: its blocks' weights are computed only while they are used.

transformers maps a checkpoint's files, so a weight takes memory only once it is copied: to another dtype, or into a
stack of experts. Here its loader runs as it does for any user, and those copies are put off.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.models.structure import aliases, ancestors, assign, block_names
from parallelx.utils.trees import map_tensors, tensors

aten = torch.ops.aten
_CPU = torch.device("cpu")
_COPIES = {aten._to_copy.default, aten.clone.default, aten.cat.default, aten.stack.default}
# A dispatch mode holds in one thread only, and transformers' loader has several unless this is set.
_WITHOUT_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


class Deferred(torch.Tensor):
    """A tensor that holds no values, and computes them for each operation. Once it is written to, it keeps them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    compute: Callable[[], torch.Tensor]
    # The tensor that this one is a view of, which a write must reach.
    viewed: "Deferred | None"
    kept: torch.Tensor | None

    def __new__(
        cls,
        like: torch.Tensor,
        compute: Callable[[], torch.Tensor],
        viewed: "Deferred | None" = None,
        device: torch.device = _CPU,
    ) -> Any:
        if viewed is not None:
            device = viewed.device
        # A view shares its base's version counter, which a tensor that is made in inference mode cannot take.
        with torch.inference_mode(viewed is not None and viewed.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), dtype=like.dtype, device=device
            )
        tensor.compute, tensor.viewed, tensor.kept = compute, viewed, None
        return tensor

    @property
    def origin(self) -> "Deferred":
        return self if self.viewed is None else self.viewed.origin

    def __deepcopy__(self, memo: dict) -> torch.Tensor:
        values = values_of(self).clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], Deferred):
            return _defer(func, args, kwargs, viewed=args[0])
        written = tensors(kwargs.get("out", args[0])) if func._schema.is_mutable else []
        for tensor in written:
            if isinstance(tensor, Deferred):
                tensor.origin.kept = values_of(tensor.origin)
        return _run(func, args, kwargs)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the same values."""
    if not isinstance(tensor, Deferred):
        return tensor
    return tensor.compute() if tensor.kept is None else tensor.kept


@contextlib.contextmanager
def copies_deferred() -> Iterator[None]:
    """Put off each copy of a matrix that is in a mapped file, or is deferred itself. This goes around a loader."""
    before = os.environ.get(_WITHOUT_THREADS, "0")
    os.environ[_WITHOUT_THREADS] = "1"
    try:
        with _DeferCopies():
            yield
    finally:
        os.environ[_WITHOUT_THREADS] = before


def defer_only_blocks(model: nn.Module) -> None:
    """Compute for good all but the blocks' matrices. Libraries tell tied embeddings by their address, for one."""
    blocks = set(block_names(model))
    for name, names in aliases(model).items():
        parameter = model.get_parameter(name)
        if isinstance(parameter, Deferred) and (parameter.ndim < 2 or blocks.isdisjoint(ancestors(name))):
            assign(model, names, values_of(parameter))
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, values_of(buffer))


@contextlib.contextmanager
def computed_once_per_call(model: nn.Module) -> Iterator[None]:
    """Have each module keep its weights while it runs. A loop over experts would compute their stack for each one."""

    def keep(weights: list[Deferred], *_: Any) -> None:
        for weight in weights:
            weight.kept = values_of(weight)

    def release(weights: list[Deferred], *_: Any) -> None:
        for weight in weights:
            weight.kept = None

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            origins = [each.origin for each in module.parameters(recurse=False) if isinstance(each, Deferred)]
            if weights := [each for each in origins if each.kept is None]:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(keep, weights)))
                hooks.enter_context(module.register_forward_hook(functools.partial(release, weights)))
        yield


class _DeferCopies(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stays_on_cpu = kwargs.get("device") in (None, _CPU)
        if func in _COPIES and stays_on_cpu and all(map(_is_stored_matrix, tensors(args[0]))):
            return _defer(func, args, kwargs)
        return func(*args, **kwargs)


def _is_stored_matrix(tensor: torch.Tensor) -> bool:
    # Memory that torch has allocated can be resized, and a mapped file cannot.
    return tensor.ndim > 1 and (isinstance(tensor, Deferred) or not tensor.untyped_storage().resizable())


def _defer(func: Any, args: Any, kwargs: dict[str, Any], viewed: Deferred | None = None) -> Any:
    """What the operator returns, one tensor or a list, with only its shape worked out."""
    options = kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs
    like = func(*map_tensors(_on_meta, args), **options)
    compute = functools.partial(_run, func, args, kwargs)
    if isinstance(like, torch.Tensor):
        return Deferred(like, compute, viewed)
    return [Deferred(each, functools.partial(_item, compute, index), viewed) for index, each in enumerate(like)]


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*map_tensors(values_of, args), **map_tensors(values_of, kwargs))


def _item(compute: Callable[[], list[torch.Tensor]], index: int) -> torch.Tensor:
    return compute()[index]
