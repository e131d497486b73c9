"""Reads messages, tool calls and tools as OpenAI, ShareGPT and `datasets` store them, into transformers' form."""

import json
import re
from typing import Any

from parallelx.data.fields import BadRow, field_text, has_surrogate, is_learned, type_name

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "environment"], "tool"),
}
# The text of such a turn is the assistant's call, as JSON.
_CALL_ROLES = ("function_call", "tool_call")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
# Texts that only some templates read.
OTHER_TEXT_FIELDS = ("function_calls", "tool_plan", "functions")
_MAX_DEPTH = 50


def read_messages(stored: Any, name: str) -> list[tuple[Message, bool | None]]:
    """Each message, and what its own fields say of learning it."""
    turns = _objects(stored, name, 'a list of messages: [{"role": "user", "content": "..."}, ...]')
    messages: list[tuple[Message, bool | None]] = []
    for number, turn in enumerate(turns, 1):
        where = f"message {number}"
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in turn.items() if value is not None}
        role = str(message.get("role")).strip().lower()
        if role not in _ROLES and role not in _CALL_ROLES:
            raise BadRow(f"{where} has the role {message.get('role')!r:.60}. Use system, user, assistant or tool")
        message["role"] = _ROLES.get(role, "assistant")
        learned = is_learned(message, where)
        if learned and message["role"] != "assistant":
            raise BadRow(f"{where} is marked to be learned, but only the assistant's turns are. Remove the mark")
        message.pop("weight", None)
        if role in _CALL_ROLES:
            message |= _call_turn(message.get("content"), where)
        _read_calls(message, where)
        _read_content(message, where)
        previous, previous_learned = messages[-1] if messages else ({}, None)
        is_same_turn = previous.get("role") == "assistant" and learned == previous_learned and not message["content"]
        if role in _CALL_ROLES and is_same_turn and "reasoning_content" not in message:
            previous.setdefault("tool_calls", []).extend(message.get("tool_calls", []))
        else:
            messages.append((message, learned))
    return messages


def read_tools(stored: Any, name: str) -> list[dict[str, Any]]:
    tools = _objects(stored, name, "a list of tools, each a JSON schema")
    for tool in tools:
        if "function" in tool:
            tool["function"] = read_object(tool["function"], f"a function in {name}")
        schema = tool.get("function", tool)
        if isinstance(schema.get("parameters"), str):
            schema["parameters"] = read_object(schema["parameters"], f"'parameters' in {name}")
    return tools


def read_object(stored: Any, name: str) -> dict[str, Any]:
    value = {} if stored is None or stored == "" else parsed(stored, name)
    if not isinstance(value, dict):
        raise BadRow(f'{name} is {type_name(value)}. Make it an object: {{"name": "value"}}')
    return value


def parsed(stored: Any, name: str) -> Any:
    """The value, parsed as JSON if it is text. That is how a CSV cell, and OpenAI's `arguments`, hold a structure."""
    if not isinstance(stored, str):
        return stored
    try:
        value = json.loads(stored, strict=False)
    except RecursionError:
        raise BadRow(f"{name} nests too deeply. Remove the row") from None
    except ValueError as error:
        raise BadRow(f"{name} is text that is not JSON ({error}). Fix it") from None
    return plain(value, name)


def plain(value: Any, name: str, *, drops_nulls: bool = False, depth: int = 0) -> Any:
    """A copy of the value, checked to be JSON that a template and a tokenizer can take."""
    if depth > _MAX_DEPTH:
        raise BadRow(f"{name} nests too deeply. Remove the row")
    # Arrow gives a map as a list of pairs.
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        kept = {plain(key, name): item for key, item in value.items() if item is not None or not drops_nulls}
        return {key: plain(item, name, drops_nulls=drops_nulls, depth=depth + 1) for key, item in kept.items()}
    if isinstance(value, list):
        return [plain(item, name, drops_nulls=drops_nulls, depth=depth + 1) for item in value]
    if isinstance(value, str) and has_surrogate(value):
        raise BadRow(f"{name} holds half of a \\u surrogate pair. Complete or remove the escape")
    return value


def _objects(stored: Any, name: str, wanted: str) -> list[dict[str, Any]]:
    """A list of objects. It, or each of them, may be JSON text; and `datasets` may store it as one list a key."""
    if (value := parsed(stored, name)) is None:
        return []
    if isinstance(value, dict):
        columns = value.values()
        is_transposed = all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1
        value = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)] if is_transposed else [value]
    if isinstance(value, list):
        value = [parsed(item, name) if isinstance(item, str) and item.startswith("{") else item for item in value]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow(f"{name} must be {wanted}")
    return value


