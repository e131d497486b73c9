"""A tensor that is computed only when something needs its values.

`__torch_function__` is not asked about an `autograd.Function`, so `Function.apply` is patched to compute its arguments.
"""

import contextlib
import functools
import gc
from collections.abc import Callable
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any, Self

import torch
from torch.autograd import Function

from parallelx.errors import Refused
from parallelx.utils.trees import map_tensors, tensors

_SHAPE = {"shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "element_size", "is_floating_point"}
_PLACE = {"device", "requires_grad", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse"}
# These take only a dtype and a device from their second tensor.
_CONVERSIONS = {"to", "type_as"}
# The references that were replaced. Python's cache of class attributes may still point to them.
_replaced: list[Any] = []


class LazyTensor(torch.Tensor):
    """Stands in the model's own code for a tensor that this rank has not computed.

    It answers for its shape, dtype and device. A subclass does some operations without the whole, in `defer`. For any
    other, the whole is computed and takes its place, so code that nobody has looked at stays right.
    """

    # The plain tensor that it shares its memory and its place in the graph with.
    carrier: torch.Tensor
    # A meta tensor of the whole's shape and dtype.
    outline: torch.Tensor
    computed: torch.Tensor | None

    @classmethod
    def around(cls, carrier: torch.Tensor, shape: Any, dtype: torch.dtype) -> Self:
        compute_for_autograd_functions()
        lazy = carrier.as_subclass(cls)
        with torch._C.DisableTorchFunctionSubclass():
            if lazy.grad_fn:
                lazy.grad_fn.register_prehook(_refuse_gradient)
        lazy.carrier = carrier
        lazy.outline = torch.empty(shape, dtype=dtype, device="meta")
        lazy.computed = None
        return lazy

    def compute(self) -> torch.Tensor:
        """The whole tensor. All ranks that hold a part of it call this together."""
        raise NotImplementedError

    def defer(self, func: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of `func`, one of whose arguments this is, or None if that needs the whole."""
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        if self.computed is None:
            # Later uses may need a gradient, even if the first does not.
            with torch.set_grad_enabled(self.carrier.requires_grad):
                self.computed = self.compute()
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name in _SHAPE | _PLACE and args and isinstance(args[0], LazyTensor):
            return func(args[0].outline if name in _SHAPE else args[0].carrier, *args[1:], **kwargs)
        if name in _CONVERSIONS and len(args) == 2 and isinstance(args[1], torch.Tensor):
            return args[0].to(args[1].device, args[1].dtype, **kwargs)
        lazy = [each for each in tensors((args, kwargs)) if isinstance(each, LazyTensor)]
        may_defer = bool(lazy) and not kwargs.get("inplace") and kwargs.get("out") is None
        # What is deferred is computed later, with gradients.
        may_defer = may_defer and (torch.is_grad_enabled() or not any(each.carrier.requires_grad for each in lazy))
        if may_defer and (result := lazy[0].defer(func, name, args, kwargs)) is not None:
            return result
        return func(*map_tensors(whole, args), **map_tensors(whole, kwargs))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with all its values."""
    return tensor.whole() if isinstance(tensor, LazyTensor) else tensor


@functools.cache
def compute_for_autograd_functions() -> None:
    """Give every `autograd.Function` whole tensors. Its node would otherwise be tied to a lazy tensor's carrier."""
    # Up to torch 2.15, Function has an `apply` in Python that calls its base's. Since then it has the native one.
    owner: Any = Function.__base__ if isinstance(vars(Function)["apply"], classmethod) else Function
    native = next(vars(kind)["apply"] for kind in owner.__mro__ if "apply" in vars(kind))

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return native(cls, *map(whole, args), **{name: whole(value) for name, value in kwargs.items()})

    owner.apply = classmethod(apply)
    if owner is Function:
        _replace_references()


def _refuse_gradient(_: Any) -> None:
    """The hook of a lazy tensor's own node. Operations use the carrier or the whole, so no gradient belongs here."""
    raise Refused(
        "An autograd.Function was given one rank's part of a tensor, through a reference to its `apply` that was "
        "taken before the model was split. Call it as `MyFunction.apply(...)`, or take the reference afterwards."
    )


def _replace_references() -> None:
    """Update the references that were taken earlier, as in `gelu = GeLU.apply`, which lead to the native `apply`."""
    _replaced.extend(each for each in gc.get_objects() if _is_native_apply(each))
    holders = gc.get_referrers(*_replaced) if _replaced else []
    for holder in holders:
        if isinstance(holder, CellType):
            holder.cell_contents = _current(holder.cell_contents)
        elif isinstance(holder, list) and holder is not _replaced:
            holder[:] = map(_current, holder)
        elif isinstance(holder, tuple):
            for function in gc.get_referrers(holder):
                if isinstance(function, FunctionType) and function.__defaults__ is holder:
                    function.__defaults__ = tuple(map(_current, holder))
        else:
            with contextlib.suppress(TypeError):
                names = holder if isinstance(holder, dict) else vars(holder)
                names.update({name: _current(value) for name, value in names.items() if _is_native_apply(value)})


def _is_native_apply(value: Any) -> bool:
    return type(value) is BuiltinMethodType and value.__name__ == "apply" and isinstance(value.__self__, type(Function))


def _current(value: Any) -> Any:
    return vars(Function)["apply"].__get__(None, value.__self__) if _is_native_apply(value) else value
