"""Reads a row of preferences: a chosen and a rejected answer to one prompt, as texts or as messages."""

import dataclasses
import itertools
from typing import Any

from parallelx.data.chat.conversations import CONVERSATION_COLUMNS, Conversation, read_conversation
from parallelx.data.chat.messages import plain
from parallelx.data.fields import BadRow, field_value, refuse_training_marks

ANSWERS = ("chosen", "rejected")
_PROMPTS = ("prompt", "question", "instruction")
# What both conversations get of the row.
_SHARED = ("system", "system_prompt", "input", "context", "history", "tools", "documents", "chat_template_kwargs")
PREFERENCE_COLUMNS = (*ANSWERS, *_PROMPTS, *CONVERSATION_COLUMNS)


def read_preference(row: dict[str, Any], *, from_table: bool = False) -> tuple[Conversation, Conversation]:
    """The chosen conversation and the rejected one. Raises BadRow."""
    answers = [field_value(row, name, "Give each row a 'chosen' and a 'rejected' answer") for name in ANSWERS]
    refuse_training_marks(row, besides=ANSWERS, judges_answer=True)
    for name, answer in zip(ANSWERS, answers, strict=True):
        if not isinstance(answer, str | list | dict) or not (answer.strip() if isinstance(answer, str) else answer):
            raise BadRow(f"field {name!r} is {answer!r:.40}. Give it a text or messages, or remove the row")
    prompt = next((row[name] for name in _PROMPTS if row.get(name)), None)
    shared = {name: row[name] for name in _SHARED if row.get(name)}
    if isinstance(answers[0], str) != isinstance(answers[1], str):
        raise BadRow("one of 'chosen' and 'rejected' is a text, and the other messages. Give both in one form")
    if not isinstance(answers[0], str):
        answers = [_messages(name, each, from_table) for name, each in zip(ANSWERS, answers, strict=True)]
    if answers[0] == answers[1]:
        raise BadRow("'chosen' and 'rejected' are the same, so there is nothing to prefer. Remove the row")
    if isinstance(answers[0], list) and answers[0][0] == answers[1][0]:
        prompt, answers = _beside(prompt, *_without_common_start(answers))
    elif prompt is None:
        prompt, answers = _prompt_elsewhere(row, answers)
    is_text = isinstance(prompt, str) and isinstance(answers[0], str) and shared.keys() <= {"input", "context"}
    rows = (shared | {"prompt": prompt, "completion": answer} for answer in answers)
    chosen, rejected = (read_conversation(each, from_table=from_table) for each in rows)
    return dataclasses.replace(chosen, is_text=is_text), dataclasses.replace(rejected, is_text=is_text)


def _messages(name: str, value: Any, from_table: bool) -> list[Any]:
    messages = plain(value, f"field {name!r}", drops_nulls=from_table)
    return messages if isinstance(messages, list) else [messages]


def _without_common_start(answers: list[Any]) -> tuple[Any, list[Any]]:
    """The start that both have, and the rest of each, which is never empty."""
    pairs = zip(answers[0][:-1], answers[1][:-1], strict=False)
    length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    if isinstance(answers[0], str):
        # A word goes to the answers whole, with the space before it.
        length = max(0, *map(answers[0][:length].rfind, " \n"))
    return answers[0][:length], [each[length:] for each in answers]


def _beside(prompt: Any, common: list[Any], answers: list[Any]) -> tuple[Any, list[Any]]:
    """Both answers begin with the same messages. A prompt either precedes those, or repeats one of them."""
    if isinstance(prompt, list):
        return (common if common[: len(prompt)] == prompt else prompt + common), answers
    texts = [str(value).strip() for each in common if isinstance(each, dict) for value in each.values()]
    if prompt is not None and str(prompt).strip() not in texts:
        raise BadRow("'chosen' and 'rejected' are whole conversations, and the prompt is not in them. Remove it")
    return common, answers


def _prompt_elsewhere(row: dict[str, Any], answers: list[Any]) -> tuple[Any, list[Any]]:
    """The row's conversation so far, or the text that both answers begin with."""
    if messages := next((row[name] for name in ("messages", "conversations") if row.get(name)), None):
        return messages, answers
    common, answers = _without_common_start(answers)
    if not common:
        raise BadRow("it has no 'prompt', and 'chosen' and 'rejected' do not begin with the same one. Add it")
    return common, answers
