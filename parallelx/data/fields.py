"""Reads one field of a row, or says what is wrong with it."""

from typing import Any

from parallelx.data.text_files import SURROGATE, type_name


class BadRow(Exception):
    """What is wrong with a row, and the fix. The reader adds the file and the line."""


def field_value(values: dict[str, Any], column: str, fix: str) -> Any:
    if column not in values:
        present = ", ".join(map(repr, list(values)[:20])) or "none"
        raise BadRow(f"no field {column!r}. The row's fields are: {present}. {fix}")
    return values[column]


def field_text(values: dict[str, Any], column: str, fix: str = "Fix the row") -> str:
    text = field_value(values, column, fix)
    if not isinstance(text, str):
        raise BadRow(f"field {column!r} is {type_name(text)}, not a string. {fix}")
    if not text.isascii() and SURROGATE.search(text):
        raise BadRow(f"field {column!r} holds half of a \\u surrogate pair. Complete or remove the escape")
    return text
