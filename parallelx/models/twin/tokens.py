"""Moves special token ids inside a twin's vocabulary."""

import re
from collections.abc import Iterator
from typing import Any

from parallelx.models.twin.sizes import VOCABULARY

_TOKEN_FIELD = re.compile(r".*(token_ids?|token_index|suppress_tokens)|(bos|eos|pad|unk|mask)_index")


def move_special_tokens(configs: list[dict[str, Any]]) -> None:
    """Give ids beyond the vocabulary its last free places, with one renumbering for a config and its sub-configs."""
    slots = [(fields, name) for fields in configs for name in fields if _TOKEN_FIELD.fullmatch(name)]
    for fields, name in slots:
        # Whisper bans about 90 tokens, which would leave a twin with nothing to say.
        if name.endswith("suppress_tokens") and fields[name]:
            fields[name] = fields[name][:2]
    used = {token for fields, name in slots for token in _ids(fields[name])}
    outside = sorted((token for token in used if token >= VOCABULARY), reverse=True)
    free = (token for token in reversed(range(VOCABULARY)) if token not in used)
    moved = dict(zip(outside, free, strict=False))
    for fields, name in slots:
        value = fields[name]
        if isinstance(value, list | tuple):
            fields[name] = [moved.get(token, token) for token in value]
        elif isinstance(value, int):
            fields[name] = moved.get(value, value)


def _ids(value: Any) -> Iterator[int]:
    return (token for token in (value if isinstance(value, list | tuple) else [value]) if isinstance(token, int))
