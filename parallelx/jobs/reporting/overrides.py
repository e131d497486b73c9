"""What a job was given: the keys that tell it from other jobs, their values, and the command that repeats it."""

import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from parallelx.config.keys import PATH_KEYS
from parallelx.config.schema import Config
from parallelx.jobs.reporting import text
from parallelx.jobs.reporting.labels import JobLabels, has_run, setting, settings
from parallelx.result import Result
from parallelx.utils.redaction import REDACTED

# A job fills these in once it has opened its model, so one that ended earlier cannot be compared by them.
_FILLED_IN = (
    *("task.name", "task._target_", "task.batch_size", "task.seq_len", "data.shuffle"),
    *("model.weights", "model.architecture", "model.new_head", "model.config"),
)
_DEFAULTS = Result("error", config=Config().model_dump(mode="json"))


def swept_keys(results: Iterable[Result]) -> list[str]:
    """The keys for which these jobs' sweeps were given several values."""
    lists = [setting(result, "sweep.swept") for result in results]
    return list(dict.fromkeys(str(key) for keys in lists if isinstance(keys, list) for key in keys))


def differing_keys(results: Sequence[Result]) -> list[str]:
    """The keys that were swept, then any other in which the jobs differ, as those of separate commands may.

    A group such as `optimizer` stands for the keys that follow from its choice.
    """
    swept = swept_keys(results)
    configs = [all_settings(result) for result in results]
    keys = dict.fromkeys(key for config in configs for key in config)
    groups = dict.fromkeys(key.partition(".")[0] for key in keys if "." in key)
    differing = []
    for group in groups:
        # Where `parallel.data` is swept, the layout's name would only repeat it.
        has_swept_key = any(key.startswith(f"{group}.") for key in swept)
        if not has_swept_key and len({shown(value_of(result, group)) for result in results}) > 1:
            differing.append(group)
    chosen = {*swept, *differing}
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for result, config in zip(results, configs, strict=True):
        choices = {group: shown(value_of(result, group)) for group in groups if group in chosen}
        is_resolved = has_run(result) or result.succeeded
        for key in keys:
            if is_resolved or not key.startswith(_FILLED_IN):
                values[key, choices.get(key.partition(".")[0], "")].add(shown(config.get(key)))
    differing += [key for (key, _), found in values.items() if len(found) > 1]
    return list(dict.fromkeys(swept + differing))


def all_settings(result: Result) -> dict[str, Any]:
    """The job's settings by dotted key, at any depth. A key that its release did not have is at its default."""
    return _flattened(settings(_DEFAULTS) | settings(result))


def _flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def value_of(result: Result, key: str) -> Any:
    """The job's value for a key, or its choice for a group such as `optimizer` or `experiment`."""
    name = key.partition(".")[0]
    value = setting(result, key)
    if "." in key or (name in result.config and not isinstance(value, dict)):
        return value
    if (choice := given(result.command).get(key)) is not None:
        return choice
    if key == "parallel":
        return JobLabels.of(result).layout
    return setting(result, f"{key}.name") or setting(_DEFAULTS, f"{key}.name")


def given(command: Iterable[str]) -> dict[str, str]:
    """The text of each override in `command`, by its key."""
    overrides = (argument.lstrip("+").partition("=") for argument in command)
    return {key: value for key, _, value in overrides}


def shown(value: Any) -> str:
    """A value as an override would spell it."""
    return text.one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))


def described(result: Result, keys: Iterable[str]) -> str:
    return " ".join(f"{text.one_line(key)}={shown(value_of(result, key))}" for key in keys)


def command_line(result: Result) -> str:
    """The command that runs the job again, for a shell. Empty if its release did not record one."""
    return " ".join(map(_shell_word, ["parallelx", *result.command])) if result.command else ""


def repeat_hint(result: Result) -> str:
    """What the user must do before the job's command will run; empty if nothing."""
    if any(REDACTED in argument for argument in result.command):
        return f"Put your secret in the place of {REDACTED}."
    return ""


def _shell_word(argument: str) -> str:
    """Quote an argument. A control character is spelled out in $'...', since a report would not show it."""
    key, _, value = argument.partition("=")
    if key in PATH_KEYS and re.fullmatch(r"'(?!null')[\w./-]+'", value, re.IGNORECASE):
        # parallelx added these quotes, and does so again where Hydra needs them.
        argument = f"{key}={value[1:-1]}"
    if text.one_line(argument) == argument:
        return shlex.quote(argument)
    escaped = re.sub(rb"[^ -~]|['\\]", lambda found: b"\\x%02x" % found[0][0], os.fsencode(argument))
    return f"$'{escaped.decode()}'"
