"""Which slices of a tensor each rank holds."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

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
