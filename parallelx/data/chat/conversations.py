"""Reads a conversation from a row, in any of the shapes that people keep."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from parallelx.data.chat.messages import MEDIA_FIELDS, Message, parsed, plain, read_messages, read_object, read_tools
from parallelx.data.fields import BadRow, field_text, refuse_training_marks

_CONVERSATIONS = ("messages", "conversations", "conversation")
_EXCHANGES = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response"))
# More of the prompt, in Alpaca's and Dolly's rows.
_PASSAGES = ("input", "context")
_SYSTEM_PROMPTS = ("system", "system_prompt")
CONVERSATION_COLUMNS = (
    *_CONVERSATIONS,
    *(name for pair in _EXCHANGES for name in pair),
    *_PASSAGES,
    *_SYSTEM_PROMPTS,
    *("history", "tools", "functions", "documents", "chat_template_kwargs", "reasoning_content"),
)

# A message, and whether it is to be learned. None leaves that to its role.
_Turn = tuple[Message, bool | None]


@dataclass
class Conversation:
    """Messages in transformers' form, up to the last one to learn."""

    messages: list[Message] = field(default_factory=list)
    # The indices of the assistant's messages that are learned.
    learned: list[int] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    # Further arguments of the chat template.
    options: dict[str, Any] = field(default_factory=dict)
    # It was a prompt and a completion, which a model without a chat template reads joined.
    is_exchange: bool = False
    # They are joined even if the model has one, as TRL joins a preference's texts.
    is_text: bool = False

    def identity(self) -> list[Any]:
        """What the checksum of a checkpoint's rows covers."""
        identity = [self.messages, self.learned, self.tools]
        return [*identity, self.options] if self.options else identity


def is_conversation(values: dict[str, Any]) -> bool:
    return any(name in values for name in (*_CONVERSATIONS, *(prompt for prompt, _ in _EXCHANGES)))


def read_conversation(row: dict[str, Any], *, from_table: bool = False) -> Conversation:
    """Raises BadRow. A row `from_table` comes from Arrow, where a null stands for a key that only other rows have."""
    drops_nulls = from_table or _is_null_filled(row)
    values = {
        name: plain(row[name], f"field {name!r}", drops_nulls=drops_nulls)
        for name in CONVERSATION_COLUMNS
        if row.get(name) is not None
    }
    if media := next((name for name in MEDIA_FIELDS if row.get(name)), None):
        raise BadRow(f"the conversation has an image or audio ({media!r}), and data=chat reads only text. Remove it")
    # Some data sets of preferences also hold the chosen answer as an ordinary conversation.
    is_chosen = row.get("chosen") and row["chosen"] in [row.get(name) for name in (*_CONVERSATIONS, "completion")]
    refuse_training_marks(row, besides=["chosen", "rejected"] if is_chosen else [], judges_answer=True)

    column = next((name for name in _CONVERSATIONS if values.get(name, "") != ""), None)
    exchange = next((pair for pair in _EXCHANGES if set(pair) <= values.keys()), None)
    if column:
        turns = _whole_conversation(values, column)
    elif exchange:
        turns = _history(values) + _exchange(values, *exchange)
    else:
        present = ", ".join([repr(name) for name in row if row[name] is not None][:20]) or "none"
        raise BadRow(f"it has no 'messages', 'conversations', or 'prompt' and 'completion'. Its fields are: {present}")
    turns = _system_prompt(values, turns) + turns
    learned = [
        at for at, (message, learns) in enumerate(turns) if message["role"] == "assistant" and learns is not False
    ]
    if not learned:
        raise BadRow("the conversation has no turn of the assistant to learn from. Add one, or remove the row")

    options = read_object(values.get("chat_template_kwargs"), "field 'chat_template_kwargs'")
    if _are_documents(documents := values.get("documents") or options.pop("documents", None)):
        options["documents"] = documents
    tools = _tools(values, options.pop("tools", None))
    # No target sees what follows the last one. It would only make a template cut that turn's reasoning.
    messages = [message for message, _ in turns[: learned[-1] + 1]]
    is_exchange = not column and exchange is not None and isinstance(values[exchange[0]], str)
    return Conversation(messages, learned, tools, options, is_exchange)


