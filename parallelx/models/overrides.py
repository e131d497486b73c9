"""Applies the `model.config` overrides to a transformers config, and refuses keys that it does not have."""

import difflib
from typing import Any

from transformers import PreTrainedConfig

from parallelx.errors import ConfigError

# Keys that a config takes, but that `to_dict` leaves out always or until they are set.
_UNLISTED_KEYS = {
    "num_labels",
    "attn_implementation",
    "experts_implementation",
    "tie_word_embeddings",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "is_decoder",
    "head_dim",
}


def with_overrides(config: PreTrainedConfig, overrides: dict[str, Any]) -> PreTrainedConfig:
    """A config with these values. It is built anew, so that the values which it derives from them follow."""
    if not overrides:
        return config
    values = _overridden_values(config, overrides, "model.config")
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise ConfigError([f"model.config is refused by transformers: {' '.join(str(error).split())}"]) from error


def _overridden_values(config: PreTrainedConfig, overrides: dict[str, Any], section: str) -> dict[str, Any]:
    """The config as a dict, with the overrides merged in. `section` is what messages call it."""
    values = config.to_dict()
    known = {*values, *config.attribute_map, *_UNLISTED_KEYS}
    if unknown := [key for key in overrides if key not in known]:
        offered = known | {f"rope_parameters.{name}" for name in values.get("rope_parameters") or ()}
        raise ConfigError([_unknown_key(section, key, offered, config) for key in unknown])
    changes = {config.attribute_map.get(key, key): value for key, value in overrides.items()}
    if "num_labels" in changes or "id2label" in changes:
        values = {key: value for key, value in values.items() if key not in ("id2label", "label2id")}
    depth = changes.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    if isinstance(depth, int):
        for key, kinds in values.items():
            if key.endswith("layer_types") and kinds:
                values[key] = (list(kinds) * depth)[:depth]
    for key, value in changes.items():
        inner = vars(config).get(key)
        if not (value and isinstance(values.get(key), dict)):
            values[key] = value
        elif not isinstance(value, dict):
            raise ConfigError([f"{section}.{key} has keys of its own. Set one, as in {section}.{key}.KEY={value}."])
        elif isinstance(inner, PreTrainedConfig) and "model_type" not in value:
            values[key] = _overridden_values(inner, value, f"{section}.{key}")
        else:
            if key == "rope_parameters":
                _refuse_near_misses(value, set(values[key]), f"{section}.{key}", config)
            values[key] |= value
    return values


def _refuse_near_misses(given: dict[str, Any], known: set[str], section: str, config: PreTrainedConfig) -> None:
    """Refuse a new key that is nearly a known one. A plain dict would take the typo, and nothing would change."""
    for key in given.keys() - known:
        if difflib.get_close_matches(key, known, cutoff=0.9):
            raise ConfigError([_unknown_key(section, key, known, config)])


def _unknown_key(section: str, key: str, known: set[str], config: PreTrainedConfig) -> str:
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, n=1)
    hint = f" Did you mean {section}.{close[0]}?" if close else ""
    return f"{section}.{key} is not a key of {type(config).__name__}.{hint}"
