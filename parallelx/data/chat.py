"""A conversation's tokens, and which of them are the assistant's."""

import re
from typing import Any

from parallelx.data.batch import IGNORED_LABEL
from parallelx.data.examples import Example
from parallelx.errors import UserError, first_line

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Private-use characters, which no template trims or escapes.
_STAND_IN = "\ue000\ue001"

Span = tuple[int, int]


class ChatEncoder:
    def __init__(self, tokenizer: Any, stop_ids: list[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids

    def encode(self, example: Example, length: int) -> tuple[list[int], list[int]]:
        return chat_tokens(self._tokenizer, example, length)


def chat_tokens(tokenizer: Any, example: Example, length: int) -> tuple[list[int], list[int]]:
    """The ids of the whole conversation, and its labels. Those past the first `length` may be left out."""
    if not tokenizer.chat_template:
        return _joined(tokenizer, example)
    conversation = _Conversation(tokenizer, example)
    encoded = tokenizer(conversation.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in encoded:
        raise UserError("The tokenizer cannot say where its tokens lie in the text. Save it with a tokenizer.json.")
    ids, offsets = encoded["input_ids"], encoded["offset_mapping"][:length]
    spans = conversation.learned_spans(before=offsets[-1][1] if offsets else 0)
    labels = [
        token if any(first < stop and start < max(last, first + 1) for start, stop in spans) else IGNORED_LABEL
        for token, (first, last) in zip(ids, offsets, strict=False)
    ]
    return ids, labels


def prompt_and_completion(example: Example) -> tuple[str, str]:
    """The two texts of a single exchange, which is all that a model without a chat template can take."""
    if [message["role"] for message in example.messages] != ["user", "assistant"]:
        raise UserError(
            f"{example.where}: the model has no chat template for these turns. Give one as data.chat_template, "
            "use an instruction-tuned model, or give each row one prompt and one completion."
        )
    return example.messages[0]["content"], example.messages[1]["content"]


def _joined(tokenizer: Any, example: Example) -> tuple[list[int], list[int]]:
    """Ids and labels without a template: the prompt, then the completion and an end token, which are learned."""
    if not example.conversation.is_exchange:
        raise UserError(
            f"{example.where}: the model's tokenizer has no chat template. Give one as data.chat_template, use an "
            "instruction-tuned model, or give each row a 'prompt' and a 'completion'."
        )
    prompt, completion = prompt_and_completion(example)
    encoded = tokenizer(prompt + completion, return_offsets_mapping=True, verbose=False)
    ids, end = encoded["input_ids"], tokenizer.eos_token_id
    places = zip(ids, encoded["offset_mapping"], strict=True)
    labels = [token if last > len(prompt) else IGNORED_LABEL for token, (_, last) in places]
    if end is None:
        return ids, labels
    kept = -1 if ids[-1:] == [end] else len(ids)
    return [*ids[:kept], end], [*labels[:kept], end]


class _Conversation:
    def __init__(self, tokenizer: Any, example: Example) -> None:
        self._tokenizer, self._example, self._messages = tokenizer, example, example.messages
        self.text = self._render(example.messages)

    def learned_spans(self, before: int) -> list[Span]:
        """Where in the text the turns to learn lie, with their end-of-turn marks, up to the character `before`."""
        if marked := self._marked_spans():
            return marked
        spans = []
        for number in self._example.conversation.learned:
            spans.append(self._span_by_prefixes(number) or self._span_of_content(number))
            if spans[-1][1] >= before:
                break
        return spans

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=self._example.conversation.tools, tokenize=False, **options
            )
        except Exception as error:
            cause = first_line(error)
            raise UserError(f"{self._example.where}: the chat template refuses the row ({cause}). Fix it.") from error

    def _marked_spans(self) -> list[Span] | None:
        """The spans that the template marks with {% generation %}; None if they cannot be matched to the turns."""
        template = self._tokenizer.get_chat_template(tools=self._example.conversation.tools)
        if not _MARKS_TURNS.search(template):
            return None
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), (spans,) = render_jinja_template(
            [self._messages],
            tools=self._example.conversation.tools,
            chat_template=template,
            return_assistant_tokens_mask=True,
            **self._tokenizer.special_tokens_map,
        )
        turns = [number for number, message in enumerate(self._messages) if message["role"] == "assistant"]
        if text != self.text or (len(spans) != len(turns) and turns != self._example.conversation.learned):
            return None
        return (
            spans
            if turns == self._example.conversation.learned
            else [spans[turns.index(n)] for n in self._example.conversation.learned]
        )

    def _span_by_prefixes(self, number: int) -> Span | None:
        """A turn's span, from rendering the conversation before and after it; None if those are no prefixes."""
        if not number:
            return None
        prompt = self._render(self._messages[:number], add_generation_prompt=True)
        so_far = self._render(self._messages[: number + 1])
        # A template that ignores add_generation_prompt would have the turn's header learned too.
        has_header = prompt != self._render(self._messages[:number])
        is_prefix = so_far.startswith(prompt) and self.text.startswith(so_far)
        is_usable = has_header or not self._messages[number]["content"] or "tool_calls" in self._messages[number]
        return (len(prompt), len(so_far)) if is_prefix and is_usable else None

    def _span_of_content(self, number: int) -> Span:
        """A turn's text and the special token after it, found by rendering a marker in its place.

        This is for templates that write a turn differently once another follows it.
        """
        messages = [*self._messages]
        messages[number] = messages[number] | {"content": _STAND_IN}
        before, found, after = self._render(messages).partition(_STAND_IN)
        start = next((at for at, pair in enumerate(zip(before, self.text, strict=False)) if len(set(pair)) > 1), None)
        if not found or not self.text.endswith(after):
            raise UserError(
                f"{self._example.where}: message {number + 1} cannot be found in what the chat template writes. "
                "Give a template that marks the assistant's turns with {% generation %} as data.chat_template."
            )
        start, stop = len(before) if start is None else start, len(self.text) - len(after)
        marks = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        ends = [(after.index(mark), len(mark)) for mark in marks if mark in after]
        gap, size = min(ends, default=(0, 0))
        is_its_end = not after[:gap].strip() or "tool_calls" in messages[number]
        return start, stop + (gap + size if is_its_end else 0)