def with_linked_calls(conversation: Conversation) -> Conversation:
    """The conversation with all that OpenAI's form has, for templates that insist on it.

    Each call has an id, each result has its call's id and name, and each tool is wrapped as a function.
    """
    messages = []
    unanswered: list[dict[str, Any]] = []
    numbers = itertools.count(1)
    for message in conversation.messages:
        if "tool_calls" in message:
            # Mistral's templates want nine letters or digits.
            calls = [{"id": f"call{next(numbers):05}"} | call for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
            unanswered = list(calls)
        elif message["role"] in ("tool", "ipython") and unanswered:
            call = next((call for call in unanswered if call["id"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        messages.append(message)
    return replace(conversation, messages=messages, tools=conversation.tools and [*map(_wrapped, conversation.tools)])


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool


def _are_documents(value: Any) -> bool:
    """Whether a value is what transformers calls documents, and not a row's note of its sources."""
    return bool(value) and isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value)


def _is_null_filled(row: dict[str, Any]) -> bool:
    """Whether the row was exported from a table, which gives even the user's messages a null for `tool_calls`."""
    for name in (*_CONVERSATIONS, "prompt"):
        first = row[name][0] if isinstance(row.get(name), list) and row[name] else None
        if isinstance(first, dict) and first.get("tool_calls", "") is None:
            return True
    return False


def _whole_conversation(values: dict[str, Any], column: str) -> list[_Turn]:
    turns = read_messages(values[column], f"field {column!r}")
    answer = next((answer for _, answer in _EXCHANGES if values.get(answer)), None)
    if answer and turns and turns[-1][0]["role"] != "assistant":
        raise BadRow(
            f"{column!r} ends without an answer, and {answer!r} would not be learned. Add it as the last message, "
            "or name the fields 'prompt' and 'completion'"
        )
    return turns


def _exchange(values: dict[str, Any], question: str, answer: str) -> list[_Turn]:
    """A prompt, of which nothing is learned unless it is marked so, and its completion."""
    prompt = [(message, bool(learns)) for message, learns in _turns(values, question, "user")]
    passages = [field_text(values, name) for name in _PASSAGES if values.get(name) not in (None, "", [], {})]
    if passages and prompt:
        last = prompt[-1][0]
        last["content"] = "\n\n".join([last["content"], *passages])
    completion = _turns(values, answer, "assistant")
    if values.get("reasoning_content") and completion:
        completion[0][0].setdefault("reasoning_content", field_text(values, "reasoning_content"))
    return [*prompt, *completion]


def _turns(values: dict[str, Any], column: str, role: str) -> list[_Turn]:
    if isinstance(values[column], list | dict):
        return read_messages(values[column], f"field {column!r}")
    return [({"role": role, "content": field_text(values, column)}, None)]


def _history(values: dict[str, Any]) -> list[_Turn]:
    """Alpaca's earlier exchanges."""
    pairs = parsed(values.get("history") or [], "field 'history'")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("'history' must be a list of pairs, each a question and its answer. Fix the row")
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    return read_messages(messages, "field 'history'")


def _system_prompt(values: dict[str, Any], turns: list[_Turn]) -> list[_Turn]:
    """The system prompt of a column, unless the messages hold it already."""
    column = next((name for name in _SYSTEM_PROMPTS if values.get(name)), None)
    if column is None:
        return []
    text = field_text(values, column)
    given = [message["content"] for message, _ in turns if message["role"] == "system"]
    if given and not any(text.strip() in content for content in given):
        raise BadRow(f"field {column!r} and the messages give two different system prompts. Keep one")
    return [] if given else [({"role": "system", "content": text}, None)]


def _tools(values: dict[str, Any], in_options: Any) -> list[dict[str, Any]] | None:
    tools = read_tools(values.get("tools") or in_options or [], "field 'tools'")
    # OpenAI's older name for them.
    functions = read_tools(values.get("functions") or [], "field 'functions'")
    tools += map(_wrapped, functions)
    return tools or None
