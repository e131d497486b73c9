"""Reads a checkpoint's generation settings, and names those that a job sets aside.

All the others reach transformers' `generate` as they are: penalties, forced and suppressed tokens, end tokens.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from parallelx.config.schema import TaskConfig
from parallelx.models.stored import damaged

GENERATION_FILE = "generation_config.json"
# `generate` reads these from its own settings, and never from the model's config.
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")

# Settings under which a step is not one new token for each prompt, or ranks may stop at different steps, or
# `generate` needs more than a model. Each has the value that switches it off.
_NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "diversity_penalty": 0.0,
    "length_penalty": 1.0,
    "early_stopping": False,
    "constraints": None,
    "force_words_ids": None,
    "penalty_alpha": None,
    "dola_layers": None,
    "guidance_scale": 1.0,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "use_mtp": False,
    "token_healing": False,
    "stop_strings": None,
    "max_time": None,
}


def read_generation_config(folder: Path) -> GenerationConfig:
    """generation_config.json or, for an old checkpoint that has none, the settings in config.json."""
    if not (folder / GENERATION_FILE).exists():
        return GenerationConfig.from_pretrained(folder, config_file_name="config.json", _from_model_config=True)
    try:
        return GenerationConfig.from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise damaged(folder / GENERATION_FILE, error) from error


def token_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """Those of the `model.config` overrides that the generation settings must follow too."""
    given = overrides.get("text_config", {}) | overrides
    return {key: given[key] for key in _TOKEN_KEYS if key in given}


def one_token_at_a_time(settings: GenerationConfig) -> dict[str, Any]:
    """The arguments of `generate` that switch off beam search and whatever else cannot be compared step by step."""
    return {"num_beams": 1} | {name: _NEUTRAL[name] for name in _set_aside(settings)}


def stop_after(tokens: int) -> StoppingCriteriaList:
    """End one generation early. Unlike `max_new_tokens`, this leaves a static cache at its full size."""
    return StoppingCriteriaList([_Countdown(tokens)])


class _Countdown(StoppingCriteria):
    def __init__(self, tokens: int) -> None:
        self._left = tokens

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> Any:
        self._left -= 1
        return torch.full(input_ids.shape[:1], self._left <= 0, device=input_ids.device)


def generation_notes(settings: GenerationConfig, folder: Path, task: TaskConfig, new_tokens: int) -> list[str]:
    """Name each setting of the checkpoint in `folder` that the job does not follow, with what to do about it."""
    notes = []
    if aside := _set_aside(settings):
        notes.append(
            f"The checkpoint's {_listed(aside)} not followed: the job decodes one token a step for each prompt, so "
            "that every step can be compared. parallelx.parallelize(...).generate takes the checkpoint's settings."
        )
    replaced = {name: value for name, value in _replaced(settings, task, new_tokens).items() if value[0] is not None}
    if replaced:
        stored = {name: value for name, (value, _) in replaced.items()}
        fixes = " ".join(f"task.{key}={str(value).lower()}" for value, key in replaced.values())
        notes.append(
            f"The checkpoint's {_listed(stored)} not followed: the task's settings come first. To follow the "
            f"checkpoint, set {fixes}."
        )
    if shadowed := _shadowed(settings, folder):
        notes.append(
            f"In config.json, {_listed(shadowed)} not followed: transformers reads generation_config.json alone "
            "where there is one."
        )
    return notes


def _set_aside(settings: GenerationConfig) -> dict[str, Any]:
    values = {name: getattr(settings, name, None) for name in _NEUTRAL}
    return {name: value for name, value in values.items() if value not in (None, _NEUTRAL[name])}


def _replaced(settings: GenerationConfig, task: TaskConfig, new_tokens: int) -> dict[str, tuple[Any, str]]:
    """Each setting for which the task has another value: the checkpoint's value, and the task's key."""
    replaced = {}
    if settings.do_sample != task.sample:
        replaced["do_sample"] = (settings.do_sample, "sample")
    if settings.do_sample or task.sample:
        for name in ("temperature", "top_k", "top_p"):
            if getattr(settings, name) != getattr(task, name):
                replaced[name] = (getattr(settings, name), name)
    if settings.max_new_tokens not in (None, new_tokens):
        replaced["max_new_tokens"] = (settings.max_new_tokens, "max_new_tokens")
    elif settings.max_new_tokens is None and settings.max_length != task.max_length:
        replaced["max_length"] = (settings.max_length, "max_length")
    if task.cache == "static" and settings.cache_implementation != "static":
        replaced["cache_implementation"] = (settings.cache_implementation, "cache")
    return replaced


def _shadowed(settings: GenerationConfig, folder: Path) -> dict[str, Any]:
    """The settings in config.json, where old checkpoints keep them, that did not reach `settings`."""
    stored = json.loads((folder / "config.json").read_bytes())
    return {
        name: stored[name]
        for name, default in settings._get_default_generation_params().items()
        if name != "use_cache" and stored.get(name) not in (None, default, getattr(settings, name, None))
    }


def _listed(values: dict[str, Any]) -> str:
    shown = (name if isinstance(value, list | dict) else f"{name}={value}" for name, value in values.items())
    return f"{', '.join(shown)} {'is' if len(values) == 1 else 'are'}"
