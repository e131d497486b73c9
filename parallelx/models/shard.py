"""Where the values that one rank stores of a tensor lie in the whole, under the tensor and expert axes and FSDP."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from parallelx.models.cut import Cut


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
