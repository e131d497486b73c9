"""A source's rows as batches, epoch after epoch, in an order that depends on the seed and not on the layout."""

import contextlib
import dataclasses
import functools
import itertools
import math
import pickle
import random
import statistics
import zlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from parallelx.data.batch import ModelInputs, pack
from parallelx.data.encoding import Encoded, Encoder
from parallelx.data.examples import Example
from parallelx.data.position import DataPosition
from parallelx.data.sources import Prompts, Source
from parallelx.errors import UserError
from parallelx.utils import progress

# An encoded example, or a part of one, and the place in the data after it.
_Document = tuple[Encoded, DataPosition]
# Later epochs are not read. Each counts as the mean of those that were.
_MOST_COUNTED_EPOCHS = 32


@dataclass
class Drawn:
    """A batch, how many of its tokens are not padding, and the place in the data after it."""

    batch: ModelInputs
    tokens: int
    position: DataPosition
    note: str | None = None
    # For each row, where its documents come from.
    origins: list[list[str]] = field(default_factory=list)


class DataChanged(UserError):
    """The rows before a saved position are no longer the same."""


@dataclass
class BatchStream:
    """Batches of `rows` rows. An epoch's last may have fewer, and so may one that lost rows with nothing to learn."""

    encoder: Encoder
    source: Source | Prompts
    rows: int
    seed: int = 0
    # The size of the buffer in which rows are shuffled; 0 keeps their order.
    shuffle_bytes: float = 0
    # With a token to pad with, documents are packed.
    packs_with: int | None = None
    # Every batch is full: it takes the rows that it lacks from further on, also from the next epoch.
    fills: bool = False

    def endless(self, start: DataPosition) -> Iterator[Drawn]:
        """Batches from `start` on, without end. Raises DataChanged if the rows before `start` have changed."""
        if start.first_checksum:
            first_epoch = functools.reduce(_after, self._examples(0), DataPosition())
            if first_epoch.checksum != start.first_checksum or not _has_same_files(first_epoch, start):
                raise self._changed()
        if self.fills:
            yield from self._batches(self.documents(start), start)
        while True:
            end = yield from self._batches(self._epoch(start), start)
            start = _next_epoch(end)

    def once(self, most_rows: int | None = None) -> Generator[Drawn, None, DataPosition]:
        """The batches of the first epoch. Returns the position at its end."""
        return self._batches(self._epoch(DataPosition(), most_rows), DataPosition())

    def documents(self, start: DataPosition) -> Iterator[_Document]:
        """What the batches are made of, from `start` on and without end."""
        while True:
            end = yield from self._epoch(start)
            start = _next_epoch(end)

    def batches_in(self, epochs: float) -> int:
        """Count the batches of these epochs. Each has an order of its own, and so may pack or skip other rows."""
        counts = [self._count(epoch) for epoch in range(min(math.ceil(epochs), _MOST_COUNTED_EPOCHS))]
        whole = counts[: math.floor(epochs)]
        rest = counts[len(whole) :] or counts
        return math.ceil(round(sum(whole) + (epochs - len(whole)) * statistics.fmean(rest), 6))

    def _count(self, epoch: int) -> int:
        """Count one epoch's batches. Without packing, a batch is encoded only up to its first row with a target."""
        if self.packs_with is not None:
            start = DataPosition(epoch=epoch)
            return sum(1 for _ in self._batches(self._epoch(start), start))
        rows = (row for row in enumerate(self._examples(epoch)) if not self.encoder.is_unlabelled(row[1]))
        count = 0
        while batch := list(itertools.islice(rows, self.rows)):
            progress.report()
            encoded = (self.encoder.encode(example, self._generator(epoch, row)) for row, example in batch)
            count += not all(each.is_skipped for each in encoded)
        return count

    def _generator(self, epoch: int, row: int) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {epoch} {row}".encode()))

    def _epoch(self, start: DataPosition, most_rows: int | None = None) -> Generator[_Document, None, DataPosition]:
        examples = itertools.islice(self._examples(start.epoch), most_rows)
        position = dataclasses.replace(
            start, rows=0, checksum=0, files_checksum=start.files_checksum if start.epoch else 0
        )
        for example in itertools.islice(examples, start.rows):
            position = _after(position, example)
        if (position.rows, position.checksum) != (start.rows, start.checksum) or not _has_same_files(position, start):
            raise self._changed()
        has_targets = start.rows > 0
        if start.parts:
            parts = _with_positions(self.encoder.split(example, self._generator(start.epoch, start.rows - 1)), position)
            yield from itertools.islice(parts, start.parts, None)
        for example in examples:
            generator = self._generator(position.epoch, position.rows)
            if self.packs_with is None:
                encoded = iter([self.encoder.encode(example, generator)])
            else:
                encoded = self.encoder.split(example, generator)
            first = next(encoded)
            has_targets |= not first.is_skipped
            position = _counted(_after(position, example), first)
            yield from _with_positions(itertools.chain([first], encoded), position)
        if not has_targets:
            raise UserError(
                f"No row of {self.source.path} has a label, or a target token among its first {self.encoder.length}. "
                "Raise task.seq_len, or use longer or labelled rows."
            )
        return dataclasses.replace(position, parts=0)

    def _changed(self) -> DataChanged:
        return DataChanged(f"The rows of {self.source.path}, or their order, have changed since the checkpoint.")

    def _batches(self, documents: Iterable[_Document], position: DataPosition) -> Generator[Drawn, None, DataPosition]:
        rows: list[list[Encoded]] = []
        for encoded, after in documents:
            if encoded.is_skipped:
                # A row found empty only by encoding keeps its place, so that `_count` need not encode every row.
                if encoded.tensors and self.packs_with is None and not self.fills:
                    rows.append([])
            elif self.packs_with is not None and (room := self._row_with_room(rows, encoded)):
                room.append(encoded)
            elif len(rows) < self.rows:
                rows.append([encoded])
            else:
                yield self._drawn(rows, position)
                rows = [[encoded]]
            position = after
            if self.packs_with is None and len(rows) == self.rows:
                if any(rows):
                    yield self._drawn(rows, position)
                rows = []
        if any(rows):
            yield self._drawn(rows, position)
        return position

    def _row_with_room(self, rows: list[list[Encoded]], new: Encoded) -> list[Encoded] | None:
        return next((row for row in rows if sum(map(_tokens, [*row, new])) <= self.encoder.length), None)

    def _drawn(self, rows: list[list[Encoded]], position: DataPosition) -> Drawn:
        if self.packs_with is None:
            rows = [[each] for row in rows for encoded in row for each in encoded.rows]
        documents = [encoded for row in rows for encoded in row]
        if self.packs_with is None:
            batch = self.encoder.collate(documents)
        else:
            batch = pack([[encoded.tensors for encoded in row] for row in rows], self.packs_with)
        origins = [[encoded.where for encoded in row] for row in rows if row]
        return Drawn(batch, sum(map(_tokens, documents)), position, origins=origins)

    def _examples(self, epoch: int) -> Iterator[Example]:
        """The epoch's examples. If they are shuffled, a full buffer gives up a random row for each new one."""
        reader = self.encoder.reader(self.source)
        if not self.shuffle_bytes:
            yield from reader.examples()
            return
        order = random.Random(f"{self.seed} {epoch}")
        buffer: list[tuple[int, bytes]] = []
        held = 0
        for example in reader.examples(order):
            # Pickled, a row takes little more memory than its text.
            buffer.append((len(example.content()), pickle.dumps(example)))
            held += buffer[-1][0]
            while held > self.shuffle_bytes:
                at = order.randrange(len(buffer))
                buffer[at], buffer[-1] = buffer[-1], buffer[at]
                size, pickled = buffer.pop()
                held -= size
                yield pickle.loads(pickled)
        order.shuffle(buffer)
        yield from (pickle.loads(pickled) for _, pickled in buffer)


