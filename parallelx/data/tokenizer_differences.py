"""Where two tokenizers, or their chat templates, treat the same text differently."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from parallelx.data.chat.template import ANSWER, CALL, QUESTION

_TEXT = "It's 12.5 km to Zoë's CAFÉ,\n\tover  there : 東京 ! \uff26\ufb01 1234567 do n't\r\n"
_SYSTEM = {"role": "system", "content": "Rules"}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Finds it.", "parameters": {}}}
_CALLED = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "Found"}]
_PROMPTED = {"add_generation_prompt": True}
_CONVERSATIONS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a question": ([QUESTION], _PROMPTED),
    "a question and its answer": ([QUESTION, ANSWER], {}),
    "a system message": ([_SYSTEM, QUESTION], _PROMPTED),
    "several turns": ([QUESTION, ANSWER, QUESTION, ANSWER, QUESTION], _PROMPTED),
    "spaces around a message": ([each | {"content": " Text\n"} for each in (QUESTION, ANSWER)], {}),
    "reasoning": ([QUESTION, ANSWER | {"reasoning_content": "Why"}], {}),
    "a question without thinking": ([QUESTION], _PROMPTED | {"enable_thinking": False}),
    "a call of a tool": ([*_CALLED, ANSWER], {"tools": [_TOOL]}),
}
_SHOWN = 24


def are_identical(a: Any, b: Any) -> bool:
    """Whether both are built alike, so that no text need be tried."""
    if not all(hasattr(each, "backend_tokenizer") for each in (a, b)) or type(a) is not type(b):
        return False
    flags = [(each.clean_up_tokenization_spaces, each.split_special_tokens) for each in (a, b)]
    return flags[0] == flags[1] and a.backend_tokenizer.to_str() == b.backend_tokenizer.to_str()


def vocabulary_difference(a: Any, b: Any) -> str | None:
    one, other = a.get_vocab(), b.get_vocab()
    tokens = [token for token in one | other if one.get(token) != other.get(token)]
    if not tokens:
        return None
    token = min(tokens, key=lambda each: (one.get(each, other.get(each)), each))
    first = f"{token!r:.60} has the id {one.get(token)} in A, and {other.get(token)} in B"
    return f"{first}; {len(tokens)} of {len(one | other)} tokens differ"


def encoding_difference(a: Any, b: Any, texts: Sequence[str] = ()) -> str | None:
    """Of two tokenizers with one vocabulary. The description quotes none of `texts`, which are the user's."""
    ids = sorted(a.get_vocab().values())
    # Every token once, so that any merge that is lost shows.
    every = [a.decode(ids[start : start + 256]) for start in range(0, len(ids), 256)]
    for own in ([_TEXT, f" {_TEXT}", " a ".join(a.all_special_tokens)], every, list(texts)):
        for number, (one, other) in enumerate(zip(_encoded(a, own), _encoded(b, own), strict=False), 1):
            if (at := parting(one, other)) is None:
                continue
            if own == list(texts):
                return f"they encode text {number} differently from its token {at + 1} on"
            shown = [each.convert_ids_to_tokens(row[at : at + 3]) for each, row in ((a, one), (b, other))]
            return f"at token {at + 1} of the same text, A has {shown[0]}, and B {shown[1]}"
    if _encoded(a, ["One"], ["Two"]) != _encoded(b, ["One"], ["Two"]):
        return "they join a pair of texts in different ways"
    for row in _encoded(a, [" a ".join([_TEXT, *a.all_special_tokens])]):
        for skips in (False, True):
            if seen := _text_difference(*(each.decode(row, skip_special_tokens=skips) for each in (a, b))):
                return f"in decoding the same tokens, {seen}"
    return None


def template_differences(a: Any, b: Any) -> Iterator[str]:
    for what, (messages, options) in _CONVERSATIONS.items():
        if seen := _text_difference(*(_rendered(each, messages, options) for each in (a, b))):
            yield f"for {what}, {seen}"


def parting(one: Sequence[Any], other: Sequence[Any]) -> int | None:
    """The first index at which they differ."""
    return next((at for at, pair in enumerate(itertools.zip_longest(one, other)) if pair[0] != pair[1]), None)


def _text_difference(one: str, other: str) -> str | None:
    if (at := parting(one, other)) is None:
        return None
    span = slice(max(0, at - _SHOWN), at + _SHOWN)
    return f"A writes {one[span]!r}, and B {other[span]!r}"


def _encoded(tokenizer: Any, texts: list[str], pairs: list[str] | None = None) -> list[list[int]]:
    """Nothing from a tokenizer that needs more than text, such as the words' places on a page."""
    try:
        encoded = tokenizer(texts, pairs, verbose=False) if texts else {"input_ids": []}
        return encoded["input_ids"] + (encoded.get("token_type_ids", []) if pairs else [])
    except (ValueError, TypeError, AssertionError):
        return []


def _rendered(tokenizer: Any, messages: list[Any], options: dict[str, Any]) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:
        # A template is a program, and may refuse a conversation in any way.
        return "(an error)"
