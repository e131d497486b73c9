"""Compares the settings that change what two models compute or generate. Other keys may differ."""

import re
from typing import Any

from transformers import GenerationConfig

from parallelx.diff.findings import Differences, both, listed
from parallelx.diff.model import NamedModel
from parallelx.jobs.reporting.text import count
from parallelx.models.randomness import RATE
from parallelx.models.settings import BOOKKEEPING, as_json, differing, flattened, settings_with_effect

_FOR_TRAINING = re.compile(rf"{RATE.pattern}|_loss_|^output_router_logits|^problem_type")
# A model that generates takes these from its generation settings.
_TOKEN_IDS = re.compile(r"(^|\.)(bos|eos|pad)_token_id$")
_HOW_IT_GENERATES = re.compile(r"cache|compile|^output_|^return_dict|^low_memory|^prefill_|assistant|_lookbehind$")


def compare_settings(a: NamedModel, b: NamedModel, found: Differences) -> None:
    settings = [_settings(each) for each in (a, b)]
    if places := [(key, both(one, other)) for key, one, other in differing(*settings)]:
        found.differ_first("settings", places)
    else:
        found.same("settings", f"{count(len(settings[0]), 'setting')} with an effect")
    stored = [flattened(as_json(each.spec.config.to_dict())) for each in (a, b)]
    others = (key for key, _, _ in differing(*stored) if f"config.{key}" not in settings[0] | settings[1])
    shown = (key for key in others if key.rpartition(".")[2] not in BOOKKEEPING and "quantization_config" not in key)
    if keys := list(shown):
        found.note(f"The configs also differ in {listed(keys)}, which changes no output and no generated token.")


def _settings(named: NamedModel) -> dict[str, Any]:
    model = named.base.meta
    config = {key: value for key, value in settings_with_effect(model).items() if not _FOR_TRAINING.search(key)}
    # Classes of two model types that end alike, such as LlamaForCausalLM and MistralForCausalLM, may compute the same.
    head = re.sub(r".*(?=For[A-Z]|LMHead)|.*(?=Model$)", "", type(model).__name__)
    settings: dict[str, Any] = {"the model's head": head}
    if model.can_generate():
        config = {key: value for key, value in config.items() if not _TOKEN_IDS.search(key)}
        settings |= flattened(_generation_settings(named.meta.generation_config), "generation_config.")
    elif "Classification" in head or "Detection" in head:
        config |= flattened({"id2label": as_json(model.config.id2label)})
    if named.spec.model_class.main_input_name != "input_ids" or hasattr(model.config, "vision_config"):
        settings |= flattened(named.spec.processor_settings(), "processor.")
    return flattened(config, "config.") | settings


def _generation_settings(stored: GenerationConfig) -> dict[str, Any]:
    """As `generate` reads them: with its defaults, and with the end tokens in any order."""
    known = GenerationConfig().to_dict().keys() - BOOKKEEPING
    own = {key: value for key, value in as_json(stored.to_dict()).items() if value is not None}
    # Whisper has keys of its own, such as its languages' tokens.
    is_read = known | {key for key in own if re.search(r"_(ids?|tokens)$|^is_multilingual|^language|^task$", key)}
    settings = stored._get_default_generation_params() | {key: own[key] for key in own if key in is_read}
    ends = settings.get("eos_token_id", [])
    ends = ends if isinstance(ends, list) else [ends]
    settings |= {"eos_token_id": sorted(set(ends)), "pad_token_id": own.get("pad_token_id", next(iter(ends), None))}
    return {key: value for key, value in settings.items() if not _HOW_IT_GENERATES.search(key)}
