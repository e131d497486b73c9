"""Reads a row of preferences: a chosen and a rejected answer to one prompt, as texts or as messages."""

import dataclasses
import itertools
import re
from typing import Any

from parallelx.data.chat.conversations import CONVERSATION_COLUMNS, Conversation, read_conversation
from parallelx.data.chat.messages import parsed, plain, read_messages
from parallelx.data.fields import BadRow, field_value, refuse_training_marks

ANSWERS = ("chosen", "rejected")
# `input` is the prompt only where there is no other.
_PROMPTS = ("prompt", "question", "instruction", "query", "input")
_PASSAGES = ("input", "context")
_FOR_A_TEMPLATE = ("system", "system_prompt", "history", "tools", "documents", "chat_template_kwargs")
PREFERENCE_COLUMNS = (*ANSWERS, *_PROMPTS, *CONVERSATION_COLUMNS)
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
# Such as an id, or the name of a source.
_LABEL = re.compile(r"[\w./:-]*")


def read_preference(row: dict[str, Any], *, from_table: bool = False) -> tuple[Conversation, Conversation]:
    """The chosen conversation and the rejected one. Raises BadRow."""
    row = row | {name: parsed(row[name], f"field {name!r}") for name in ("prompt", *ANSWERS) if _is_json(row.get(name))}
    answers = _answers(row, from_table)
    column = next((name for name in _PROMPTS if row.get(name)), None)
    prompt = row[column] if column else None
    if isinstance(answers[0], list) and answers[0][0] == answers[1][0]:
        prompt, answers = _beside(prompt, *_without_common_start(answers))
    elif prompt is None:
        prompt, answers = _prompt_elsewhere(row, answers)
    shared = {name: row[name] for name in (*_PASSAGES, *_FOR_A_TEMPLATE) if row.get(name) and name != column}
    # By the columns and not their values, so that all rows of a table are read alike.
    is_text = isinstance(prompt, str) and isinstance(answers[0], str) and row.keys().isdisjoint(_FOR_A_TEMPLATE)
    rows = (shared | {"prompt": prompt, "completion": answer} for answer in answers)
    chosen, rejected = (read_conversation(each, from_table=from_table) for each in rows)
    _refuse_unless_comparable(chosen, rejected)
    return dataclasses.replace(chosen, is_text=is_text), dataclasses.replace(rejected, is_text=is_text)


def _is_json(value: Any) -> bool:
    return isinstance(value, str) and bool(_MESSAGES_IN_A_CELL.match(value))


def _answers(row: dict[str, Any], from_table: bool) -> list[Any]:
    """Two texts, or two lists of messages."""
    answers = [field_value(row, name, "Give each row a 'chosen' and a 'rejected' answer") for name in ANSWERS]
    refuse_training_marks(row, besides=ANSWERS, judges_answer=True)
    for name, answer in zip(ANSWERS, answers, strict=True):
        if not isinstance(answer, str | list | dict) or not (answer.strip() if isinstance(answer, str) else answer):
            raise BadRow(f"field {name!r} is {answer!r:.40}. Give it a text or messages, or remove the row")
    if isinstance(answers[0], str) != isinstance(answers[1], str):
        raise BadRow("one of 'chosen' and 'rejected' is a text, and the other messages. Give both in one form")
    if not isinstance(answers[0], str):
        answers = [_messages(name, each, from_table) for name, each in zip(ANSWERS, answers, strict=True)]
    if answers[0] == answers[1]:
        raise BadRow("'chosen' and 'rejected' are the same, so there is nothing to prefer. Remove the row")
    return answers


def _refuse_unless_comparable(chosen: Conversation, rejected: Conversation) -> None:
    if chosen.messages[: chosen.learned[0]] != rejected.messages[: rejected.learned[0]]:
        raise BadRow("'chosen' and 'rejected' answer different prompts. Give them the same one")
    for name, each in zip(ANSWERS, (chosen, rejected), strict=True):
        if not any(value for key, value in each.messages[-1].items() if key != "role"):
            raise BadRow(f"the answer in {name!r} is empty. Fill it in, or remove the row")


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
        if prompt[-len(common) :] == common:
            return prompt, answers
        return (common if common[: len(prompt)] == prompt else prompt + common), answers
    texts = [str(value).strip() for each in common if isinstance(each, dict) for value in each.values()]
    if prompt is not None and str(prompt).strip() not in texts:
        raise BadRow(
            "'chosen' and 'rejected' are whole conversations, and the prompt is not in them. Remove the prompt"
        )
    return common, answers


def _prompt_elsewhere(row: dict[str, Any], answers: list[Any]) -> tuple[Any, list[Any]]:
    """The row's conversation so far, or the text that both answers begin with."""
    if column := next((name for name in ("messages", "conversations") if row.get(name)), None):
        messages = _messages(column, parsed(row[column], f"field {column!r}"), from_table=True)
        if read_messages(messages, f"field {column!r}")[-1][0]["role"] == "assistant":
            raise BadRow(f"{column!r} ends with an answer. Remove that, or give the question as 'prompt'")
        return messages, answers
    common, answers = _without_common_start(answers)
    if not common:
        raise BadRow("it has no 'prompt', and 'chosen' and 'rejected' do not begin with the same one. Add it")
    # Two answers often begin with the same words, which are then no prompt.
    for name, value in row.items():
        is_text = isinstance(value, str) and not _LABEL.fullmatch(value)
        if name in _PROMPTS or (is_text and name not in (*ANSWERS, *_FOR_A_TEMPLATE)):
            raise BadRow(
                f"it has no 'prompt'. If field {name!r} is the prompt, fill it in or rename it to 'prompt'; otherwise "
                "remove that field"
            )
    return common, answers
