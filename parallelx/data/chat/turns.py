"""Where in a rendered conversation the model itself would be writing, and with which token it would stop.

The anchors say where a turn's parts lie. The markup between two messages is divided by rendering a few messages on
their own: a turn starts after what the template writes as a prompt for it, and ends at the first stop token.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from parallelx.data.chat.conversations import Conversation
from parallelx.data.chat.messages import Message
from parallelx.data.chat.template import ANSWER, QUESTION, ChatTemplate, Part, Rendered
from parallelx.data.fields import BadRow

# Markup is compared in whole tags and words: <think> and <tool_call> have no start in common.
_TAG_OR_WORD = re.compile(r"<[^<>]{1,40}>|\[[A-Z_/]{1,40}\]|\w+|.", re.DOTALL)
_MAX_CACHED_CHARACTERS = 2**14


@dataclass(frozen=True)
class Span:
    """Characters that the model writes for a message, and its stop token; None if the turn continues."""

    message: int
    start: int
    end: int
    stop_id: int | None


class Turns:
    """Finds the spans to learn under one template. `stops` holds each stop token's id by its text."""

    def __init__(self, template: ChatTemplate, stops: dict[str, int]) -> None:
        self._template, self._stops = template, stops
        self._stop = _any_of(stops)
        self._cached_render = functools.lru_cache(maxsize=256)(self._render_json)

    def spans(self, conversation: Conversation, rendered: Rendered) -> Iterator[Span]:
        text = rendered.text
        learned, begun = set(conversation.learned), set()
        # A message is one run of anchors, unless the template puts another's text inside it.
        runs = [list(run) for _, run in itertools.groupby(rendered.anchors, lambda anchor: anchor.part.message)]
        continues = False
        for at, run in enumerate(runs):
            index = run[0].part.message
            start, end = run[0].start, run[-1].end
            if index not in learned:
                continue
            if index not in begun and not continues:
                gap_start = runs[at - 1][-1].end if at else 0
                start = gap_start + self._prompt_length(conversation, index, text[gap_start:start])
            begun.add(index)
            following = runs[at + 1][0] if at + 1 < len(runs) else None
            limit = following.start if following else len(text)
            stop = self._stop.search(text, end, limit)
            # Some templates join two messages of the assistant into one turn.
            is_followed = stop is None and following is not None and following.part.message in learned
            continues = is_followed and self._prompt_by_header(conversation, text[end:limit]) is None
            if stop:
                yield Span(index, start, stop.start(), self._stops[stop[0]])
            elif continues:
                yield Span(index, start, limit, None)
            else:
                ending, stop_id = self._ending(conversation, run[-1].part)
                content = conversation.messages[index]["content"]
                # The template may or may not trim the white space at the end of the text.
                endings = (ending, content[len(content.rstrip()) :] + ending)
                yield Span(index, start, end + max(_shared_length(text[end:limit], each) for each in endings), stop_id)

    def _prompt_length(self, conversation: Conversation, index: int, gap: str) -> int:
        """How much of the markup before a turn's first part the model is given, and so does not write."""
        length = self._prompt_after_lead_up(conversation, index, gap)
        if length is None:
            length = self._prompt_by_header(conversation, gap)
        if length is None and "tool_calls" in conversation.messages[index]:
            raise BadRow(
                f"the chat template writes the tool call of message {index + 1} without the header of the assistant's "
                "turns. Give a template that writes one as data.chat_template"
            )
        return len(gap) if length is None else length

    def _prompt_after_lead_up(self, conversation: Conversation, index: int, gap: str) -> int | None:
        """The length of the prompt that follows the messages before the turn; None if the gap starts otherwise."""
        try:
            lead_up = _lead_up(conversation.messages, index)
            closing, header = self._prompt(conversation, lead_up)
            answered = _last_gap(self._render(conversation, [*lead_up, ANSWER]))
        except BadRow:
            return None
        length = _shared_length(gap, closing + header)
        lacks_header = length == len(closing) < _shared_length(answered, closing + header)
        if length < len(closing) or (lacks_header and lead_up[-1]["role"] == "user"):
            return None
        return length

    def _prompt_by_header(self, conversation: Conversation, gap: str) -> int | None:
        """Where the best match of the header ends, for a turn that opens the conversation or follows an odd ending."""
        closing, header = self._prompt(conversation, [QUESTION])
        header = header.lstrip() or closing.lstrip()
        if not (first := _TAG_OR_WORD.match(header)):
            return None
        places = [found.start() for found in re.finditer(re.escape(first[0]), gap)]
        if not places:
            return None
        length, place = max((_shared_length(gap[place : place + len(header)], header), place) for place in places)
        return place + length

    def _prompt(self, conversation: Conversation, messages: list[Message]) -> tuple[str, str]:
        """What closes the last of the messages, and the header with which the model is then asked to answer."""
        closed = self._render(conversation, messages).tail
        opened = self._render(conversation, messages, add_generation_prompt=True).tail
        if "add_generation_prompt" not in self._template.source:
            # A template for training alone. Its header is whatever stands before a plain answer.
            answered = _last_gap(self._render(conversation, [*messages, ANSWER]))
            opened = answered if answered.strip() != closed.strip() else closed
        shared = _shared_length(closed, opened)
        return opened[:shared], opened[shared:]

    def _ending(self, conversation: Conversation, last: Part) -> tuple[str, int | None]:
        """The markup and the stop token with which the model ends a turn, where the text has no stop token after it.

        A template may write one only after the last turn, or only as the mark of the next role, or never.
        """
        turn: Message = ANSWER
        if last.kind == "tool call":
            turn = _stand_in(conversation.messages[last.message]) | {"content": ""}
        ending = self._render(conversation, [QUESTION, turn]).tail
        if stop := self._stop.search(ending):
            return ending[: stop.start()], self._stops[stop[0]]
        probes = [[QUESTION, ANSWER, QUESTION]]
        if calls := turn.get("tool_calls"):
            result = {"role": "tool", "content": "Result", "name": calls[0]["function"]["name"]}
            probes.insert(0, [QUESTION, turn, result | {"tool_call_id": calls[0].get("id", "")}])
        for messages in probes:
            with contextlib.suppress(BadRow):
                if stop := self._stop.search(_last_gap(self._render(conversation, messages))):
                    return ending, self._stops[stop[0]]
        return ending, next(iter(self._stops.values()), None)

    def _render(self, like: Conversation, messages: list[Message], *, add_generation_prompt: bool = False) -> Rendered:
        """Render a few messages with a conversation's options. Most turns ask for the same few."""
        if like.messages[0]["role"] == "system" and messages[0]["role"] != "system":
            messages = [_stand_in(like.messages[0]), *messages]
        options = {name: value for name, value in like.options.items() if name != "documents"}
        short = Conversation(messages, [], like.tools and like.tools[:1], options)
        key = json.dumps(vars(short), default=str)
        if len(key) > _MAX_CACHED_CHARACTERS:
            return self._template.render(short, add_generation_prompt=add_generation_prompt)
        return self._cached_render(key, add_generation_prompt)

    def _render_json(self, conversation: str, add_generation_prompt: bool) -> Rendered:
        fields = json.loads(conversation)
        return self._template.render(Conversation(**fields), add_generation_prompt=add_generation_prompt)


