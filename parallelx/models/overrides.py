"""Applies `model.config` to a transformers config, and refuses keys of it or of `model.dimensions` that do nothing."""

import contextlib
import difflib
from typing import Any

from omegaconf import OmegaConf
from transformers import PreTrainedConfig

from parallelx.config.presets import CONF
from parallelx.config.schema import ModelConfig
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
    if "dtype" in overrides:
        raise ConfigError([f"model.config.dtype would be overruled by the job's. Set dtype={overrides['dtype']}."])
    values = _overridden_values(config, overrides, "model.config")
    try:
        return type(config).from_dict(values)
    except Exception as error:
        raise ConfigError([f"model.config is refused by transformers: {' '.join(str(error).split())}"]) from error


def check_dimensions(settings: ModelConfig, config: PreTrainedConfig, *, pretrained: bool) -> None:
    """Refuse the `model.dimensions` that `config`, as it is before any override, has not followed.

    A preset's own are for its random weights, and stay harmless beside its checkpoint.
    """
    preset = CONF / "model" / f"{settings.name}.yaml"
    own = OmegaConf.select(OmegaConf.load(preset), "dimensions", default={}) if preset.is_file() else {}
    given = {key: value for key, value in settings.dimensions.items() if key not in own or own[key] != value}
    if not pretrained:
        return _refuse_unknown(given, config, "model.dimensions")
    for key, value in given.items():
        if not _holds(getattr(config, key, None), value):
            cause = f"model.dimensions.{key} is for random weights, and {settings.name_or_path} has a config of its own"
            raise ConfigError([f"{cause}. Set model.config.{key} in its place, or set model.weights=random."])


def _holds(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(found, dict | PreTrainedConfig):
        values = found if isinstance(found, dict) else found.to_dict()
        return all(_holds(values.get(key), value) for key, value in wanted.items())
    return (list(found) if isinstance(found, tuple) else found) == wanted


def _refuse_unknown(given: dict[str, Any], config: PreTrainedConfig, section: str) -> None:
    """Refuse the keys that the config has no use for, which it stores as they came. An old name it converts."""
    known = {*dir(type(config)), *type(config).__dataclass_fields__, *config.attribute_map, *_UNLISTED_KEYS}
    # A config that only joins others has no defaults.
    with contextlib.suppress(ValueError, TypeError, ImportError):
        known |= vars(type(config)()).keys()
    for key, value in given.items():
        inner = vars(config).get(key)
        if key in vars(config) and key not in known:
            raise ConfigError([_unknown_key(section, key, known, config)])
        if isinstance(inner, PreTrainedConfig) and isinstance(value, dict):
            _refuse_unknown(value, inner, f"{section}.{key}")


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
