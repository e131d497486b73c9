"""Renders a conversation with a chat template, and finds where each of its parts went.

A template is any Jinja program, so its source cannot say where a text goes. It is run a second time, with each part
between two numbered markers. That takes two renderings, however many turns there are.
"""

import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from parallelx.data.chat.conversations import Conversation
from parallelx.data.chat.messages import OTHER_TEXT_FIELDS, Message
from parallelx.data.fields import BadRow
from parallelx.errors import first_line

# Digits survive whatever a template does to a text: escaping, `tojson`, a change of case.
_MARKER = "8640917352"
_DELIMITER = "2537190468"
_MARKED = re.compile(rf"{_MARKER}(?P<number>\d{{8}})0(?P<text>.*?){_MARKER}(?P=number)1", re.DOTALL)
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")
_THINK_TAGS = re.compile(r"(</?think>)")
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_OLDER_ROLES = {"developer": "system", "ipython": "tool"}

# The messages of probes, which show what a template does.
QUESTION: Message = {"role": "user", "content": "Question"}
ANSWER: Message = {"role": "assistant", "content": "Answer"}
CALL = {"type": "function", "id": "call00001", "function": {"name": "look_up", "arguments": {"probe": "value"}}}


@dataclass(frozen=True, eq=False)
class Part:
    """A text of a message, or the name of a function that it calls."""

    message: int
    kind: Literal["text", "reasoning", "tool call"]
    is_empty: bool = False


@dataclass(frozen=True)
class Anchor:
    """Where the template wrote a part."""

    part: Part
    start: int
    end: int


@dataclass
class Rendered:
    text: str
    # In the order of the text.
    anchors: list[Anchor]
    dropped: list[Part]
    # The parts inside the template's {% generation %} blocks; None if it wrote no such block.
    generated: set[Part] | None = None

    @property
    def tail(self) -> str:
        """What follows the last part."""
        return self.text[self.anchors[-1].end :] if self.anchors else self.text


