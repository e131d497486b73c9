"""A tensor of which this rank has some positions, and that passes for the whole in the model's own code."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

import torch

from parallelx.sequence.partition import Partition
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