def _call_turn(stored: Any, where: str) -> Message:
    """ShareGPT's `function_call` turn: one call or a list of them, perhaps after reasoning."""
    reasoning = re.match(r"\s*<think>.*?</think>\s*", stored, re.DOTALL) if isinstance(stored, str) else None
    calls = stored[reasoning.end() :] if reasoning else stored
    if not calls:
        raise BadRow(f'{where} is marked as a tool call, but is empty. Give it as {{"name": ..., "arguments": ...}}')
    return {"content": reasoning[0] if reasoning else "", "tool_calls": calls}


def _read_calls(message: Message, where: str) -> None:
    calls = []
    for field in ("tool_calls", "function_call"):
        if stored := message.get(field):
            wanted = 'a list of calls: [{"function": {"name": ..., "arguments": ...}}]'
            calls += [_call(call, where) for call in _objects(stored, f"the tool call of {where}", wanted)]
    message.pop("function_call", None)
    if not calls:
        # Some templates take any message with this key for a call.
        message.pop("tool_calls", None)
        return
    if message["role"] != "assistant":
        raise BadRow(f"{where} has tool calls, but is not the assistant's. Give it the role assistant")
    message["tool_calls"] = calls


def _call(stored: dict[str, Any], where: str) -> dict[str, Any]:
    call = {key: value for key, value in stored.items() if value is not None}
    if "function" not in call:
        call_id = {"id": call.pop("id")} if "id" in call else {}
        call = {"type": "function", **call_id, "function": call}
    function = read_object(call["function"], f"a tool call of {where}")
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow(f"a tool call of {where} has no 'name'. Name its function")
    given = [key for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None]
    if not given and (unknown := [key for key in function if key not in ("name", "type", "arguments")]):
        raise BadRow(
            f"a tool call of {where} has {unknown[0]!r}, but no 'arguments'. Put its arguments under that name"
        )
    arguments = read_object(function[given[0]] if given else None, f"'arguments' in a tool call of {where}")
    try:
        json.dumps(arguments)
    except TypeError as error:
        raise BadRow(f"a tool call of {where} is not JSON ({error}). Store its arguments as JSON text") from None
    return call | {"function": {"name": function["name"], "arguments": arguments}}


def _read_content(message: Message, where: str) -> None:
    """Leave the message's text in `content`, and its reasoning in `reasoning_content`."""
    if media := next((field for field in MEDIA_FIELDS if message.get(field)), None):
        raise BadRow(f"{where} has {media!r}, and data=chat reads only text. Remove it")
    if message.get("tool_responses"):
        raise BadRow(f"{where} has 'tool_responses'. Give each as a message of its own, with the role tool")
    if message.get("channel") == "analysis":
        raise BadRow(f"{where} is reasoning, by its 'channel'. Give it as the 'thinking' of the message that follows")
    fix = f"Fix {where}"
    content = message.get("content")
    thoughts = [field_text(message, field, fix) for field in _REASONING_FIELDS if message.get(field)]
    if message["role"] in ("tool", "ipython") and content is not None and not _is_text(content):
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        message["content"], thought = _joined_parts(content, where)
        if thought:
            thoughts.append(thought)
    if message.get("refusal") and isinstance(message["refusal"], str):
        message["content"] = "\n\n".join(filter(None, [message.get("content"), message.pop("refusal")]))
    other_texts = [field_text(message, field, fix) for field in OTHER_TEXT_FIELDS if message.get(field)]
    if thoughts or other_texts or "tool_calls" in message:
        message.setdefault("content", "")
    field_text(message, "content", fix)
    if len(set(thoughts)) > 1:
        raise BadRow(f"{where} has two different texts as its reasoning. Keep one, in 'reasoning_content'")
    for field in _REASONING_FIELDS[1:]:
        message.pop(field, None)
    if thoughts:
        message["reasoning_content"] = thoughts[0]


def _is_text(content: Any) -> bool:
    """Whether a tool's result is a text or a list of parts, and not data of the tool's own."""
    if not isinstance(content, list):
        return isinstance(content, str)
    kinds = (*_TEXT_PARTS, *MEDIA_FIELDS, "image_url")
    return any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _joined_parts(parts: list[Any], where: str) -> tuple[str, str]:
    """The text and the reasoning of content that is given as a list of parts."""
    texts, thoughts = list[str](), list[str]()
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
            continue
        kind = (part.get("type") or "text") if isinstance(part, dict) else type_name(part)
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            raise BadRow(
                f"{where} has a part that is not text ({kind!r:.60}), and data=chat reads only text. Remove it, or "
                "give a call under 'tool_calls' and its result as a message with the role tool"
            )
        if is_learned(part, f"a part of {where}") is False:
            raise BadRow(f"a part of {where} is marked not to be learned. Mark the whole message, or none of it")
        field = next((field for field in (kind, "text", "value", "content") if part.get(field) is not None), "text")
        (thoughts if kind in _REASONING_PARTS else texts).append(field_text(part, field, f"Fix {where}"))
    return "".join(texts), "".join(thoughts)
