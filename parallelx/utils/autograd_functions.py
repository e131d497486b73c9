"""Converts the arguments of every `autograd.Function`, which `__torch_function__` is not asked about."""

import contextlib
import gc
from collections.abc import Callable
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any

from torch.autograd import Function

# The references that were replaced. Python's cache of class attributes may still point to them.
_replaced: list[Any] = []


def convert_arguments(convert: Callable[[Any], Any]) -> None:
    """From now on, pass each argument of `Function.apply` through `convert`."""
    # Up to torch 2.15, Function has an `apply` in Python that calls its base's. Since then it has the native one.
    owner: Any = Function.__base__ if isinstance(vars(Function)["apply"], classmethod) else Function
    native = next(vars(kind)["apply"] for kind in owner.__mro__ if "apply" in vars(kind))

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        return native(cls, *map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    owner.apply = classmethod(apply)
    if owner is Function:
        _replace_references()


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
