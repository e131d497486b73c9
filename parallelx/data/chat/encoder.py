"""A conversation's tokens, and which of them are learned."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import Any

from parallelx.data.batch import IGNORED_LABEL
from parallelx.data.chat.conversations import Conversation, with_linked_calls
from parallelx.data.chat.messages import OTHER_TEXT_FIELDS
from parallelx.data.chat.template import ChatTemplate, Rendered
from parallelx.data.chat.turns import Span, Turns
from parallelx.data.chat.witness import LabelledTokens, check_targets, not_written, repeated
from parallelx.data.examples import Example
from parallelx.data.fields import BadRow
from parallelx.errors import UserError, first_line

# A tokenizer needs hundreds of bytes for each character, so of a longer text only the start is tokenised.
_CHARACTERS_AT_ONCE = 2**16
_MAX_CHARACTERS_A_TOKEN = 64
# The last tokens of a text that was cut may differ from those of the whole.
_UNSURE_TOKENS = 64
_CALL_FIELD = re.compile(r"^(tool|function)[_ -]?(call|use|invocation)s?$", re.IGNORECASE)


class ChatEncoder:
    """Encodes conversations for a decoder. Each learned turn ends in one of `stop_ids`, if there are any."""

    def __init__(self, tokenizer: Any, stop_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._prepared = functools.cache(self._prepare)

    def encode(self, example: Example, length: int) -> tuple[list[int], list[int]]:
        """The ids and a label for each: at most `length`, or one more to show that targets were cut off.

        A label is its own id, or is ignored, or is a stop token that the template does not write there.
        """
        assert example.conversation is not None
        try:
            if self._tokenizer.chat_template and not example.conversation.is_text:
                targets = self._templated(example.conversation, length)
            else:
                targets = self._joined(example, length)
        except BadRow as bad:
            raise UserError(f"{example.where}: {bad}.") from None
        # Markup after the last target, such as a line break, is no reason to call a row too long.
        if targets.is_cut or any(label != IGNORED_LABEL for label in targets.labels[length:]):
            length += 1
        return targets.ids[:length], targets.labels[:length]

    def _templated(self, conversation: Conversation, length: int) -> LabelledTokens:
        """The row as it was given, or else with the ids and names that the template may have missed."""
        try:
            return self._targets(conversation, length)
        except BadRow:
            if (linked := with_linked_calls(conversation)) == conversation:
                raise
        return self._targets(linked, length)

    def _targets(self, conversation: Conversation, length: int) -> LabelledTokens:
        try:
            source = self._tokenizer.get_chat_template(tools=conversation.tools)
        except ValueError as error:
            cause = first_line(error)
            raise UserError(f"No chat template can be chosen ({cause}). Give one as data.chat_template.") from error
        template, turns = self._prepared(source)
        _refuse_unread_calls(conversation, source)
        rendered = template.render(conversation)
        _refuse_lost_parts(conversation, rendered)
        targets = self._tokenized(rendered.text, length, add_special_tokens=False)
        self._label(targets, turns.spans(conversation, rendered))
        check_targets(conversation, targets, self._tokenizer, self._stop_ids)
        _follow_generation_blocks(conversation, rendered, targets)
        return targets

    def _prepare(self, source: str) -> tuple[ChatTemplate, Turns]:
        template = ChatTemplate(self._tokenizer, source)
        return template, Turns(template, {self._tokenizer.decode([stop]): stop for stop in self._stop_ids})

    def _joined(self, example: Example, length: int) -> LabelledTokens:
        """Without a template: the prompt, then the completion and a stop token, which are learned."""
        assert example.conversation is not None
        if not example.conversation.is_exchange:
            raise BadRow(
                "the model's tokenizer has no chat template. Give one as data.chat_template, use an instruction-tuned "
                "model, or give each row a 'prompt' and a 'completion'"
            )
        prompt, completion = prompt_and_completion(example)
        targets = self._tokenized(prompt + completion, length, add_special_tokens=True)
        if any(start < len(prompt) < end and prompt[start:].strip() for start, end in targets.offsets):
            targets = self._tokenized_apart(prompt, targets, length)
        stop_id = self._tokenizer.eos_token_id
        if stop_id is None and self._stop_ids:
            stop_id = self._stop_ids[0]
        self._label(targets, [Span(1, len(prompt), len(targets.text), stop_id)])
        return targets

    def _tokenized_apart(self, prompt: str, joined: LabelledTokens, length: int) -> LabelledTokens:
        """The prompt's own tokens, then the completion's. Given "foot", a model cannot write the token "football"."""
        head = self._tokenized(prompt, length, add_special_tokens=True)
        # After a line break, SentencePiece puts no space before the completion.
        for lead in ("", "\n"):
            tail = self._tokenized(lead + joined.text[len(prompt) :], length, add_special_tokens=False)
            shift = len(prompt) - len(lead)
            kept = [at for at, (_, end) in enumerate(tail.offsets) if end > len(lead)]
            ids = head.ids + [tail.ids[at] for at in kept]
            offsets = head.offsets + [(tail.offsets[at][0] + shift, tail.offsets[at][1] + shift) for at in kept]
            if self._tokenizer.decode(ids) == self._tokenizer.decode(joined.ids):
                return LabelledTokens.unlabelled(joined.text, ids, offsets, joined.is_cut)
        return joined

    def _tokenized(self, text: str, length: int, **options: Any) -> LabelledTokens:
        """The tokens of the text, or more than `length` from its start. None is learned yet."""
        characters = _CHARACTERS_AT_ONCE
        while True:
            encoded = self._tokenizer(text[:characters], return_offsets_mapping=True, verbose=False, **options)
            if characters >= len(text) or len(encoded["input_ids"]) > length + _UNSURE_TOKENS:
                break
            if characters > _CHARACTERS_AT_ONCE + _MAX_CHARACTERS_A_TOKEN * length:
                raise BadRow(f"its first {characters:,} characters give hardly any tokens. Remove the row")
            characters *= 2
        if "offset_mapping" not in encoded:
            raise UserError(
                "The tokenizer gives no character offsets, which are needed to find the target tokens. Save it with a "
                "tokenizer.json."
            )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        # A token that the tokenizer adds at the end covers no text, and says that it lies at 0.
        while len(offsets) > 1 and offsets[-1] == (0, 0):
            del ids[-1], offsets[-1]
        return LabelledTokens.unlabelled(text, ids, offsets, characters < len(text))

    def _label(self, targets: LabelledTokens, spans: Iterable[Span]) -> None:
        """Learn each token that overlaps a span, and a stop token in the place after it."""
        ids, offsets = targets.ids, targets.offsets
        at = 0
        for span in spans:
            while at < len(ids) and _is_before(offsets[at], span, targets.text):
                at += 1
            first = at
            while at < len(ids) and (offsets[at][0] < span.end or offsets[at][1] <= span.end):
                targets.labels[at], targets.messages[at] = ids[at], span.message
                at += 1
            if at == len(ids) and targets.is_cut:
                return
            if span.stop_id is None or (at > first and ids[at - 1] in self._stop_ids):
                continue
            if at == len(ids):
                targets.append(span.stop_id)
            targets.labels[at], targets.messages[at] = span.stop_id, span.message
            at += 1


def prompt_and_completion(example: Example) -> tuple[str, str]:
    """The two texts of a single exchange, which is all that a model without a chat template can take."""
    conversation = example.conversation
    assert conversation is not None
    messages = conversation.messages
    if [message["role"] for message in messages] != ["user", "assistant"]:
        raise UserError(
            f"{example.where}: the model has no chat template for these turns. Give each row one prompt and one "
            "completion, or train a decoder that has a template or gets one as data.chat_template."
        )
    given = {"tools": conversation.tools, **conversation.options, **messages[0], **messages[1]}
    for name in ("tool_calls", "reasoning_content", *OTHER_TEXT_FIELDS, "tools", *conversation.options):
        if given.get(name) not in (None, ""):
            raise UserError(
                f"{example.where}: the model has no chat template to read {name!r} with. Remove it, or train a "
                "decoder that has one."
            )
    return messages[0]["content"], messages[1]["content"]


def _refuse_unread_calls(conversation: Conversation, source: str) -> None:
    """A call in a field that nothing reads, such as `toolCalls`, would be learned as an answer without it."""
    for index in conversation.learned:
        message = conversation.messages[index]
        if any(message.get(name) for name in ("tool_calls", *OTHER_TEXT_FIELDS)):
            continue
        for name, value in message.items():
            holds_a_call = _CALL_FIELD.search(name) or (isinstance(value, list | dict) and not message["content"])
            if value and holds_a_call and not re.search(rf"[.'\"]{re.escape(name)}\b", source):
                raise BadRow(
                    f"message {index + 1} has {name!r}, which the chat template does not read. Give a tool call under "
                    "'tool_calls', or remove the field"
                )


def _refuse_lost_parts(conversation: Conversation, rendered: Rendered) -> None:
    """Refuse a dropped or repeated part. Markers find even one that is too short for `check_targets` to notice."""
    for part in rendered.dropped:
        if part.kind != "reasoning" or part.message == len(conversation.messages) - 1:
            raise not_written(conversation, part.message, part.kind)
    learned = set(conversation.learned)
    for part, count in collections.Counter(anchor.part for anchor in rendered.anchors).items():
        if count > 1 and part.message in learned:
            raise repeated(part.message, part.message)


def _follow_generation_blocks(conversation: Conversation, rendered: Rendered, targets: LabelledTokens) -> None:
    """A turn that the template leaves outside its {% generation %} blocks is only context."""
    if rendered.generated is None:
        return
    inside = {part.message for part in rendered.generated}
    learned = set(conversation.learned)
    for part in (anchor.part for anchor in rendered.anchors):
        role = conversation.messages[part.message]["role"]
        number = part.message + 1
        if part in rendered.generated:
            if role != "assistant":
                raise _misplaced_blocks(f"hold message {number} ({role}), but only the assistant's turns are learned")
        elif part.message in learned and not part.is_empty and (part.message in inside or part.kind == "tool call"):
            hint = ", perhaps as its thinking is off in chat_template_kwargs" if part.kind == "reasoning" else ""
            raise _misplaced_blocks(f"leave out the {part.kind} of message {number}{hint}")
    for at, message in enumerate(targets.messages):
        if message not in inside:
            targets.labels[at] = IGNORED_LABEL


def _misplaced_blocks(fault: str) -> BadRow:
    return BadRow(
        f"the chat template's {{% generation %}} blocks {fault}. Move or remove them, and give that template as "
        "data.chat_template"
    )


def _is_before(offsets: tuple[int, int], span: Span, text: str) -> bool:
    """Whether a token is the prompt's. A header's last token may have swallowed the answer's first white space."""
    start, end = offsets
    return end <= span.start or (text[span.start : end].isspace() and bool(text[start : span.start].strip()))
