"""Which slices of a tensor each rank holds."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Cut:
    """How a tensor is sharded: along `dim`, of `size` entries, rank r holds `ranges[r]`, packed in that order.

    Several ranges describe a fused weight. Ranks may overlap, as they do on a shared key/value head.
    """

    dim: int
    size: int
    ranges: tuple[Ranges, ...]

    @classmethod
    def even(cls, dim: int, size: int, ranks: int) -> "Cut":
        return cls(dim, size, tuple((span,) for span in spans(size, ranks)))

    @classmethod
    def of_indices(cls, dim: int, size: int, indices: Iterable[Sequence[int]]) -> "Cut":
        """The cut in which rank r holds the entries `indices[r]`."""
        return cls(dim, size, tuple(_runs(held) for held in indices))

    def along(self, dim: int) -> "Cut":
        return Cut(dim, self.size, self.ranges)

    def width(self, rank: int) -> int:
        return sum(stop - start for start, stop in self.ranges[rank])

    @functools.cached_property
    def widths(self) -> list[int]:
        return [self.width(rank) for rank in range(len(self.ranges))]

    def index(self, rank: int, device: torch.device | None = None) -> torch.Tensor:
        """The indices along `dim` that `rank` holds."""
        return torch.cat([torch.arange(start, stop, device=device) for start, stop in self.ranges[rank]])

    def holders(self) -> torch.Tensor:
        """How many ranks hold each entry."""
        return torch.cat([self.index(rank) for rank in range(len(self.ranges))]).bincount(minlength=self.size)

    @property
    def overlaps(self) -> bool:
        return sum(self.widths) > self.size

    def runs(self, rank: int, *, disjoint: bool = False) -> Iterator[tuple[int, int, int]]:
        """Each of rank's ranges as its position in the shard, its start and its stop.

        With `disjoint`, an entry counts only where it is first held, so that all ranks' runs tile the whole.
        """
        is_trimmed = disjoint and self.overlaps
        position = 0
        held = [span for ranges in self.ranges[:rank] for span in ranges] if is_trimmed else []
        for start, stop in self.ranges[rank]:
            at = start
            for low, high in [*sorted(held), (stop, stop)]:
                if at < min(low, stop):
                    yield position + at - start, at, min(low, stop)
                at = max(at, high)
            if is_trimmed:
                held.append((start, stop))
            position += stop - start

    def take(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        """Rank's shard of `whole`; a view where the shard is one range."""
        slices = [whole.narrow(self.dim, start, stop - start) for start, stop in self.ranges[rank]]
        return slices[0] if len(slices) == 1 else torch.cat(slices, self.dim)

    def join(self, shards: Sequence[torch.Tensor], *, prefer: int = 0) -> torch.Tensor:
        """The inverse of `take`. Where ranks overlap, the copy of rank `prefer` wins."""
        shape = list(shards[0].shape)
        shape[self.dim] = self.size
        whole = shards[0].new_empty(shape)
        for rank in sorted(range(len(shards)), key=lambda rank: rank == prefer):
            slices = shards[rank].split([stop - start for start, stop in self.ranges[rank]], self.dim)
            for (start, stop), part in zip(self.ranges[rank], slices, strict=True):
                whole.narrow(self.dim, start, stop - start).copy_(part)
        return whole


def spans(size: int, parts: int) -> list[tuple[int, int]]:
    """`size` entries in `parts` consecutive spans whose lengths differ by at most one, longest first."""
    each, spare = divmod(size, parts)
    return list(itertools.pairwise(part * each + min(part, spare) for part in range(parts + 1)))


def _runs(indices: Sequence[int]) -> Ranges:
    runs = (list(run) for _, run in itertools.groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]))
    return tuple((run[0][1], run[-1][1] + 1) for run in runs)


class Chunk(NamedTuple):
    """A box of a larger tensor: where it starts along each dim, and its values."""

    offsets: tuple[int, ...]
    values: torch.Tensor

    def within(self, larger: torch.Tensor) -> torch.Tensor:
        """The view of `larger` that this box covers."""
        return box(larger, self.offsets, self.values.shape)


@dataclass(frozen=True)
class Shard:
    """What a rank stores of a tensor of `shape`: the box `stored` of the slice that `cut` gives tensor rank `rank`."""

    shape: tuple[int, ...]
    stored: Chunk
    cut: Cut | None
    rank: int

    @classmethod
    @torch.no_grad()
    def of(cls, tensor: torch.Tensor, cut: Cut | None = None, rank: int = 0) -> "Shard":
        """The shard that is a view of `tensor`: a tensor rank's slice, which may be a DTensor on any mesh."""
        shape = list(tensor.shape)
        if cut:
            shape[cut.dim] = cut.size
        if isinstance(tensor, DTensor):
            (place,) = tensor.__create_chunk_list__()
            return cls(tuple(shape), Chunk(tuple(place.offsets), tensor.to_local().detach()), cut, rank)
        return cls(tuple(shape), Chunk((0,) * tensor.ndim, tensor.detach()), cut, rank)

    def from_row(self, first: int, rows: int) -> "Shard":
        """The same values, where the slice starts at row `first` of a tensor that has `rows`."""
        offsets, values = self.stored
        return Shard((rows, *self.shape[1:]), Chunk((first + offsets[0], *offsets[1:]), values), self.cut, self.rank)

    def copy_from(self, whole: torch.Tensor) -> None:
        """Take its values from the whole tensor."""
        for chunk in self.chunks():
            chunk.values.copy_(chunk.within(whole))

    def chunks(self, *, disjoint: bool = False) -> list[Chunk]:
        """Its boxes of the whole tensor, as views. With `disjoint`, less what an earlier tensor rank holds too."""
        offsets, values = self.stored
        if not values.numel():
            return []
        if self.cut is None:
            return [self.stored]
        dim = self.cut.dim % values.ndim
        chunks = []
        first, last = offsets[dim], offsets[dim] + values.shape[dim]
        for position, start, stop in self.cut.runs(self.rank, disjoint=disjoint):
            low, high = max(position, first), min(position + stop - start, last)
            if low < high:
                at = (*offsets[:dim], start + low - position, *offsets[dim + 1 :])
                chunks.append(Chunk(at, values.narrow(dim, low - first, high - low)))
        return chunks


def box(tensor: torch.Tensor, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
