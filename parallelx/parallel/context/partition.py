"""Divides a sequence's positions among ranks, and moves tensors between the parts and the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from parallelx.models.cut import Cut, spans
from parallelx.planning.plan import Positions

_MOST_DIMS = 8


class Peers(Protocol):
    """The ranks that share a sequence: a `Group`, or the threads of the planner's proof."""

    size: int

    def __hash__(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def host(self) -> "Peers": ...

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def gather_uneven(self, tensor: torch.Tensor, dim: int, sizes: list[int]) -> list[torch.Tensor]: ...

    def all_to_all(
        self, parts: list[torch.Tensor], shape: Callable[[int, int], Sequence[int]]
    ) -> list[torch.Tensor]: ...


class Partition:
    """The positions that each of the `peers` holds. By default a whole tensor's gradient is a term of a sum."""

    def __init__(self, peers: Peers, cut: Cut) -> None:
        self.peers, self.cut, self.length = peers, cut, cut.size

    @property
    def width(self) -> int:
        """How many positions this rank has."""
        return self.cut.widths[self.peers.rank]

    @staticmethod
    def can_divide(length: int, ranks: int) -> bool:
        """Whether every rank gets two positions. A single one would broadcast against the whole, and hide a mistake."""
        return length >= 2 * ranks

    def take(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's positions."""
        return self.own(whole, dim)

    def gather(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """All ranks' positions, in their order."""
        return self.gather_summing_gradients(part, dim)

    def spread(self, value: torch.Tensor) -> torch.Tensor:
        """Prepare a tensor, such as a norm's weight, that each rank applies to its own positions."""
        return value

    def gather_summing_gradients(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """`gather` for code in which each rank computes a term of the gradient."""
        return with_backward(part, lambda each: self.joined(each, dim), lambda each: self.summed(each, dim))

    def joined(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        """All-gather, without a gradient."""
        return self.cut.along(dim).join(self.peers.gather_uneven(part, dim, self.cut.widths))

    def summed(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """Reduce-scatter, without a gradient."""
        parts = [self.cut.along(dim).take(whole, rank) for rank in range(self.peers.size)]
        terms = self.peers.all_to_all(parts, lambda _, target: parts[target].shape)
        return terms[0] + terms[1] if len(terms) == 2 else torch.stack(terms).sum(0, dtype=whole.dtype)

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """A copy of this rank's positions. A view would keep the whole alive."""
        return torch.cat(
            [whole.narrow(dim, start, stop - start) for start, stop in self.cut.ranges[self.peers.rank]], dim
        )


class ContextPartition(Partition):
    """Context ranks each hold an early and a late span, so that causal attention is equal work for all.

    On them, every gradient is one term of a sum over the ranks, as on data ranks. So whatever runs on the whole
    sequence is right as it stands, and all weights' gradients are averaged alike.
    """

    @staticmethod
    @functools.lru_cache(64)
    def of(peers: Peers, length: int) -> "ContextPartition":
        halves = spans(length, 2 * peers.size)
        return ContextPartition(peers, Cut(0, length, tuple((halves[at], halves[-1 - at]) for at in range(peers.size))))

    def is_whole(self, tensor: torch.Tensor, at: Positions) -> bool:
        if tensor.ndim != at.ndim:
            return False
        return tensor.shape[at.dim] % self.length == 0 if at.folded else tensor.shape[at.dim] == self.length

    def is_part(self, tensor: torch.Tensor, at: Positions) -> bool:
        if tensor.ndim != at.ndim:
            return False
        return tensor.shape[at.dim] % self.width == 0 if at.folded else tensor.shape[at.dim] == self.width

    def take_at(self, whole: torch.Tensor, at: Positions) -> torch.Tensor:
        return _unfolded(self.take, whole, at, self.length)

    def gather_at(self, part: torch.Tensor, at: Positions) -> torch.Tensor:
        return _unfolded(self.gather, part, at, self.width)

    def find_positions(self, part: torch.Tensor, rows: int) -> Positions | None:
        """Where a tensor that the plan does not know has its positions, judged by its shape on all ranks."""
        own = torch.tensor([[*part.shape, *[0] * _MOST_DIMS][:_MOST_DIMS]])
        sizes = torch.cat(self.peers.host.gather_uneven(own, 0, [1] * self.peers.size)).T.tolist()
        if sizes[0] == [rows * width for width in self.cut.widths]:
            return Positions(0, part.ndim, folded=True)
        return next((Positions(dim, part.ndim) for dim in (1, 2, 0) if sizes[dim] == self.cut.widths), None)


class TensorPartition(Partition):
    """Tensor ranks each hold one span. On them, a whole tensor has its whole gradient on every rank."""

    @staticmethod
    @functools.lru_cache(64)
    def of(peers: Peers, length: int) -> "TensorPartition":
        return TensorPartition(peers, Cut.even(0, length, peers.size))

    def take(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        return with_backward(whole, lambda each: self.own(each, dim), lambda each: self.joined(each, dim))

    def gather(self, part: torch.Tensor, dim: int) -> torch.Tensor:
        return with_backward(part, lambda each: self.joined(each, dim), lambda each: self.own(each, dim))

    def spread(self, value: torch.Tensor) -> torch.Tensor:
        return with_backward(value, lambda each: each.view_as(each), lambda each: self.peers.all_reduce(_copy(each)))

    def reduce_scatter(self, partial: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's positions of the sum of all ranks' partial outputs."""
        return with_backward(partial, lambda each: self.summed(each, dim), lambda each: self.joined(each, dim))


def with_backward(tensor: torch.Tensor, forward: Callable, backward: Callable) -> torch.Tensor:
    """`forward(tensor)`, whose gradient `backward` turns into that of `tensor`. Both must be linear."""
    return _Linear.apply(tensor, forward, backward)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: Callable, backward: Callable) -> torch.Tensor:
        # Zeros in place of a missing gradient would have unused parameters decayed.
        ctx.set_materialize_grads(False)
        ctx.backward_of = backward
        return forward(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return None if gradient is None else ctx.backward_of(gradient), None, None


def _unfolded(move: Callable, tensor: torch.Tensor, at: Positions, positions: int) -> torch.Tensor:
    if not at.folded:
        return move(tensor, at.dim)
    return move(tensor.unflatten(at.dim, (-1, positions)), at.dim + 1).flatten(at.dim, at.dim + 1)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