def end_of_turn_mark(template: ChatTemplate, stops: list[str], marks: list[str]) -> str | None:
    """The one of `marks` with which the template ends an answer; None if one of `stops` does, or no mark."""
    try:
        last = template.render(Conversation([QUESTION, ANSWER | {"reasoning_content": "Thought"}]))
        followed = template.render(Conversation([QUESTION, ANSWER, QUESTION]))
    except BadRow:
        return None
    endings = last.tail + _last_gap(followed)
    if _any_of(stops).search(endings):
        return None
    # A mark that also ends the reasoning would stop the model before its answer.
    own = [anchor for anchor in last.anchors if anchor.part.message == 1]
    inside = last.text[own[0].start : own[-1].end] if own else ""
    return next((mark for mark in _any_of(marks).findall(endings) if mark not in inside), None)


def _lead_up(messages: list[Message], index: int) -> list[Message]:
    """Stand-ins for the messages before a turn, back to the user's or the assistant's last one."""
    if index == 0:
        raise BadRow("no message leads up to the first")
    first = next((at for at in range(index - 1, -1, -1) if messages[at]["role"] in ("user", "assistant")), 0)
    lead_up = [_stand_in(message) for message in messages[first:index]]
    return [QUESTION, *lead_up] if lead_up[0]["role"] == "assistant" else lead_up


def _stand_in(message: Message) -> Message:
    """The message with a short text. Its calls and ids stay, since templates write those after the last anchor."""
    kept = {name: message[name] for name in ("role", "name", "tool_calls", "tool_call_id") if name in message}
    has_text = message["content"].rpartition("</think>")[2].strip() or "tool_calls" not in message
    return kept | {"content": "Text" if has_text else ""}


def _last_gap(rendered: Rendered) -> str:
    """The markup between the last two parts."""
    if len(rendered.anchors) < 2:
        return ""
    return rendered.text[rendered.anchors[-2].end : rendered.anchors[-1].start]


def _shared_length(one: str, other: str) -> int:
    """The length of the two texts' common start."""
    pairs = zip(_TAG_OR_WORD.finditer(one), _TAG_OR_WORD.finditer(other), strict=False)
    return sum(len(word[0]) for word, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
