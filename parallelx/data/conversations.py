"""Reads a conversation from a row, in any of the shapes that people keep."""

import json
from dataclasses import dataclass, field
from typing import Any

from parallelx.data.fields import BadRow, field_text

_CONVERSATIONS = ("messages", "conversations", "conversation")
_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
# More of the prompt, in Alpaca's and Dolly's rows.
_PASSAGES = ("input", "context")
_ROLES = {"system": "system", "developer": "developer", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= {"assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool", "ipython": "ipython"}


CONVERSATION_COLUMNS = (
    *_CONVERSATIONS,
    *(name for pair in _EXCHANGES for name in pair),
    *_PASSAGES,
    "system",
    "history",
)


@dataclass
class Conversation:
    messages: list[dict[str, Any]] = field(default_factory=list)
    learned: list[int] = field(default_factory=list)
    tools: list[Any] | None = None
    is_exchange: bool = False

    def identity(self) -> list[Any]:
        return [self.messages, self.learned, self.tools]


def is_conversation(values: dict[str, Any]) -> bool:
    return any(name in values for name in (*_CONVERSATIONS, *(prompt for prompt, _ in _EXCHANGES)))


def read_conversation(values: dict[str, Any]) -> Conversation:
    example = Conversation()
    # A table gives every row all columns, and null for those that it lacks.
    values = {name: value for name, value in values.items() if value is not None}
    column = next((name for name in _CONVERSATIONS if values.get(name, "") != ""), None)
    exchange = next((pair for pair in _EXCHANGES if set(pair) <= values.keys()), None)
    if values.get("images") or values.get("image") or values.get("audio"):
        raise BadRow("the conversation has an image or a sound, and data=chat reads only text. Remove it")
    if column:
        prompt, rest = [], _messages(_unpacked(values, column))
    elif exchange:
        question, answer = exchange
        passages = [field_text(values, name) for name in _PASSAGES if values.get(name)]
        prompt, rest = _history(values) + _turns(values, question, "user"), _turns(values, answer, "assistant")
        if passages and prompt:
            prompt[-1]["content"] = "\n\n".join([prompt[-1]["content"], *passages])
        example.is_exchange = not isinstance(values[question], list)
    else:
        present = ", ".join(map(repr, list(values)[:20])) or "none"
        raise BadRow(f"it has no 'messages', 'conversations', or 'prompt' and 'completion'. Its fields are: {present}")
    if values.get("system") and not any(message["role"] == "system" for message in prompt + rest):
        prompt.insert(0, {"role": "system", "content": field_text(values, "system")})
    example.messages = prompt + rest
    for number, message in enumerate(example.messages):
        # OpenAI's files mark a turn that is only context with a weight of 0.
        if message.pop("weight", 1) != 0 and message["role"] == "assistant" and number >= len(prompt):
            example.learned.append(number)
    if not example.learned:
        raise BadRow("the conversation has no turn of the assistant to learn from. Add one, or remove the row")
    example.tools = _unpacked(values, "tools") if values.get("tools") else None
    return example


def _turns(values: dict[str, Any], column: str, role: str) -> list[dict[str, Any]]:
    if isinstance(values[column], list):
        return _messages(values[column])
    return [{"role": role, "content": field_text(values, column)}]


def _history(values: dict[str, Any]) -> list[dict[str, Any]]:
    """Alpaca's earlier exchanges."""
    pairs = _unpacked(values, "history") if values.get("history") else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("'history' must be a list of pairs, each a question and its answer. Fix the row")
    roles = ("user", "assistant")
    return _messages(
        [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    )


def _unpacked(values: dict[str, Any], column: str) -> Any:
    """The column's value, parsed as JSON if it is text, which is how a CSV cell holds a list."""
    try:
        return json.loads(values[column], strict=False) if isinstance(values[column], str) else values[column]
    except ValueError as error:
        raise BadRow(f"field {column!r} is text that is not JSON ({error}). It must be a list") from None


def _messages(turns: Any) -> list[dict[str, Any]]:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow('a conversation must be a list of messages: [{"role": "user", "content": "..."}, ...]')
    return [_message(turn, number) for number, turn in enumerate(turns, 1)]


def _message(turn: dict[str, Any], number: int) -> dict[str, Any]:
    message = {{"from": "role", "value": "content"}.get(key, key): v for key, v in turn.items() if v is not None}
    if (role := str(message.get("role")).strip().lower()) not in _ROLES:
        raise BadRow(f"message {number} has the role {message.get('role')!r}. Use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    if "tool_calls" in message:
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise BadRow(f"message {number} has a part that is not text, and data=chat reads only text. Remove it")
        message["content"] = "".join(field_text(part, "text") for part in parts)
    field_text(message, "content", f"Fix message {number}")
    return message
