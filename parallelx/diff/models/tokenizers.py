"""Compares two models' tokenizers and chat templates by what they do, since their files have many layouts."""

import copy
import json
from typing import Any

import jinja2

from parallelx.data.tokenizer_differences import (
    are_identical,
    encoding_difference,
    template_differences,
    vocabulary_difference,
)
from parallelx.diff.findings import Differences, both
from parallelx.diff.model import NamedModel
from parallelx.models.stored import damaged

_PROCESSORS_TEMPLATE = "chat_template.json"
_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_WITHOUT_EFFECT = ("whitespace", "comment", "_begin", "_end")
_OF_BATCHES = ("padding_side", "truncation_side", "model_max_length", "model_input_names")


def compare_tokenizers(a: NamedModel, b: NamedModel, texts: list[str], found: Differences) -> None:
    one, other = a.tokenizer, b.tokenizer
    if one is None or other is None:
        lacking = a if one is None else b
        if one is not other and lacking.spec.folder_with("tokenizer_config.json"):
            found.differ("tokenizer", "its files", f"{lacking.label} has a tokenizer_config.json, and no vocabulary")
        elif one is not other:
            found.note(f"{lacking.label} has no tokenizer, so none was compared.")
        return
    places = []
    if seen := vocabulary_difference(one, other):
        places.append(("its vocabulary", seen))
    for key in _SETTINGS + _OF_BATCHES:
        values = [getattr(each, key, None) for each in (one, other)]
        if key == "pad_token" and values.count(None) == 1:
            found.note(f"{'AB'[values.index(None)]}'s tokenizer has no pad token, so it refuses to pad a batch.")
        elif values[0] != values[1]:
            places.append((key, both(*values)))
    if not places and not are_identical(one, other) and (seen := encoding_difference(one, other, texts)):
        places.append(("its encoding", seen))
    if places:
        found.differ_first("tokenizer", places)
    else:
        found.same("tokenizer", f"{len(one)} tokens")
    _compare_templates(one, other, found)
    if any(each.spec.folder_with(_PROCESSORS_TEMPLATE) for each in (a, b)):
        _compare_templates(_as_in_processor(a), _as_in_processor(b), found)


def _as_in_processor(model: NamedModel) -> Any:
    """The tokenizer with the template that older processors keep in a file of their own."""
    tokenizer: Any = copy.copy(model.tokenizer)
    if folder := model.spec.folder_with(_PROCESSORS_TEMPLATE):
        try:
            tokenizer.chat_template = json.loads((folder / _PROCESSORS_TEMPLATE).read_bytes())["chat_template"]
        except (ValueError, TypeError, KeyError) as error:
            raise damaged(folder / _PROCESSORS_TEMPLATE, error) from error
    return tokenizer


def _compare_templates(one: Any, other: Any, found: Differences) -> None:
    sources = [each.chat_template for each in (one, other)]
    if not any(sources):
        return
    if not all(sources):
        return found.differ("chat template", "its source", f"only {'A' if sources[0] else 'B'} has one")
    if seen := next(template_differences(one, other), None):
        return found.differ("chat template", "its output", seen)
    found.same("chat template", None)
    if _parsed(sources[0]) != _parsed(sources[1]):
        found.gaps.append("The chat templates' code differs, though they agree on the few conversations tried.")


def _parsed(source: str | dict[str, str]) -> dict[str, list[str]]:
    """Each template's tokens, without its comments and the spaces that change nothing."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    templates = source if isinstance(source, dict) else {"default": source}

    def tokens(template: str) -> list[str]:
        lexed = environment.lex(template)
        return [text for _, kind, text in lexed if text and not kind.endswith(_WITHOUT_EFFECT)]

    return {name: tokens(template) for name, template in templates.items()}
