"""Turns a row, in any of the shapes that people keep, into one checked example, and reads its image or audio."""

import contextlib
import io
import os
import random
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parallelx.config.schema import DataConfig
from parallelx.data.chat.conversations import CONVERSATION_COLUMNS, Conversation, is_conversation, read_conversation
from parallelx.data.chat.preferences import PREFERENCE_COLUMNS, read_preference
from parallelx.data.fields import BadRow, field_text, field_value, refuse_training_marks, type_name
from parallelx.data.folders import Medium
from parallelx.data.sources import UNLABELLED, Prompts, Source
from parallelx.data.text_files import Row
from parallelx.errors import UserError, first_line, import_extra
from parallelx.utils import progress

# What a model learns of a row that is no conversation: its text or transcript, its class, or to write its label.
TargetKind = Literal["text", "class", "label"]

_TRANSCRIPTS = ("sentence", "transcription", "transcript", "caption")
_SPEECH = {"language": ("language", "lang", "locale"), "task": ("task",)}


@dataclass
class Example:
    """What one row gives a model."""

    where: str
    text: str | None = None
    pair: str | None = None
    label: str | None = None
    # A file, or its bytes.
    media: Path | bytes | None = None
    conversation: Conversation | None = None
    # Of a preference, whose `conversation` is the chosen one.
    rejected: Conversation | None = None
    # What the row says of its audio's `language` and `task`.
    speech: dict[str, str] = field(default_factory=dict)

    @property
    def is_blank(self) -> bool:
        return not (self.media or self.conversation or f"{self.text or ''}{self.pair or ''}".strip())

    def content(self) -> bytes:
        """The example as bytes, for a checksum that survives moving the data."""
        media = self.media if isinstance(self.media, bytes) else ascii(self.media and self.media.name).encode()
        conversation = (self.conversation or Conversation()).identity()
        if self.rejected:
            conversation += self.rejected.identity()
        return ascii([self.text, self.pair, self.label, *conversation, *self.speech.values()]).encode() + media


@dataclass(frozen=True)
class ExampleReader:
    """Reads what one model needs from a source: its `medium`, and its `target` if it is to learn."""

    source: Source | Prompts
    data: DataConfig
    medium: Medium = "text"
    target: TargetKind | None = "text"

    @property
    def columns(self) -> list[str]:
        data = self.data
        if data.name == "preference":
            return list(PREFERENCE_COLUMNS)
        chat = CONVERSATION_COLUMNS if data.name != "text" else ()
        media = [self.medium, "file_name", *_TRANSCRIPTS, *_SPEECH] if self.medium != "text" else []
        return [name for name in (data.field, data.pair, data.label, *chat, *media) if name]

    def first_row(self) -> Row:
        return next(self.source.rows(self.columns, medium=self.medium), Row({}, self.source.path))

    def examples(self, order: random.Random | None = None) -> Iterator[Example]:
        """Stream the examples, skipping a file's blank texts. Raises UserError at a bad row."""
        is_empty = True
        for row in self.source.rows(self.columns, order, self.medium):
            progress.report()
            try:
                example = self._example(row)
            except BadRow as bad:
                raise UserError(f"{row.where}: {bad}.") from None
            if not (example.is_blank and self.data.has_source):
                is_empty = False
                yield example
        if is_empty:
            raise UserError(f"{self.source.path} holds no text. Add at least one example, or use data=synthetic.")

    def _example(self, row: Row) -> Example:
        values, data = row.values, self.data
        example = Example(row.where)
        if data.name == "preference":
            example.conversation, example.rejected = read_preference(values, from_table=row.from_table)
            return example
        is_chat = data.name == "dataset" and self.medium == "text" and data.field not in values
        if data.name == "chat" or (is_chat and self.target != "class" and is_conversation(values)):
            if data.field != "text":
                values = {**values, "messages": field_value(values, data.field, "Set data.field")}
            example.conversation = read_conversation(values, from_table=row.from_table)
            return example
        if self.target:
            self._refuse_unread_targets(values)
        if self.medium != "text":
            names_the_file = self.target in ("class", None) and data.field != "text"
            example.media = _media(row, data.field if names_the_file else _media_column(row, self.medium))
            example.speech = _speech(values) if self.medium == "audio" and self.target != "class" else {}
        if self.target == "label":
            return self._with_label_to_write(example, row)
        if self.medium == "text" or self.target == "text":
            others = _TRANSCRIPTS if self.medium != "text" and data.field == "text" else ()
            column = next((name for name in (data.field, *others) if name in values), data.field)
            example.text = field_text(values, column, "Set data.field or fix the row")
            example.pair = field_text(values, data.pair, "Set data.pair or fix the row") if data.pair else None
        if self.target == "class" and not example.is_blank:
            example.label = _label(values, str(data.label))
        return example

    def _refuse_unread_targets(self, values: dict[str, Any]) -> None:
        """Refuse a field that says how to train on the row, unless it is one that is read."""
        data = self.data
        is_labelled = data.name == "dataset" and data.label and self.medium == "text"
        if is_labelled and self.target == "text" and values.get(str(data.label)) is not None:
            raise BadRow("it has a label, and the first row has none. Label every row, or set data.label=null")
        if is_labelled and data.label not in values and "labels" in values:
            raise BadRow("it has 'labels' and no 'label'. Set data.label=labels, or remove the field")
        if data.name == "text" and data.label and values.get("label") is False:
            raise BadRow("its 'label' is false. Remove the rows that are not to be learned, or set data.label=null")
        refuse_training_marks(values, besides=[name for name in (data.field, data.pair, data.label) if name])

    def _with_label_to_write(self, example: Example, row: Row) -> Example:
        """The label is the text to write: a transcript, or the completion of the row's text."""
        values, data = row.values, self.data
        column = str(data.label)
        label = field_value(values, column, "Set data.label to the column that the model is to write")
        target = field_text(values, column) if isinstance(label, str) else _label(values, column)
        if not (example.media or target.strip()):
            raise BadRow(f"field {column!r} is empty. Give the row its text to write, or remove it")
        example.label = UNLABELLED if column in row.classes and label == UNLABELLED else None
        if example.media:
            example.text = target
            return example
        prompt = [field_text(values, name, "Set data.field or fix the row") for name in (data.field, data.pair) if name]
        if any(map(str.strip, prompt)):
            example.conversation = read_conversation({"prompt": "\n\n".join(prompt), "completion": target})
        return example


