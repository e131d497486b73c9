"""Reads a row's fields. Those that say how to train, such as `weight` or `loss_mask`, are followed or refused."""

import math
import re
from collections.abc import Collection, Iterator
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_TRAINING = "(train|training|learn|loss)"
# True or 1 means "learn this".
_LEARNS = re.compile(
    rf"((do|is|has|should|compute|calculate|for|(use|used|include)_(for|in))_)?{_TRAINING}|trainable"
    r"|((sample|example|turn|token|message|train)_)?weights?|(\w+_)?loss_(masks?|weights?|scale)"
    r"|train_on(_turn|_message)?|(train|completion|assistant|response|label|target|action)s?_masks?"
)
# True or 1 means "leave this out".
_LEAVES_OUT = re.compile(
    rf"mask|(is_)?(masked|rejected)|ignore|skip|exclude|(no|do_not|dont|skip|ignore|exclude_from)_{_TRAINING}"
)
# These ask for other targets than the assistant's whole turns.
_OTHER_TARGETS = re.compile(
    r"train(ing)?_(details?|on_\w+)|roles_to_train|mask_history|(non_)?preferred_output"
    r"|(chosen|rejected)(_(response|messages|completion|answer|output))?"
)
# These may judge an answer, or be a topic or a score.
_VERDICTS = re.compile(r"label|kto_tag|reward|advantage|(is_)?(correct|good|desirable|preferred|accepted|chosen)")
_BAD = ("bad", "wrong", "incorrect", "rejected", "undesirable")
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


class BadRow(Exception):
    """What is wrong with a row, and the fix. The reader adds the file and the line."""


def field_value(values: dict[str, Any], column: str, fix: str) -> Any:
    if column not in values:
        present = ", ".join(map(repr, list(values)[:20])) or "none"
        raise BadRow(f"no field {column!r}. The row's fields are: {present}. {fix}")
    return values[column]


def field_text(values: dict[str, Any], column: str, fix: str = "Fix the row") -> str:
    text = field_value(values, column, fix)
    if not isinstance(text, str):
        raise BadRow(f"field {column!r} is {type_name(text)}, not a string. {fix}")
    if has_surrogate(text):
        raise BadRow(f"field {column!r} holds half of a \\u surrogate pair. Complete or remove the escape")
    return text


def has_surrogate(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))


def type_name(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def is_learned(message: dict[str, Any], where: str) -> bool | None:
    """What a message's own fields say of learning it; None if they say nothing."""
    marks = []
    for name, learns in _marks(message, judges_answer=message.get("role") == "assistant"):
        if learns is None:
            raise BadRow(
                f"{where} has {name!r}: {message[name]!r:.60}, which is not supported: a turn is learned whole or not "
                "at all. Give it a 'weight' of 0 or 1 instead"
            )
        marks.append(learns)
    return all(marks) if marks else None


def refuse_training_marks(values: dict[str, Any], besides: Collection[str] = (), judges_answer: bool = False) -> None:
    """Refuse a row that asks for anything but to be learned as it stands. The columns `besides` are used otherwise.

    With `judges_answer`, the row holds an answer that a `label` may call bad. Beside a text, that is just its class.
    """
    others = {name: value for name, value in values.items() if name not in besides}
    for name, learns in _marks(others, judges_answer):
        field = f"field {name!r} is {values[name]!r:.60}"
        if learns is None:
            raise BadRow(
                f"{field}, which is not supported: fine-tuning weights every row equally, and reads no preferences or "
                "masks. Keep only what is to be learned, and remove or rename the field"
            )
        if not learns:
            raise BadRow(
                f"{field}, which marks the row as one not to learn. Remove such rows, or rename the field if it means "
                "something else"
            )


def _marks(values: dict[str, Any], judges_answer: bool) -> Iterator[tuple[str, bool | None]]:
    """Each field that speaks of training, and whether it asks to be learned. None if it asks for something else."""
    for name, value in values.items():
        if value is None or value in ("", []):
            continue
        key = re.sub(r"[\s-]", "_", str(name).lower())
        number = _number(value)
        is_mask = isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
        if _LEARNS.fullmatch(key):
            # A `loss` of 1.7 is a measurement, and a `weight` of "3 kg" is no loss weight.
            if number in (0, 1):
                yield name, number == 1
            elif is_mask or (number is not None and key != "loss"):
                yield name, None
        elif _LEAVES_OUT.fullmatch(key) and number in (0, 1):
            yield name, number == 0
        elif judges_answer and _VERDICTS.fullmatch(key) and (number is not None or key != "chosen"):
            # A "no" is the answer to a question, and not a verdict on it.
            text = str(value).strip().lower()
            if text in _BAD or (number is not None and number <= 0 and (key, text) != ("label", "no")):
                yield name, False
        elif _OTHER_TARGETS.fullmatch(key):
            if number != 0:
                yield name, None
        elif key in ("labels", "mask") and _are_token_labels(value, judges_answer):
            yield name, None


def _are_token_labels(value: Any, judges_answer: bool) -> bool:
    """Beside a text, a list of numbers may be its classes."""
    return isinstance(value, list) and isinstance(value[0], int) and (judges_answer or -100 in value)


def _number(value: Any) -> float | None:
    """A flag or a number, also as a CSV cell spells it."""
    if not isinstance(value, str | int | float):
        return None
    text = str(value).strip().lower()
    try:
        number = _FLAGS[text] if text in _FLAGS else float(text)
    except ValueError:
        return None
    return None if math.isnan(number) else number
