"""Divides a batch among data ranks and micro-batches, so that every row counts exactly once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from parallelx.data.batch import Batch, ModelInputs, Targets, batch_rows
from parallelx.models.cut import spans


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch: the rows of one forward pass."""

    batch: Batch
    # All ranks run as many micro-batches, to make the same collective calls. A filler's rows do not count.
    is_filler: bool = False


@dataclass(frozen=True)
class DividedBatch:
    """A global batch as one data rank sees it."""

    # This rank's rows, or borrowed ones if it has none.
    own: Batch
    has_rows: bool
    # The most micro-batches that any rank's rows can form.
    most_microbatches: int
    # The number of targets in all ranks' rows.
    count: Callable[[Targets], int]
    # Returns all ranks' rows as one batch, and this rank's part of that. Local batches are gathered and padded for it.
    join: Callable[[], tuple[Batch, "DividedBatch"]]
    # Every data rank holds the whole batch, and that of the first counts.
    is_whole: bool = False
    # Each data rank was given its own rows, so only micro-batches cut them.
    is_local: bool = False

    def microbatches(self, count: int) -> list[MicroBatch]:
        """This rank's rows in `count` micro-batches, whose sizes differ by at most one. Fillers make up the count."""
        own = self.own
        real: list[MicroBatch] = []
        if self.has_rows and (filled := min(count, self.most_microbatches, 1 if own.indivisible else own.rows)):
            real = [MicroBatch(own.take(*span)) for span in spans(own.rows, filled)]
        if len(real) == count:
            return real
        borrowed = own if self.is_whole or own.indivisible else own.take(0, 1)
        return real + [MicroBatch(borrowed, is_filler=True)] * (count - len(real))


def split_batch(batch: Batch, *, rank: int, ranks: int, sizes: list[int] | None = None) -> DividedBatch:
    """Give each data rank consecutive rows: as many as the others, or `sizes[rank]`."""
    if batch.indivisible:
        return keep_whole(batch, rank=rank)
    sizes = sizes or [stop - start for start, stop in spans(batch.rows, ranks)]
    start, stop = sum(sizes[:rank]), sum(sizes[: rank + 1])
    own = batch.take(start, stop) if start < stop else batch.take(0, 1)
    divided: DividedBatch = DividedBatch(own, start < stop, max(sizes), batch.count, lambda: (batch, divided))
    return divided


def keep_whole(batch: Batch, *, rank: int) -> DividedBatch:
    """Give the first data rank all rows, as one micro-batch. The others run the same rows as a filler."""
    divided: DividedBatch = DividedBatch(batch, rank == 0, 1, batch.count, lambda: (batch, divided), is_whole=True)
    return divided


def own_rows(rows: int, *, rank: int, ranks: int) -> slice:
    """The rows that `split_batch` gives a rank."""
    start, stop = spans(rows, ranks)[rank]
    return slice(start, stop) if start < stop else slice(0, 1)


def most_rows(batch: ModelInputs, ranks: int) -> int:
    return math.ceil(batch_rows(batch) / ranks)