def _speech(values: dict[str, Any]) -> dict[str, str]:
    found = {key: next(filter(None, map(values.get, columns)), None) for key, columns in _SPEECH.items()}
    return {key: str(value) for key, value in found.items() if value}


def _label(values: dict[str, Any], column: str) -> str:
    """The label as text, so that a class is the same whether a file spells it 1, "1" or 1.0."""
    label = field_value(values, column, "Set data.label or fix the row")
    if isinstance(label, list | dict):
        raise BadRow(f"field {column!r} is {type_name(label)}. Each row takes one class or one number")
    is_missing = label is None or label != label  # NaN
    text = "" if is_missing else unicodedata.normalize("NFC", str(label).strip())
    if not text:
        raise BadRow(f"field {column!r} is empty. Give the row its class, or remove it")
    whole, _, fraction = text.partition(".")
    return whole if whole.lstrip("-").isdigit() and not fraction.strip("0") else text


def _media_column(row: Row, medium: Medium) -> str:
    return next((name for name in (medium, "file_name", "img", "path", "file") if name in row.values), medium)


def _media(row: Row, column: str) -> Path | bytes:
    value = field_value(row.values, column, f"Name the file under {column!r}")
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not (path := row.folder / os.path.expanduser(value.strip())).is_file():
        raise BadRow(f"{column!r} is {value!r:.200}, and {row.folder.absolute()} has no such file. Fix the row")
    return path


def read_image(example: Example, channels: int) -> Any:
    """The image upright, in grey or in RGB."""
    from PIL import Image, ImageOps

    with _reading(example) as file, Image.open(file) as image:
        # A camera leaves a photo on its side, with a note of how to turn it.
        return ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")


def read_audio(example: Example, sampling_rate: int) -> Any:
    """The samples in one channel, at this rate."""
    soundfile, soxr = (import_extra(name, "media", "Reading audio files") for name in ("soundfile", "soxr"))
    with _reading(example) as file:
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    samples = samples.mean(1)
    return samples if rate == sampling_rate else soxr.resample(samples, rate, sampling_rate)


@contextlib.contextmanager
def _reading(example: Example) -> Iterator[Any]:
    try:
        yield io.BytesIO(example.media) if isinstance(example.media, bytes) else example.media
    except Exception as error:
        cause = f"{example.where}: the file cannot be read ({first_line(error)})"
        raise UserError(f"{cause}. Replace or remove it.") from error
