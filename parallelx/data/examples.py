"""Turns a row, in any of the shapes that people keep, into one checked example."""

import json
import os
import random
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parallelx.config.schema import DataConfig
from parallelx.data.sources import Source
from parallelx.data.text_files import SURROGATE, Row, type_name
from parallelx.errors import UserError
from parallelx.utils import progress

Medium = Literal["text", "image", "audio"]

_CONVERSATIONS = ("messages", "conversations", "conversation")
_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
# More of the prompt, in Alpaca's and Dolly's rows.
_PASSAGES = ("input", "context")
_TRANSCRIPTS = ("sentence", "transcription", "transcript", "caption")
_ROLES = {"system": "system", "developer": "developer", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= {"assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "ipython": "ipython"}


@dataclass
class Example:
    """What one row gives a model."""

    where: str
    text: str | None = None
    pair: str | None = None
    label: str | None = None
    # A file, or its bytes.
    media: Path | bytes | None = None
    # A conversation, the numbers of the messages to learn, and the tools that it may call.
    messages: list[dict[str, Any]] = field(default_factory=list)
    learned: list[int] = field(default_factory=list)
    tools: list[Any] | None = None
    # It was a prompt and a completion, which a model without a chat template reads joined.
    is_exchange: bool = False

    def content(self) -> bytes:
        """The example as bytes, for a checksum that survives moving the data."""
        media = self.media if isinstance(self.media, bytes) else ascii(self.media and self.media.name).encode()
        return ascii([self.text, self.pair, self.label, self.messages, self.learned, self.tools]).encode() + media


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
        chat = [*_CONVERSATIONS, *(name for pair in _EXCHANGES for name in pair), *_PASSAGES, "system", "history"]
        chat = chat if data.name != "text" else []
        media = [self.medium, "file_name", *_TRANSCRIPTS] if self.medium != "text" else []
        return [name for name in (data.field, data.pair, data.label, *chat, *media) if name]

    def examples(self, order: random.Random | None = None) -> Iterator[Example]:
        """Stream the examples, skipping blank texts. Raises UserError at a bad row."""
        is_empty = True
        for row in self.source.rows(self.columns, order):
            progress.report()
            try:
                example = self._example(row)
            except _BadRow as bad:
                raise UserError(f"{row.where}: {bad}.") from None
            if example.media or example.messages or (example.text or "").strip():
                is_empty = False
                yield example
        if is_empty:
            raise UserError(f"{self.source.path} holds no text. Add at least one example, or use data=synthetic.")

    def _example(self, row: Row) -> Example:
        values, data, example = row.values, self.data, Example(row.where)
        is_chat = data.name == "dataset" and data.field not in values and self.medium == "text" and _is_chat(values)
        if data.name == "chat" or is_chat:
            is_named = data.field != "text" and not is_chat
            return _conversation(
                example, {**values, "messages": _value(values, data.field, "Set data.field")} if is_named else values
            )
        if self.medium != "text":
            example.media = _media(row, self.medium)
        if self.writes_label:
            return self._with_target(example, values)
        if self.medium == "text" or not self.classifies:
            others = _TRANSCRIPTS if self.medium != "text" and data.field == "text" else ()
            column = next((name for name in (data.field, *others) if name in values), data.field)
            example.text = _text(values, column, "Set data.field or fix the row")
            example.pair = _text(values, data.pair, "Set data.pair or fix the row") if data.pair else None
        if self.classifies and (example.media or str(example.text).strip()):
            example.label = _label(values, str(data.label))
        return example

    def _with_target(self, example: Example, values: dict[str, Any]) -> Example:
        """The label is the text to write: a transcript, or the completion of the row's text."""
        data, column = self.data, str(self.data.label)
        is_text = isinstance(_value(values, column, "Set data.label to the column that the model is to write"), str)
        target = _text(values, column) if is_text else _label(values, column)
        if example.media:
            example.text = target
            return example
        prompt = [_text(values, name, "Set data.field or fix the row") for name in (data.field, data.pair) if name]
        return _conversation(example, {"prompt": "\n\n".join(prompt), "completion": target})


class _BadRow(Exception):
    pass


def _value(values: dict[str, Any], column: str, fix: str) -> Any:
    if column not in values:
        present = ", ".join(map(repr, list(values)[:20])) or "none"
        raise _BadRow(f"no field {column!r}. The row's fields are: {present}. {fix}")
    return values[column]


def _text(values: dict[str, Any], column: str, fix: str = "Fix the row") -> str:
    text = _value(values, column, fix)
    if not isinstance(text, str):
        raise _BadRow(f"field {column!r} is {type_name(text)}, not a string. {fix}")
    if not text.isascii() and SURROGATE.search(text):
        raise _BadRow(f"field {column!r} holds half of a \\u surrogate pair. Complete or remove the escape")
    return text


def _label(values: dict[str, Any], column: str) -> str:
    """The label as text, so that a class is the same whether a file spells it 1, "1" or 1.0."""
    label = _value(values, column, "Set data.label or fix the row")
    if isinstance(label, list | dict):
        raise _BadRow(f"field {column!r} is {type_name(label)}. Each row takes one class or one number")
    text = "" if label is None or label != label else unicodedata.normalize("NFC", str(label).strip())
    if not text:
        raise _BadRow(f"field {column!r} is empty. Give the row its class, or remove it")
    whole, _, fraction = text.partition(".")
    return whole if whole.lstrip("-").isdigit() and not fraction.strip("0") else text


def _media(row: Row, medium: str) -> Path | bytes:
    column = next((name for name in (medium, "file_name", "img", "path", "file") if name in row.values), medium)
    value = _value(row.values, column, f"Name the file under {medium!r} or 'file_name'")
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not (path := row.folder / os.path.expanduser(value.strip())).is_file():
        raise _BadRow(f"{column!r} is {value!r:.200}, and {row.folder.absolute()} has no such file. Fix the row")
    return path


def _is_chat(values: dict[str, Any]) -> bool:
    return any(name in values for name in (*_CONVERSATIONS, *(prompt for prompt, _ in _EXCHANGES)))


def _conversation(example: Example, values: dict[str, Any]) -> Example:
    # A table gives every row all columns, and null for those that it lacks.
    values = {name: value for name, value in values.items() if value is not None}
    column = next((name for name in _CONVERSATIONS if values.get(name, "") != ""), None)
    exchange = next((pair for pair in _EXCHANGES if set(pair) <= values.keys()), None)
    if values.get("images") or values.get("image") or values.get("audio"):
        raise _BadRow("the conversation has an image or a sound, and data=chat reads only text. Remove it")
    if column:
        prompt, rest = [], _messages(_unpacked(values, column))
    elif exchange:
        question, answer = exchange
        passages = [_text(values, name) for name in _PASSAGES if values.get(name)]
        prompt, rest = _history(values) + _turns(values, question, "user"), _turns(values, answer, "assistant")
        if passages and prompt:
            prompt[-1]["content"] = "\n\n".join([prompt[-1]["content"], *passages])
        example.is_exchange = not isinstance(values[question], list)
    else:
        present = ", ".join(map(repr, list(values)[:20])) or "none"
        raise _BadRow(f"it has no 'messages', 'conversations', or 'prompt' and 'completion'. Its fields are: {present}")
    if values.get("system") and not any(message["role"] == "system" for message in prompt + rest):
        prompt.insert(0, {"role": "system", "content": _text(values, "system")})
    example.messages = prompt + rest
    for number, message in enumerate(example.messages):
        # OpenAI's files mark a turn that is only context with a weight of 0.
        if message.pop("weight", 1) != 0 and message["role"] == "assistant" and number >= len(prompt):
            example.learned.append(number)
    if not example.learned:
        raise _BadRow("the conversation has no turn of the assistant to learn from. Add one, or remove the row")
    example.tools = _unpacked(values, "tools") if values.get("tools") else None
    return example


def _turns(values: dict[str, Any], column: str, role: str) -> list[dict[str, Any]]:
    if isinstance(values[column], list):
        return _messages(values[column])
    return [{"role": role, "content": _text(values, column)}]


def _history(values: dict[str, Any]) -> list[dict[str, Any]]:
    """Alpaca's earlier exchanges."""
    pairs = _unpacked(values, "history") if values.get("history") else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _BadRow("'history' must be a list of pairs, each a question and its answer. Fix the row")
    roles = ("user", "assistant")
    return _messages(
        [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    )


def _unpacked(values: dict[str, Any], column: str) -> Any:
    """The column's value, parsed as JSON if it is text, which is how a CSV cell holds a list."""
    try:
        return json.loads(values[column], strict=False) if isinstance(values[column], str) else values[column]
    except ValueError as error:
        raise _BadRow(f"field {column!r} is text that is not JSON ({error}). It must be a list") from None


def _messages(turns: Any) -> list[dict[str, Any]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise _BadRow('a conversation must be a list of messages: [{"role": "user", "content": "..."}, ...]')
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: dict[str, Any], number: int) -> dict[str, Any]:
    message = {{"from": "role", "value": "content"}.get(key, key): v for key, v in turn.items() if v is not None}
    if (role := str(message.get("role")).strip().lower()) not in _ROLES:
        raise _BadRow(f"message {number} has the role {message.get('role')!r}. Use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    if "tool_calls" in message:
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise _BadRow(f"message {number} has a part that is not text, and data=chat reads only text. Remove it")
        message["content"] = "".join(_text(part, "text") for part in parts)
    _text(message, "content", f"Fix message {number}")
    return message
