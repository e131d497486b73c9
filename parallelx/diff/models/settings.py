"""Compares the settings that change what two models compute or generate. Other keys may differ."""

import json
import re
from typing import Any

from transformers import GenerationConfig

from parallelx.diff.findings import Differences, both, listed
from parallelx.diff.model import NamedModel
from parallelx.jobs.reporting.text import count
from parallelx.models.randomness import RATE
from parallelx.models.settings import BOOKKEEPING, as_json, differing, flattened, settings_with_effect
from parallelx.models.spec import PROCESSOR_FILES
from parallelx.models.stored import damaged

_FOR_TRAINING = re.compile(rf"{RATE.pattern}|_loss_|^output_router_logits|^problem_type")
# A model that generates takes these from its generation settings.
_TOKEN_IDS = re.compile(r"(^|\.)(bos|eos|pad)_token_id$")
_HOW_IT_GENERATES = re.compile(r"cache|compile|^output_|^return_dict|^low_memory|^prefill_|assistant|_lookbehind$")


def compare_settings(a: NamedModel, b: NamedModel, found: Differences) -> None:
    settings = [_settings(each) for each in (a, b)]
    # One that only a newer release has written is its default.
    processors = [_processor_settings(each) for each in (a, b)]
    for own, processor in zip(settings, processors, strict=True):
        own |= {key: processor[key] for key in processors[0] if key in processors[1]}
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
        # A pipeline chooses between a softmax, a sigmoid and neither by this.
        config["problem_type"] = (model.config.problem_type or "").replace("single_label_classification", "") or None
    return flattened({key: "silu" if each == "swish" else each for key, each in config.items()}, "config.") | settings


def _processor_settings(named: NamedModel) -> dict[str, Any]:
    """Those of images and audio. Older folders have them at the top of one file, and newer ones inside the other."""
    folder, settings = named.spec.folder_with(*PROCESSOR_FILES), dict[str, Any]()
    for path in (folder / name for name in PROCESSOR_FILES if folder and (folder / name).exists()):
        try:
            stored = json.loads(path.read_bytes())
            inner = stored.pop("image_processor", {}) | stored.pop("feature_extractor", {})
            settings |= stored | inner
        except (ValueError, TypeError, AttributeError) as error:
            raise damaged(path, error) from error
    return {
        key: each for key, each in flattened(settings, "processor.").items() if not key.endswith(("_type", "_class"))
    }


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
