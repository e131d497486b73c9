"""Checks a conversation's targets, independently of the code that chose them.

The verdict cannot notice wrong targets, since the reference is given the same ones. So each row's targets are decoded
and compared with the row.
"""

import collections
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from parallelx.data.batch import IGNORED_LABEL
from parallelx.data.chat.conversations import Conversation
from parallelx.data.chat.messages import OTHER_TEXT_FIELDS, Message
from parallelx.data.fields import BadRow

# How far ahead the next message is looked for, before the whole text is searched.
_NEARBY = 2**14
# Switches that some templates read in a prompt, and take out of it.
_SWITCHES = re.compile(r"/(?:no_?)?think\b|/system_override\b")


@dataclass
class LabelledTokens:
    """The tokens of a rendered conversation: of all of it, or of its start if it `is_cut`."""

    text: str
    ids: list[int]
    offsets: list[tuple[int, int]]
    labels: list[int]
    # For each token, the message as part of which it is learned.
    messages: list[int | None]
    is_cut: bool

    @classmethod
    def unlabelled(cls, text: str, ids: list[int], offsets: list[tuple[int, int]], is_cut: bool) -> "LabelledTokens":
        return cls(text, ids, offsets, [IGNORED_LABEL] * len(ids), [None] * len(ids), is_cut)

    def append(self, token: int) -> None:
        """Add a target after the end of the text."""
        self.ids.append(token)
        self.offsets.append((len(self.text), len(self.text)))
        self.labels.append(token)
        self.messages.append(None)


@dataclass(frozen=True)
class _Said:
    """A text, some reasoning, or a name or value in a tool call."""

    kind: str
    # The ways in which it may be written.
    forms: tuple[str, ...]
    may_be_dropped: bool = False

    @property
    def is_distinct(self) -> bool:
        """A shorter text may well occur in a template's markup, so finding it there proves nothing."""
        return len(self.forms[0]) >= 12


def check_targets(
    conversation: Conversation, targets: LabelledTokens, tokenizer: Any, stop_ids: Collection[int]
) -> None:
    """Raise BadRow unless each learned turn is in the targets, once and with a stop, and all else is outside them."""
    learned = _labels_by_message(targets)
    judged = set(conversation.learned)
    if targets.is_cut:
        # The last turn with targets may be incomplete. It and later ones are looked for in the text instead.
        last = max(learned, default=0)
        judged = {index for index in judged if index < last}
    context = _Context(_text_outside(targets, judged))
    messages = conversation.messages
    parts = [list(_parts(message, is_last=index == len(messages) - 1)) for index, message in enumerate(messages)]
    stops = [_decode(tokenizer, [stop]) for stop in stop_ids]
    for index, own in enumerate(parts):
        if index in judged:
            _check_no_stop_inside(own, index, stops)
            markup, missing = _without(own, learned[index], tokenizer)
            if not missing:
                _check_markup(markup, parts, index, str(tokenizer.chat_template))
        else:
            missing = next((part for part in own if not part.may_be_dropped and not context.holds(part)), None)
        if missing:
            raise not_written(conversation, index, missing.kind)
    _check_options(conversation, context)
    if stop_ids:
        _check_stops(targets, judged, stop_ids)


def not_written(conversation: Conversation, index: int, kind: str) -> BadRow:
    """The refusal of a row of which the template drops or changes a part."""
    role, fix = conversation.messages[index]["role"], "remove it"
    if kind == "reasoning":
        fix = "switch the template's thinking on in the row's chat_template_kwargs, or remove the reasoning"
    elif kind == "text" and role in ("system", "developer"):
        kind, fix = "system prompt", "move it into the user's message"
    elif kind == "text" and role in ("tool", "ipython"):
        kind = "tool result"
    return BadRow(
        f"the chat template drops or changes the {kind} of message {index + 1} ({role}). Give a template that writes "
        f"it as data.chat_template, or {fix}"
    )


def repeated(index: int, inside: int) -> BadRow:
    """The refusal of a row of which the template writes a text into a turn that it has no place in."""
    where = "twice" if index == inside else f"into the assistant's turn (message {inside + 1})"
    return BadRow(
        f"the chat template writes the text of message {index + 1} {where}. Give one that does not as "
        "data.chat_template"
    )


def _without(parts: list[_Said], labels: list[int], tokenizer: Any) -> tuple[str, _Said | None]:
    """A turn's decoded targets without its parts, and a part that is not among them."""
    if not labels:
        return "", _Said("text", ("",))
    whole = rest = _decode(tokenizer, labels)
    counts = collections.Counter(parts)
    # Longest first, since one part may quote another.
    for part in sorted(counts, key=lambda part: (-len(part.forms[0]), part.may_be_dropped)):
        # A tokenizer may normalise a text, which is not the template's doing.
        normalised = (
            _decode(tokenizer, tokenizer.encode(form, add_special_tokens=False)).strip() for form in part.forms
        )
        place = rest if part.is_distinct else whole
        form = next((form for form in itertools.chain(part.forms, normalised) if form in place), None)
        if form is None and not part.may_be_dropped:
            return rest, part
        if form and part.is_distinct:
            rest = rest.replace(form, "\0", counts[part])
    return rest, None


