"""Deals a global batch out to data ranks and micro-batches, so that every row counts exactly once."""

import itertools
from dataclasses import dataclass

from parallelx.data.batch import IGNORED_LABEL, ModelInputs, batch_rows
from parallelx.models.cut import spans


@dataclass(frozen=True)
class Piece:
    batch: ModelInputs
    # Ranks must all run as many pieces. A piece with no rows of its own borrows one, and counts for nothing.
    is_filler: bool


def split_batch(batch: ModelInputs, *, rank: int, ranks: int, pieces: int = 1) -> list[Piece]:
    """Rank's rows, in consecutive pieces whose sizes differ by at most one."""
    first, last = spans(batch_rows(batch), ranks)[rank]
    return [
        Piece(take_rows(batch, first + start, first + stop) if start < stop else take_rows(batch, 0, 1), start == stop)
        for start, stop in spans(last - first, pieces)
    ]


def own_rows(rows: int, *, rank: int, ranks: int) -> slice:
    """The rows that `split_batch` gives a rank in one piece."""
    start, stop = spans(rows, ranks)[rank]
    return slice(start, stop) if start < stop else slice(0, 1)


def most_rows(batch: ModelInputs, ranks: int) -> int:
    return -(-batch_rows(batch) // ranks)


def take_rows(batch: ModelInputs, start: int, stop: int) -> ModelInputs:
    return {name: value[start:stop] if len(value) > 1 else value for name, value in batch.items()}


def target_count(batch: ModelInputs, *, shifted: bool = False) -> int:
    """How many terms the model's loss is the mean of. A `shifted` loss never predicts a row's first label."""
    labels = batch.get("labels")
    if labels is None or labels.is_floating_point():
        return batch_rows(batch)
    return int(((labels[:, 1:] if shifted else labels) != IGNORED_LABEL).sum())


def loss_weights(batch: ModelInputs, pieces: list[Piece], *, shifted: bool = False) -> list[tuple[ModelInputs, float]]:
    """Each piece with its share of the global batch's targets: a mean of the pieces' means would be wrong."""
    total = target_count(batch, shifted=shifted)
    if total == 0:
        raise ValueError("The batch has no labels to train on: all are -100.")
    weighted = []
    for piece in pieces:
        count = 0 if piece.is_filler else target_count(piece.batch, shifted=shifted)
        weighted.append((piece.batch if count else _labelled_row(batch, shifted), count / total))
    return weighted


def _labelled_row(batch: ModelInputs, shifted: bool) -> ModelInputs:
    """The mean over no targets is NaN, which a weight of zero would not hide."""
    rows = (take_rows(batch, row, row + 1) for row in itertools.count())
    return next(row for row in rows if target_count(row, shifted=shifted))
