"""The user's `extra` as JSON. A scheduler's state has dicts whose keys are numbers, which JSON would turn into text."""

import collections
from typing import Any

_KINDS = {"items of a dict": dict, "items of a Counter": collections.Counter}


def encode(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_counter = isinstance(value, collections.Counter)
    if is_counter or not all(isinstance(key, str) for key in value):
        return {"items of a Counter" if is_counter else "items of a dict": encode(list(value.items()))}
    return {key: encode(item) for key, item in value.items()}


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (kind := next(iter(value))) in _KINDS:
        return _KINDS[kind]({tuple(key) if isinstance(key, list) else key: decode(item) for key, item in value[kind]})
    return {key: decode(item) for key, item in value.items()}
