"""Turns a row, in any of the shapes that people keep, into one checked example."""

import os
import random
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parallelx.config.schema import DataConfig
from parallelx.data.conversations import CONVERSATION_COLUMNS, Conversation, is_conversation, read_conversation
from parallelx.data.fields import BadRow, field_text, field_value
from parallelx.data.sources import Source
from parallelx.data.text_files import Row, type_name
from parallelx.errors import UserError
from parallelx.utils import progress

Medium = Literal["text", "image", "audio"]

_TRANSCRIPTS = ("sentence", "transcription", "transcript", "caption")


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

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.conversation.messages if self.conversation else []

    def content(self) -> bytes:
        """The example as bytes, for a checksum that survives moving the data."""
        media = self.media if isinstance(self.media, bytes) else ascii(self.media and self.media.name).encode()
        conversation = (self.conversation or Conversation()).identity()
        return ascii([self.text, self.pair, self.label, *conversation]).encode() + media


@dataclass(frozen=True)
class ExampleReader:
    """Reads what one model needs from a source: its `medium`, and the label if it `classifies` or `writes_label`."""

    source: Source
    data: DataConfig
    medium: Medium = "text"
    classifies: bool = False
    writes_label: bool = False

    @property
    def columns(self) -> list[str]:
        data = self.data
        chat = CONVERSATION_COLUMNS if data.name != "text" else ()
        media = [self.medium, "file_name", *_TRANSCRIPTS] if self.medium != "text" else []
        return [name for name in (data.field, data.pair, data.label, *chat, *media) if name]

    def examples(self, order: random.Random | None = None) -> Iterator[Example]:
        """Stream the examples, skipping blank texts. Raises UserError at a bad row."""
        is_empty = True
        for row in self.source.rows(self.columns, order):
            progress.report()
            try:
                example = self._example(row)
            except BadRow as bad:
                raise UserError(f"{row.where}: {bad}.") from None
            if example.media or example.conversation or (example.text or "").strip():
                is_empty = False
                yield example
        if is_empty:
            raise UserError(f"{self.source.path} holds no text. Add at least one example, or use data=synthetic.")

    def _example(self, row: Row) -> Example:
        values, data, example = row.values, self.data, Example(row.where)
        is_chat = (
            data.name == "dataset" and data.field not in values and self.medium == "text" and is_conversation(values)
        )
        if data.name == "chat" or is_chat:
            if data.field != "text" and not is_chat:
                values = {**values, "messages": field_value(values, data.field, "Set data.field")}
            example.conversation = read_conversation(values)
            return example
        if self.medium != "text":
            example.media = _media(row, self.medium)
        if self.writes_label:
            return self._with_target(example, values)
        if self.medium == "text" or not self.classifies:
            others = _TRANSCRIPTS if self.medium != "text" and data.field == "text" else ()
            column = next((name for name in (data.field, *others) if name in values), data.field)
            example.text = field_text(values, column, "Set data.field or fix the row")
            example.pair = field_text(values, data.pair, "Set data.pair or fix the row") if data.pair else None
        if self.classifies and (example.media or str(example.text).strip()):
            example.label = _label(values, str(data.label))
        return example

    def _with_target(self, example: Example, values: dict[str, Any]) -> Example:
        """The label is the text to write: a transcript, or the completion of the row's text."""
        data, column = self.data, str(self.data.label)
        is_text = isinstance(
            field_value(values, column, "Set data.label to the column that the model is to write"), str
        )
        target = field_text(values, column) if is_text else _label(values, column)
        if example.media:
            example.text = target
            return example
        prompt = [field_text(values, name, "Set data.field or fix the row") for name in (data.field, data.pair) if name]
        example.conversation = read_conversation({"prompt": "\n\n".join(prompt), "completion": target})
        return example


def _label(values: dict[str, Any], column: str) -> str:
    """The label as text, so that a class is the same whether a file spells it 1, "1" or 1.0."""
    label = field_value(values, column, "Set data.label or fix the row")
    if isinstance(label, list | dict):
        raise BadRow(f"field {column!r} is {type_name(label)}. Each row takes one class or one number")
    text = "" if label is None or label != label else unicodedata.normalize("NFC", str(label).strip())
    if not text:
        raise BadRow(f"field {column!r} is empty. Give the row its class, or remove it")
    whole, _, fraction = text.partition(".")
    return whole if whole.lstrip("-").isdigit() and not fraction.strip("0") else text


def _media(row: Row, medium: str) -> Path | bytes:
    column = next((name for name in (medium, "file_name", "img", "path", "file") if name in row.values), medium)
    value = field_value(row.values, column, f"Name the file under {medium!r} or 'file_name'")
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not (path := row.folder / os.path.expanduser(value.strip())).is_file():
        raise BadRow(f"{column!r} is {value!r:.200}, and {row.folder.absolute()} has no such file. Fix the row")
    return path
