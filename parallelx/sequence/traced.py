"""A shard that attention code can reshape and multiply, so that its queries stay divided."""

import math
from collections.abc import Callable
from typing import Any

import torch

from parallelx.sequence.running import running
from parallelx.sequence.shard import SequenceShard
from parallelx.utils.lazy import whole
from parallelx.utils.trees import map_tensors, tensors

# The rearranging operations take dims as their arguments, and the resizing ones take sizes.
_REARRANGING = {"transpose", "permute", "unsqueeze", "flatten", "__getitem__"}
_REARRANGING |= {"chunk", "split", "unbind", "cat", "stack"}
_RESIZING = {"view", "reshape", "expand"}
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm"}
_CHOOSING = {"masked_fill", "where", "maximum"}


class TracedShard(SequenceShard):
    """Has the whole sequence's shape, so the module counts positions, and builds biases and masks, as on one device.

    Keys and values are gathered where queries are multiplied with them.
    """

    def compute(self) -> torch.Tensor:
        if running().must_stay_divided:
            raise RuntimeError("The module needs the whole sequence.")
        return super().compute()

    def defer(self, func: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        given = tensors((args, kwargs))
        if name in _PRODUCTS and self.is_intact:
            return self._product(func, given, args, kwargs)
        if all(map(self._goes_with, given)) and name in _REARRANGING:
            return self._rearranged(func, args, kwargs)
        if all(map(self._goes_with, given)) and name in _RESIZING:
            return self._resized(name, func(self.outline, *args[1:], **kwargs))
        return super().defer(func, name, args, kwargs)

    def treats_positions_alone(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        if name == "softmax":
            return kwargs.get("dim", args[1] if len(args) > 1 else None) in (-1, self.ndim - 1)
        is_choice = name in _CHOOSING | {"max"} and len(tensors((args, kwargs))) > 1
        return is_choice or super().treats_positions_alone(name, args, kwargs)

    def _product(self, func: Callable, given: list[torch.Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        *added, left, right = given
        if left is not self or self.along != -2 or right is self or right.ndim < 2:
            return None
        local = {id(each): self._local(each) for each in added} | {id(left): self.part, id(right): _passed(right)}
        args, kwargs = map_tensors(lambda each: local[id(each)], (args, kwargs))
        return self.of(func(*args, **kwargs), self.partition, -2)

    def _rearranged(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Rearrange the parts. The positions end up in the one dim whose size follows the sequence's length."""

        def on(values: Callable[[Any], torch.Tensor]) -> Any:
            return func(*map_tensors(values, args), **map_tensors(values, kwargs))

        length, dims = self.partition.length, set()
        try:
            shorter = on(lambda shard: shard.outline.narrow(self.along, 1, length - 1))
        except (RuntimeError, IndexError):
            return None
        for result, other in zip(tensors(on(lambda shard: shard.outline)), tensors(shorter), strict=False):
            changed = [at for at in range(-result.ndim, 0) if result.shape[at] != other.shape[at]]
            dims.add(changed[0] if len(changed) == 1 and result.shape[changed[0]] == length else None)
        if len(dims) != 1 or (dim := dims.pop()) is None:
            return None
        if dim == -1:
            return on(_passed)
        return map_tensors(lambda part: self.of(part, self.partition, dim), on(lambda shard: shard.part))

    def _resized(self, name: str, outline: torch.Tensor) -> "TracedShard | None":
        """Resize the part to match `outline`, or return None if the positions would not keep a dim of their own."""
        shape, within = list(outline.shape), math.prod(self.shape[self.along + 1 :])
        dims = [at for at in range(-len(shape), -1) if shape[at] == self.partition.length]
        if name == "expand":
            dims = [at for at in dims if at == self.along]
        else:
            dims = [at for at in dims if math.prod(shape[at + 1 :]) == within]
        if not dims or outline.dtype != self.dtype:
            return None
        shape[dims[0]] = self.partition.width
        part = self.part.expand(shape) if name == "expand" else self.part.reshape(shape)
        return self.of(part, self.partition, dims[0])


def _passed(tensor: torch.Tensor) -> torch.Tensor:
    """All positions of keys or values."""
    if isinstance(tensor, SequenceShard) and tensor.computed is None:
        return tensor.partition.gather(whole(tensor.part), tensor.along)
    return whole(tensor)
