"""Reads one field of a row, or says what is wrong with it."""

import re
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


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
    if has_surrogate(text):
        raise BadRow(f"field {column!r} holds half of a \\u surrogate pair. Complete or remove the escape")
    return text


def has_surrogate(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))


def type_name(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)
