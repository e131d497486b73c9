"""Copies a model whose layers may have a `forward` of the user's own."""

import copy
import types
from typing import Any

from torch import nn


def copy_model(model: nn.Module, replacements: dict[int, Any]) -> Any:
    """A deep copy, with `replacements` in place of the objects that have those ids.

    `deepcopy` leaves functions alone, so one that calls the layer's former `forward` would go on running the original.
    """
    copies = dict(replacements)
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        if "forward" in vars(module):
            module.forward = _rebound(module.forward, copies)
    return copied


def _rebound(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    """`value`, with every part of the model that it refers to exchanged for that part's copy."""
    if id(value) in copies or not depth:
        return copies.get(id(value), value)

    def rebound(inner: Any) -> Any:
        return _rebound(inner, copies, depth - 1)

    if isinstance(value, types.MethodType):
        return types.MethodType(rebound(value.__func__), rebound(value.__self__))
    if not isinstance(value, types.FunctionType) or value.__module__.startswith(("torch.", "transformers.")):
        return value
    names = value.__globals__.keys() & set(value.__code__.co_names)
    used = {name: rebound(value.__globals__[name]) for name in names}
    cells = tuple(types.CellType(rebound(cell.cell_contents)) for cell in value.__closure__ or ())
    defaults = tuple(map(rebound, value.__defaults__ or ()))
    function = types.FunctionType(value.__code__, value.__globals__ | used, value.__name__, defaults, cells)
    function.__kwdefaults__ = {name: rebound(default) for name, default in (value.__kwdefaults__ or {}).items()}
    return function