class ChatTemplate:
    """One template of a tokenizer. It is given messages in the form that it reads, which probes find out."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self._delimited_source = _GENERATION_TAG.sub(rf"\g<0>{_DELIMITER}", source)
        self._own_arguments = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        self._role_form = functools.cache(self._probe_role)

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> Rendered:
        """Raises BadRow if the template refuses the conversation."""
        parts: list[Part] = []

        def mark(part: Part, text: str) -> str:
            parts.append(part)
            marker = f"{_MARKER}{len(parts) - 1:08}"
            start = len(text) - len(text.lstrip())
            end = max(start, len(text.rstrip()))
            # Inside the white space, which the template may trim.
            return f"{text[:start]}{marker}0{text[start:end]}{marker}1{text[end:]}"

        if own := sorted(self._own_arguments & conversation.options.keys()):
            raise BadRow(f"'chat_template_kwargs' sets {own[0]!r}, which is no option of a template. Remove it")
        options = conversation.options | {"tools": conversation.tools, "add_generation_prompt": add_generation_prompt}
        messages = [self._with_reasoning_in_place(message) for message in conversation.messages]
        marked = [self._adapted(_marked(message, index, mark)) for index, message in enumerate(messages)]
        text = self._apply([self._adapted(message) for message in messages], **options)
        anchors = _anchors(text, self._apply(marked, **options), parts)
        written = {anchor.part for anchor in anchors}
        dropped = [part for part in parts if part not in written and not part.is_empty]
        return Rendered(text, anchors, dropped, self._generated(marked, parts, options))

    def _generated(self, marked: list[Message], parts: list[Part], options: dict[str, Any]) -> set[Part] | None:
        """The parts that the template writes inside {% generation %} blocks, which a third rendering delimits."""
        if self._delimited_source == self.source:
            return None
        text = self._apply(marked, chat_template=self._delimited_source, **options)
        if not (blocks := text.split(_DELIMITER)[1::2]):
            return None
        numbers = {int(found["number"]) for block in blocks for found in _MARKED.finditer(block)}
        return {part for number, part in enumerate(parts) if number in numbers}

    def _apply(self, messages: list[Message], **options: Any) -> str:
        try:
            options = {"chat_template": self.source, "tokenize": False} | options
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:
            raise BadRow(
                f"the chat template refuses the row ({first_line(error):.300}). Fix the row, or give a template that "
                "takes it as data.chat_template"
            ) from error

    def _with_reasoning_in_place(self, message: Message) -> Message:
        """Move reasoning between its field and <think> tags in the text, to where the template reads it."""
        if message["role"] != "assistant" or "think>" not in self.source:
            return message
        content, reasoning = message["content"], message.get("reasoning_content")
        inline = _INLINE_REASONING.match(content)
        if inline and not reasoning and self._reasoning_field:
            return message | {"reasoning_content": inline[1].strip("\n"), "content": content[inline.end() :]}
        if reasoning and not inline and self._think_tags:
            opening, closing = self._think_tags
            return message | {"reasoning_content": "", "content": opening + reasoning + closing + content}
        return message

    def _adapted(self, message: Message) -> Message:
        """The message with its role, reasoning, content and calls in the form that this template reads."""
        role, takes_parts = self._role_form(message["role"])
        message = message | {"role": role}
        if reasoning := message.pop("reasoning_content", None):
            message[self._reasoning_field or "reasoning_content"] = reasoning
        if takes_parts:
            message = _with_parts(message)
        return self._call_form(message) if "tool_calls" in message else message

    def _probe(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._apply(messages, **options)
        except BadRow:
            return ""

    def _probe_role(self, role: str) -> tuple[str, bool]:
        """The template's name for a role, and whether it needs the content as a list of parts."""
        for name in dict.fromkeys([role, _OLDER_ROLES.get(role, role)]):
            message = {"role": name, "content": _MARKER, "name": "look_up", "tool_call_id": "call00001"}
            if role == "user":
                messages = [message, ANSWER]
            elif role == "assistant":
                messages = [QUESTION, message]
            elif role in ("tool", "ipython"):
                messages = [QUESTION, ANSWER | {"tool_calls": [CALL]}, message]
            else:
                messages = [message, QUESTION]
            for takes_parts in (False, True):
                text = self._probe([*map(_with_parts, messages)] if takes_parts else messages)
                if _MARKER in text and f"'{_MARKER}'" not in text:
                    return name, takes_parts
        return _OLDER_ROLES.get(role, role), False

    def _probe_answer(self, answer: Message, **options: Any) -> str:
        question, answer = (_with_parts(m) if self._role_form(m["role"])[1] else m for m in (QUESTION, answer))
        return self._probe([question, answer], **options)

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        """The field from which the template writes reasoning, at least when thinking is switched on."""
        for name in _REASONING_FIELDS:
            if _MARKER in self._probe_answer(ANSWER | {name: _MARKER}, enable_thinking=True):
                return name
        return None

    @functools.cached_property
    def _think_tags(self) -> tuple[str, str] | None:
        """What encloses reasoning in the text, if the template has no field for it and adds no tags of its own."""
        plain = self._probe_answer(ANSWER | {"content": "A"})
        thought = self._probe_answer(ANSWER | {"content": "<think>B</think>A"})
        if self._reasoning_field or thought.replace("<think>B</think>", "") != plain or "think>A" in plain:
            return None
        if self._probe([QUESTION], add_generation_prompt=True).endswith("<think>"):
            return "<think>", "</think>"
        return "<think>\n", "\n</think>\n\n"

    @functools.cached_property
    def _call_form(self) -> Callable[[Message], Message]:
        """Most templates take arguments as an object, and would quote JSON text again. Some paste them as they are."""
        forms = [
            functools.partial(_with_calls, as_text=as_text, no_content=no_content)
            for no_content in ("", None)
            for as_text in (False, True)
        ]
        for form in forms:
            text = self._probe_answer(form(ANSWER | {"content": "", "tool_calls": [CALL]}))
            if "probe" in text and "{'probe'" not in text and '\\"probe' not in text:
                return form
        return forms[0]


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_calls(message: Message, *, as_text: bool, no_content: str | None) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        arguments = json.dumps(arguments, ensure_ascii=False) if as_text else arguments
        calls.append({"type": "function", **call, "function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or no_content, "tool_calls": calls}


def _marked(message: Message, index: int, mark: Callable[[Part, str], str]) -> Message:
    """A copy of the message with each of its parts marked."""
    message = dict(message)
    # Templates split the assistant's text at these tags, so no pair of markers may span one.
    segments = _THINK_TAGS.split(message["content"]) if message["role"] == "assistant" else [message["content"]]
    last_tag = max((at for at, segment in enumerate(segments) if segment == "</think>"), default=0)
    has_parts = False
    for at in range(0, len(segments), 2):
        if segments[at].strip():
            is_reasoning = at < last_tag and segments[at + 1] == "</think>"
            segments[at] = mark(Part(index, "reasoning" if is_reasoning else "text"), segments[at])
            has_parts = True
    for name in ("reasoning_content", *OTHER_TEXT_FIELDS):
        if (message.get(name) or "").strip():
            message[name] = mark(Part(index, "reasoning" if name == "reasoning_content" else "text"), message[name])
            has_parts |= name != "reasoning_content"
    if calls := message.get("tool_calls"):
        names = [mark(Part(index, "tool call"), call["function"]["name"]) for call in calls]
        message["tool_calls"] = [
            call | {"function": call["function"] | {"name": name}} for call, name in zip(calls, names, strict=True)
        ]
    elif not has_parts:
        segments[-1] = mark(Part(index, "text", is_empty=True), segments[-1])
    return message | {"content": "".join(segments)}


def _anchors(text: str, marked_text: str, parts: list[Part]) -> list[Anchor]:
    """Map the markers' positions to `text`. For nearly all templates, that is `marked_text` without the markers."""
    anchors, named = [], set()
    at = marked_at = 0
    for found in _MARKED.finditer(marked_text):
        before, written = marked_text[marked_at : found.start()], found["text"]
        number = int(found["number"])
        marked_at = found.end()
        if text.startswith(before + written, at):
            start = at + len(before)
        elif (start := _realigned(text, at, before, written)) < 0:
            continue
        at = start + len(written)
        # A function's name may come again, as in the header of its result.
        if number < len(parts) and number not in named:
            anchors.append(Anchor(parts[number], start, at))
            if parts[number].kind == "tool call":
                named.add(number)
    return anchors


def _realigned(text: str, at: int, before: str, written: str) -> int:
    """Search for a part where the markers changed the text before it, as an `endswith` test can. -1 if absent."""
    if not written:
        # An empty text cannot be searched for. Only the white space before it may be missing.
        return at + len(before.rstrip()) if text.startswith(before.rstrip(), at) else -1
    for length in (32, 8, 1, 0):
        lead = before[len(before) - min(length, len(before)) :]
        if (start := text.find(lead + written, at, at + len(before) + len(written) + 2**16)) >= 0:
            return start + len(lead)
    return -1
