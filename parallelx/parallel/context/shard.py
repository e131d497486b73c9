"""A tensor of which this rank has some positions, and that passes for the whole in the model's own code."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Self

import torch

from parallelx.parallel.context.partition import Partition
from parallelx.parallel.context.running import running
from parallelx.utils.generators import own_stream
from parallelx.utils.lazy import LazyTensor, whole
from parallelx.utils.trees import map_tensors, tensors

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow")
_ELEMENTWISE = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")),
    *("neg", "__neg__", "sqrt", "rsqrt", "square", "tanh", "sigmoid", "gelu", "relu", "silu", "clamp", "dropout"),
    *("to", "float", "double", "half", "bfloat16", "contiguous", "clone"),
}
_WATCHING_GRADIENTS = {"register_hook", "retain_grad", "requires_grad_"}
_NORMS = {"layer_norm", "rms_norm"}
_REDUCTIONS = {"mean", "sum", "var"}
# The rearranging operations take dims as their arguments, and the resizing ones take sizes.
_REARRANGING = {"transpose", "permute", "unsqueeze", "flatten", "__getitem__"}
_REARRANGING |= {"chunk", "split", "unbind", "cat", "stack"}
_RESIZING = {"view", "reshape", "expand"}
_MATMULS = {"matmul", "__matmul__", "bmm", "baddbmm"}
_CHOOSING = {"masked_fill", "where", "maximum"}


class SequenceShard(LazyTensor):
    """Stays a part through whatever treats each position alone: residuals, dropout and norms.

    Under both the context axis and sequence parallelism, `part` is itself a shard.
    """

    part: torch.Tensor
    partition: Partition
    # Counted from the end, as broadcasting does. It is never the last.
    along: int
    _version_gathered: int

    @classmethod
    def of(cls, part: torch.Tensor, partition: Partition, dim: int) -> Self:
        shape = list(part.shape)
        shape[dim] = partition.length
        shard = cls.around(part.carrier if isinstance(part, LazyTensor) else part, shape, part.dtype)
        shard.part, shard.partition, shard.along = part, partition, dim % len(shape) - len(shape)
        return shard

    @property
    def is_intact(self) -> bool:
        """Whether `part` still has its values. It does not if the model has written into the whole."""
        if self.computed is None:
            return not isinstance(self.part, SequenceShard) or self.part.is_intact
        return not self.computed.is_inference() and self.computed._version == self._version_gathered

    def form(self) -> Callable[[torch.Tensor], "SequenceShard"]:
        """What makes a shard of the same positions from another carrier."""
        inner: Any = self.part.form() if isinstance(self.part, SequenceShard) else lambda carrier: carrier
        kind, partition, along = type(self), self.partition, self.along
        return lambda carrier: kind.of(inner(carrier), partition, along)

    def compute(self) -> torch.Tensor:
        gathered = self.partition.gather(whole(self.part), self.along)
        self._version_gathered = 0 if gathered.is_inference() else gathered._version
        return gathered

    def defer(self, func: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if name in _WATCHING_GRADIENTS:
            # All that follows must go through the whole, whose gradient is wanted.
            self.whole()
            self._version_gathered = -1
        if not all(self._goes_with(each) for each in tensors((args, kwargs)) if isinstance(each, LazyTensor)):
            return None
        if name == "__getitem__":
            index = args[1] if isinstance(args[1], tuple) else args[1:]
            return self if all(map(_takes_all, index)) and args[0] is self else None
        if not self.treats_positions_alone(name, args, kwargs):
            return None
        is_random = name == "dropout" and kwargs.get("training") and kwargs.get("p")
        with own_stream(self.device, self.partition.peers.rank) if is_random else contextlib.nullcontext():
            result = func(*map_tensors(self._local, args), **map_tensors(self._local, kwargs))
        if result is NotImplemented:
            return None
        return self if result is self.part else self.of(result, self.partition, self.along)

    def treats_positions_alone(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        return name in _ELEMENTWISE or (bool(args) and args[0] is self and _is_over_features(name, args, kwargs))

    def _goes_with(self, other: torch.Tensor) -> bool:
        if not isinstance(other, SequenceShard):
            return False
        return other.is_intact and (other.partition, other.along) == (self.partition, self.along)

    def _local(self, operand: torch.Tensor) -> torch.Tensor:
        if isinstance(operand, SequenceShard):
            return operand.part
        if operand.ndim < -self.along or operand.shape[self.along] == 1:
            return self.partition.spread(operand) if operand.requires_grad else operand
        if operand.shape[self.along] != self.partition.length:
            raise RuntimeError(f"Tensors of shapes {tuple(self.shape)} and {tuple(operand.shape)} do not broadcast.")
        return self.partition.take(operand, self.along)


def _takes_all(index: Any) -> bool:
    is_open = isinstance(index, slice) and index.stop is index.step is None
    return index is Ellipsis or (is_open and index.start in (None, 0))


def _is_over_features(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this is a norm or a reduction over the last dim alone."""
    if name in _NORMS:
        return len(args) > 1 and len(args[1]) == 1
    dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
    return name in _REDUCTIONS and dim in (-1, [-1], (-1,)) and kwargs.get("keepdim") is True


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
        if name in _MATMULS and self.is_intact:
            return self._matmul(func, given, args, kwargs)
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

    def _matmul(self, func: Callable, given: list[torch.Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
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
        shape = list(outline.shape)
        within = math.prod(self.shape[self.along + 1 :])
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
