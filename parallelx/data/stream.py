"""A source's rows as batches, epoch after epoch, in an order that depends on the seed and not on the layout."""

import dataclasses
import itertools
import math
import pickle
import random
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch

from parallelx.data.batch import ModelInputs
from parallelx.data.encoding import Encoded, Encoder
from parallelx.data.examples import Example
from parallelx.data.packing import pack
from parallelx.data.sources import Source
from parallelx.errors import UserError


@dataclass(frozen=True)
class Position:
    """A place in the data: after so many rows of an epoch."""

    epoch: int = 0
    rows: int = 0
    # Of this epoch's rows so far, to notice data that has changed.
    checksum: int = 0
    # In the first epoch: the rows read, those cut to the length, and those left with nothing to learn.
    rows_read: int = 0
    rows_cut: int = 0
    rows_without_targets: int = 0

    def after(self, example: Example, encoded: Encoded | None = None) -> "Position":
        position = dataclasses.replace(self, rows=self.rows + 1, checksum=zlib.crc32(example.content(), self.checksum))
        if self.epoch or encoded is None:
            return position
        cut, idle = self.rows_cut + encoded.was_cut, self.rows_without_targets + (not encoded.has_targets)
        return dataclasses.replace(position, rows_read=position.rows, rows_cut=cut, rows_without_targets=idle)


@dataclass
class Drawn:
    """A batch, how many of its tokens are not padding, and the place in the data after it."""

    batch: ModelInputs
    tokens: int
    position: Position
    note: str | None = None


class DataChanged(UserError):
    """The rows before a saved position are no longer the same."""


@dataclass
class BatchStream:
    """Batches of `rows` rows. An epoch's last may have fewer, and so may one that lost rows with nothing to learn."""

    encoder: Encoder
    source: Source
    rows: int
    seed: int = 0
    # The size of the buffer in which rows are shuffled; 0 keeps their order.
    shuffle_bytes: float = 0
    # With a token to pad with, documents are packed.
    packs_with: int | None = None

    def endless(self, start: Position) -> Iterator[Drawn]:
        """Batches from `start` on, without end. Raises DataChanged if the rows before `start` have changed."""
        while True:
            start = yield from self._epoch(start)
            start = dataclasses.replace(start, epoch=start.epoch + 1, rows=0, checksum=0)

    def once(self, most_rows: int | None = None) -> Generator[Drawn, None, Position]:
        return self._epoch(Position(), most_rows)

    def batches_in_an_epoch(self) -> int:
        """Count an epoch's batches. This reads all rows, and encodes them too if they are packed."""
        if self.packs_with is not None:
            return sum(1 for _ in self.once())
        return math.ceil(sum(1 for _ in self.encoder.reader(self.source).examples()) / self.rows)

    def _epoch(self, start: Position, most_rows: int | None = None) -> Generator[Drawn, None, Position]:
        examples = itertools.islice(self._examples(start.epoch), most_rows)
        position = dataclasses.replace(start, rows=0, checksum=0)
        for example in itertools.islice(examples, start.rows):
            position = position.after(example)
        if position != start:
            raise DataChanged(f"The rows of {self.source.path}, or their order, have changed since the checkpoint.")
        rows: list[list[Encoded]] = []
        generator, is_idle = torch.Generator(), not start.rows
        for example in examples:
            generator.manual_seed(zlib.crc32(f"{self.seed} {position.epoch} {position.rows}".encode()))
            encoded = self.encoder.encode(example, generator)
            is_idle &= not encoded.has_targets
            if self.packs_with is None:
                rows.append([encoded] * encoded.has_targets)
            elif encoded.has_targets:
                if room := self._row_with_room(rows, encoded):
                    room.append(encoded)
                elif len(rows) < self.rows:
                    rows.append([encoded])
                else:
                    yield self._drawn(rows, position)
                    rows = [[encoded]]
            position = position.after(example, encoded)
            if self.packs_with is None and len(rows) == self.rows:
                yield from [self._drawn(rows, position)] if any(rows) else []
                rows = []
        yield from [self._drawn(rows, position)] if any(rows) else []
        if is_idle:
            raise UserError(
                f"No row of {self.source.path} has a token to learn among its first {self.encoder.length}. "
                "Raise task.seq_len, or use longer rows."
            )
        return position

    def _row_with_room(self, rows: list[list[Encoded]], new: Encoded) -> list[Encoded] | None:
        return next((row for row in rows if sum(map(_tokens, [*row, new])) <= self.encoder.length), None)

    def _drawn(self, rows: list[list[Encoded]], position: Position) -> Drawn:
        documents = [encoded for row in rows for encoded in row]
        if self.packs_with is None:
            batch = self.encoder.collate(documents)
        else:
            batch = pack([[encoded.tensors for encoded in row] for row in rows], self.packs_with)
        return Drawn(batch, sum(map(_tokens, documents)), position)

    def _examples(self, epoch: int) -> Iterator[Example]:
        """The epoch's examples. If they are shuffled, a full buffer gives up a random row for each new one."""
        reader = self.encoder.reader(self.source)
        if not self.shuffle_bytes:
            yield from reader.examples()
            return
        order, buffer, held = random.Random(f"{self.seed} {epoch}"), list[tuple[int, bytes]](), 0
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


def _tokens(encoded: Encoded) -> int:
    return len(encoded.tensors.get("input_ids", ()))