def _next_epoch(end: DataPosition) -> DataPosition:
    first_checksum = end.first_checksum if end.epoch else end.checksum
    return dataclasses.replace(end, epoch=end.epoch + 1, rows=0, checksum=0, first_checksum=first_checksum)


def _after(position: DataPosition, example: Example) -> DataPosition:
    checksum = zlib.crc32(example.content(), position.checksum)
    files_checksum = position.files_checksum
    if isinstance(example.media, Path) and not position.epoch:
        # A file that cannot be read is reported when it is encoded.
        with contextlib.suppress(OSError):
            files_checksum = zlib.crc32(example.media.read_bytes(), files_checksum)
    return dataclasses.replace(position, rows=position.rows + 1, checksum=checksum, files_checksum=files_checksum)


def _has_same_files(found: DataPosition, saved: DataPosition) -> bool:
    return saved.files_checksum in (0, found.files_checksum)


def _counted(position: DataPosition, encoded: Encoded) -> DataPosition:
    if position.epoch:
        return position
    return dataclasses.replace(
        position,
        rows_read=position.rows,
        rows_cut=position.rows_cut + encoded.was_cut,
        rows_with_cut_targets=position.rows_with_cut_targets + encoded.lost_targets,
        rows_split=position.rows_split + encoded.continues,
        rows_without_targets=position.rows_without_targets + encoded.is_skipped,
        rows_with_unknown_targets=position.rows_with_unknown_targets + encoded.has_unknown_targets,
    )


def _with_positions(parts: Iterable[Encoded], position: DataPosition) -> Iterator[_Document]:
    for number, part in enumerate(parts, 1):
        yield part, dataclasses.replace(position, parts=number if part.continues else 0)


def _tokens(encoded: Encoded) -> int:
    return len(encoded.tensors.get("input_ids", ()))
