"""The differentiable collectives that tensor parallelism needs."""

from collections.abc import Callable
from typing import Any

import torch

from parallelx.parallel.comm.group import Group
from parallelx.parallel.context.partition import TensorPartition
from parallelx.parallel.context.running import running
from parallelx.parallel.context.shard import SequenceShard
from parallelx.utils.lazy import LazyTensor

# Operators take only plain values, so a compiled graph names its collectives by a position here.
_REGISTERED: list["Collectives"] = []


def _sum_over(tensor: torch.Tensor, group: int) -> torch.Tensor:
    return _REGISTERED[group].group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))


def _gather_over(tensor: torch.Tensor, group: int, widths: list[int]) -> torch.Tensor:
    return torch.cat(_REGISTERED[group].group.gather_uneven(tensor, -1, widths), -1)


# Not `custom_op`, whose checks take longer than a token's all-reduce.
_LIBRARY = torch.library.Library("parallelx", "FRAGMENT")
_LIBRARY.define("all_reduce(Tensor tensor, int group) -> Tensor")
_LIBRARY.define("all_gather(Tensor tensor, int group, int[] widths) -> Tensor")
_LIBRARY.impl("all_reduce", _sum_over, "CompositeExplicitAutograd")
_LIBRARY.impl("all_gather", _gather_over, "CompositeExplicitAutograd")
_all_reduce, _all_gather = torch.ops.parallelx.all_reduce.default, torch.ops.parallelx.all_gather.default
torch.library.register_fake(_all_reduce, lambda tensor, group: tensor.new_empty(tensor.shape))
torch.library.register_fake(
    _all_gather, lambda tensor, group, widths: tensor.new_empty(*tensor.shape[:-1], sum(widths))
)


class Collectives:
    """The differentiable collectives of one tensor-parallel group.

    They keep values and gradients the same on every rank outside the split layers.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.rank = group, group.rank
        self._index = len(_REGISTERED)
        _REGISTERED.append(self)
        # During greedy generation, the layer whose logits need not be gathered.
        self.greedy_head: torch.nn.Module | None = None
        # What to do between the start and the end of each all-reduce of a backward.
        self.overlapped_work: Callable[[], None] | None = None

    def copy_to_tensor_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        """Identity forward, all-reduce backward: for a replicated tensor that enters code which computes a shard.

        Under sequence parallelism that is an all-gather forward and a reduce-scatter backward.
        """
        if isinstance(tensor, LazyTensor):
            if isinstance(tensor, SequenceShard) and isinstance(tensor.partition, TensorPartition) and tensor.is_intact:
                return tensor.partition.gather_summing_gradients(tensor.part, tensor.along)
            tensor = tensor.whole()
        return _Copy.apply(tensor, self._index) if tensor.requires_grad and torch.is_grad_enabled() else tensor

    def reduce_from_tensor_ranks(self, partial: torch.Tensor) -> torch.Tensor:
        """All-reduce forward, identity backward. `partial` may be overwritten."""
        if partial.requires_grad or torch.compiler.is_compiling():
            return _Reduce.apply(partial, self._index)
        return self.group.all_reduce(partial.contiguous())

    def reduce_row_output(self, partial: torch.Tensor) -> torch.Tensor:
        """`reduce_from_tensor_ranks`, of which under sequence parallelism each rank gets only its own positions."""
        if running().scatters and partial.ndim > 1 and TensorPartition.can_divide(partial.shape[-2], self.group.size):
            partition = TensorPartition.of(self.group, partial.shape[-2])
            return SequenceShard.of(partition.reduce_scatter(partial, -2), partition, -2)
        return self.reduce_from_tensor_ranks(partial)

    def gather_from_tensor_ranks(self, shard: torch.Tensor, widths: list[int]) -> torch.Tensor:
        """All-gather along the last dim forward, and take this rank's slice of the gradient backward."""
        if shard.requires_grad or torch.compiler.is_compiling():
            return _Gather.apply(shard, self._index, widths, self.rank)
        return _gather_over(shard, self._index, widths)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, group: int) -> torch.Tensor:
        _pass_on_missing_gradients(ctx)
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if gradient is None:
            return None, None
        if _records_graph():
            return _Reduce.apply(gradient, ctx.group), None
        if torch.compiler.is_compiling() or not (work := _REGISTERED[ctx.group].overlapped_work):
            return _all_reduce(gradient, ctx.group), None
        total = gradient.clone(memory_format=torch.contiguous_format)
        _REGISTERED[ctx.group].group.all_reduce_during(total, work)
        return total, None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, group: int) -> torch.Tensor:
        _pass_on_missing_gradients(ctx)
        ctx.group = group
        return _all_reduce(partial, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if gradient is not None and _records_graph():
            gradient = _Copy.apply(gradient, ctx.group)
        return gradient, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: torch.Tensor, group: int, widths: list[int], rank: int) -> torch.Tensor:
        _pass_on_missing_gradients(ctx)
        ctx.start = sum(widths[:rank])
        ctx.width = widths[rank]
        ctx.group = group
        return _all_gather(shard, group, widths)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None, None]:
        if gradient is None:
            return None, None, None, None
        whole = _Copy.apply(gradient, ctx.group) if _records_graph() else gradient
        return whole.narrow(-1, ctx.start, ctx.width), None, None, None


def _records_graph() -> bool:
    """Whether this backward records a graph of its own, as for a gradient penalty."""
    return not torch.compiler.is_compiling() and torch.is_grad_enabled()


def _pass_on_missing_gradients(ctx: Any) -> None:
    """Keep missing gradients as None. Autograd would put zeros there, and unused parameters would then be decayed."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
