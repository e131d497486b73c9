"""Rewrites overrides as users type them into those that Hydra takes."""

import os
import re
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from parallelx.config.keys import PATH_KEYS, all_keys
from parallelx.config.presets import CONF

_OPEN_SECTIONS = ("model.config.", "model.dimensions.", "task.options.", "optimizer.", "data.tokenizer.")
_PATHS = PATH_KEYS | {"hydra.run.dir", "hydra.sweep.dir"}
_LISTS = {"task.prompts", "data.labels", "wandb.tags", "adapter.targets"}
_TEXTS = {key.name for key in all_keys() if key.annotation in (str, str | None)} | _PATHS | _LISTS
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")
# Between commas: a quoted text, or a bare one without the spaces around it. An interpolation may have commas.
_ITEM = re.compile(rf"({_QUOTED.pattern})\s*(?=,|$)|" + r"(?=[^,\s])((?:\$\{[^}]*\}|[^,])+)")
# One list, or a sweep over several. Brackets within them are in quotes.
_IN_BRACKETS = re.compile(r"\[[^\[\]]*\](\s*,\s*\[[^\[\]]*\])*")
_FUNCTION = re.compile(r"(choice|range|glob|sort|shuffle|tag|str)\(")


def lenient(overrides: list[str]) -> list[str]:
    """Rewrite each override so that Hydra takes it as the user meant it.

    Hydra insists on + for a new key and refuses it for a known one, where users cannot know which is right.
    It also reads `1.10` as a number, and refuses accents, brackets and `~` outside quotes.
    """
    rewritten = []
    for override in overrides:
        bare = override.lstrip("+")
        key, equals, value = bare.partition("=")
        if key == "model" and (models := _checkpoints(value)):
            rewritten += ["model=auto", f"model.name_or_path={','.join(models)}"]
        elif key in _TEXTS and equals:
            rewritten.append(override.removesuffix(value) + _as_typed(key, value))
        elif bare.startswith(_OPEN_SECTIONS):
            rewritten.append(f"++{bare}")
        else:
            rewritten.append(bare if key == "experiment" else override)
    return rewritten


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _as_typed(key: str, value: str) -> str:
    """Quote what Hydra would not read as text. What it does read as text keeps its meaning, sweeps included."""
    if key in _PATHS and _has_comma_on_disk(value):
        return quoted(os.path.expanduser(value))
    if _is_text(key, value) and not (key in _PATHS and "~" in value and not _FUNCTION.match(value)):
        return value

    def item(found: re.Match) -> str:
        text = str(_parsed(key, found[1]).value()) if found[1] else found[2].rstrip()
        if found[2] and (text == "null" or text.startswith('"')):
            # A quote that is not closed is left for Hydra to refuse.
            return text
        return quoted(os.path.expanduser(text) if key in _PATHS else text)

    if key in _LISTS and _IN_BRACKETS.fullmatch(_QUOTED.sub("''", value)):
        lists = re.split(r"\]\s*,\s*\[", value[1:-1])
        return ",".join(f"[{_ITEM.sub(item, each)}]" for each in lists)
    return _ITEM.sub(item, value)


def _has_comma_on_disk(path: str) -> bool:
    """Whether a comma in the path belongs to a file or folder that exists, and so does not divide a sweep."""
    if "," not in path:
        return False
    whole = Path(os.path.expanduser(path))
    return any("," in str(each) and os.path.exists(each) for each in (whole, *whole.parents))


def _parsed(key: str, value: str) -> Override:
    return OverridesParser.create().parse_overrides([f"{key}={value}"])[0]


def _is_text(key: str, value: str) -> bool:
    try:
        override = _parsed(key, value)
    except HydraException:
        return False
    if _FUNCTION.match(value):
        return True

    def is_text(item: object) -> bool:
        if isinstance(item, list):
            return key in _LISTS and all(map(is_text, item))
        return item is None or isinstance(item, str | QuotedString)

    return all(map(is_text, override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]))


def _checkpoints(value: str) -> list[str]:
    """The hub ids or folders in `model=value`, quoted for Hydra. Empty if it names presets."""
    value = value[1:-1] if value[:1] in "'\"" and value[:1] == value[-1:] else value
    names = list(map(os.path.expanduser, [value] if os.path.isdir(os.path.expanduser(value)) else value.split(",")))
    is_checkpoint = (
        "/" in name or (os.path.exists(Path(name, "config.json")) and not (CONF / "model" / f"{name}.yaml").exists())
        for name in names
    )
    return list(map(quoted, names)) if all(is_checkpoint) else []
