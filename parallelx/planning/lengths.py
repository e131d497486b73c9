"""Notices code that branches on the sequence's length, which the planner's short rows would not show.

A context rank that gave such code a part of the sequence would send it down the branch for a shorter one.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Length(int):
    """A sequence's length, or a number that was computed from it."""

    on_branch: Callable[[], None]

    @classmethod
    def of(cls, value: int, on_branch: Callable[[], None]) -> "_Length":
        length = cls(value)
        length.on_branch = on_branch
        return length


class WatchedLengths(TorchFunctionMode):
    """Calls `on_branch` when one of the `sizes` that a tensor's shape has given out is held against a threshold."""

    def __init__(self, sizes: Callable[[], set[int]], on_branch: Callable[[], None]) -> None:
        super().__init__()
        self._sizes, self._on_branch = sizes, on_branch

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size(map(self._watched, result))
        return self._watched(result) if func is torch.Tensor.size else result

    def _watched(self, size: int) -> int:
        return _Length.of(size, self._on_branch) if size in self._sizes() else size


def _method(name: str, is_threshold: Callable[[int, Any], bool]) -> Callable:
    def method(length: _Length, other: Any) -> Any:
        if type(other) in (int, float) and is_threshold(int(length), other):
            length.on_branch()
        result = getattr(int, name)(length, other)
        return _Length.of(result, length.on_branch) if type(result) is int else result

    return method


for _names, _is_threshold in (
    # Every rank has at least two positions, so a test for a single one comes out as it does for the whole.
    (("lt", "le", "gt", "ge"), lambda _, other: other >= 2),
    # Chunks that are longer than the planner's rows.
    (("floordiv", "truediv", "mod", "divmod"), operator.lt),
    (("add", "radd", "sub", "rsub", "mul", "rmul"), lambda *_: False),
):
    for _name in _names:
        setattr(_Length, f"__{_name}__", _method(f"__{_name}__", _is_threshold))