def _check_markup(markup: str, parts: list[list[_Said]], index: int, template: str) -> None:
    """What a turn's targets hold beside its parts is the template's own, and no text of a message around it."""
    for other in {0, max(index - 1, 0), index, min(index + 1, len(parts) - 1)}:
        for part in parts[other]:
            text = part.forms[0]
            if part.kind != "tool call" and part.is_distinct and text in markup and text not in template:
                raise repeated(other, index)


def _check_no_stop_inside(parts: list[_Said], index: int, stops: list[str]) -> None:
    for part, stop in itertools.product(parts, filter(None, stops)):
        may_end_the_turn = part.kind == "text" and part is parts[-1]
        if stop in (part.forms[0].removesuffix(stop) if may_end_the_turn else part.forms[0]):
            raise BadRow(
                f"the {part.kind} of message {index + 1} holds the stop token {stop!r}, so the model would learn to "
                "stop there. Remove it"
            )


def _check_stops(targets: LabelledTokens, judged: set[int], stop_ids: Collection[int]) -> None:
    """Each run of targets has a stop token at its end, and each turn none before that."""
    following = [*targets.messages[1:], None]
    for label, index, next_index in zip(targets.labels, targets.messages, following, strict=True):
        if index in judged and next_index is None and label not in stop_ids:
            raise BadRow(
                f"under the chat template, message {index + 1} does not end in a stop token, so the model would not "
                "learn to stop. Name the template's end-of-turn token as data.tokenizer.eos_token"
            )
        if index in judged and next_index == index and label in stop_ids:
            raise BadRow(
                f"the chat template writes a stop token inside message {index + 1}, so the model would never write the "
                "rest. Split the message, or give another template as data.chat_template"
            )


def _check_options(conversation: Conversation, context: "_Context") -> None:
    """The row's tools and documents are in the text."""
    texts = [("documents", document["text"]) for document in conversation.options.get("documents", [])]
    for tool in conversation.tools or []:
        schema = tool.get("function", tool)
        parameters = schema.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        names = list(properties) if isinstance(properties, dict) else []
        texts += [("tools", text) for text in (schema.get("name"), schema.get("description"), *names)]
    for field, text in texts:
        if isinstance(text, str) and not context.holds(_Said(field, _escaped_forms(text))):
            raise BadRow(
                f"the chat template drops or changes the row's {field!r} ({text!r:.60} is missing). Give a template "
                "that writes them as data.chat_template, or put them into a message instead"
            )


class _Context:
    """The text that is not learned. Parts are looked for from where the last was found, which keeps the work linear."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def holds(self, part: _Said) -> bool:
        nearby = max(0, self._at - _NEARBY), self._at + 2 * len(part.forms[0]) + _NEARBY
        for start, end in ((self._at, nearby[1]), nearby, (self._at, None), (0, None)):
            for form in part.forms:
                if (found := self._text.find(form, start, end)) >= 0:
                    self._at = found + len(form)
                    return True
        return False


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _labels_by_message(targets: LabelledTokens) -> dict[int, list[int]]:
    labels = collections.defaultdict(list)
    for label, index in zip(targets.labels, targets.messages, strict=True):
        if index is not None:
            labels[index].append(label)
    return labels


def _text_outside(targets: LabelledTokens, judged: set[int]) -> str:
    """The text without the characters of these messages' targets."""
    segments, at = [], 0
    for token, label, index, (start, end) in zip(
        targets.ids, targets.labels, targets.messages, targets.offsets, strict=True
    ):
        if index in judged and label == token:
            if start > at:
                segments.append(targets.text[at:start])
            at = max(at, end)
    return "\0".join([*segments, targets.text[at:]])


def _parts(message: Message, *, is_last: bool) -> Iterator[_Said]:
    """All that a message says. Templates drop the reasoning of earlier turns on purpose."""
    content = message["content"]
    thoughts = [message.get("reasoning_content") or ""]
    if message["role"] == "assistant":
        inline, _, content = content.rpartition("</think>")
        thoughts += re.split("</?think>", inline)
        texts = content.split("<think>")
    else:
        texts = _SWITCHES.split(content)
    for thought in filter(str.strip, thoughts):
        yield _Said("reasoning", (thought.strip(),), may_be_dropped=not is_last)
    texts += [message.get(name) or "" for name in OTHER_TEXT_FIELDS]
    for text in filter(str.strip, texts):
        yield _Said("text", _escaped_forms(text) if message["role"] in ("tool", "ipython") else (text.strip(),))
    for call in message.get("tool_calls", []):
        for value in (call["function"]["name"], *_leaves(call["function"]["arguments"])):
            forms = _escaped_forms(value) if isinstance(value, str) else (json.dumps(value), str(value))
            yield _Said("tool call", forms)


def _leaves(value: Any) -> Iterator[Any]:
    """The keys and the values in a call's arguments."""
    if isinstance(value, dict):
        value = list(itertools.chain.from_iterable(value.items()))
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _escaped_forms(text: str) -> tuple[str, ...]:
    """A text as it is, and as it stands in a string of JSON or Python."""
    text = text.strip()
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text), repr(f'"{text}')[1:])
    return tuple(dict.fromkeys([text, *(each[1:-1] for each in quoted)]))
