"""A model's settings as plain data, and which of them change what it computes. `check`'s replay imports this."""

import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from parallelx.models.structure import config_of

# Saving or loading sets these.
BOOKKEEPING = {
    *("dtype", "torch_dtype", "architectures", "_name_or_path", "transformers_version", "_from_model_config"),
    *("model_type", "inference_mode", "peft_version"),
}
# These choose how a result is computed or returned, or how weights are drawn. Ties show in the weights themselves.
_WITHOUT_EFFECT = re.compile(
    r"^_|^output_(attentions|hidden_states|past)|^use_cache|return_dict|_implementation|^initializer_|^init_"
    r"|^tie_word_embeddings|^chunk_size_feed_forward|^gradient_checkpointing|^summary_|quantization_config|^label2id"
)
# These read a config on every model's behalf.
_SHARED_CODE = ("transformers.masking_utils", "transformers.modeling_rope_utils", "transformers.cache_utils")
# Under these, the rotary frequencies do not depend on `max_position_embeddings`.
_FIXED_ROTARY = ("default", "linear", "llama3")


def as_json(values: Any) -> Any:
    """The values as they are after a save, where tuples and sets become lists and keys text."""
    return json.loads(json.dumps(values, default=lambda each: sorted(each) if isinstance(each, set) else str(each)))


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each key that has another value in each, with the two values. To lack a key is to have it switched off."""
    for key in {**one, **other}:
        values = one.get(key), other.get(key)
        if values[0] != values[1] and (any(values) or (key in one and key in other)):
            yield key, *values


def settings_with_effect(model: nn.Module) -> dict[str, Any]:
    """The keys of the model's config that its code reads, but for those that leave the results as they are."""
    if (config := config_of(model)) is None:
        return {}
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    homes = {home for home in homes if not home.startswith(("torch.", "peft.")) and _is_a_models_code(home)}
    read = set().union(*map(_keys_read_in, [*homes, *_SHARED_CODE]))
    return _with_effect(config, as_json(config.to_dict()), read, "")


def _is_a_models_code(home: str) -> bool:
    """Of transformers' own modules, the others mention any key in order to load or save it."""
    return not home.startswith("transformers.") or home.startswith(("transformers.models.", "transformers.modeling_l"))


def _with_effect(config: Any, values: dict[str, Any], read: set[str], prefix: str) -> dict[str, Any]:
    names = read | {own for alias, own in getattr(config, "attribute_map", {}).items() if alias in read}
    if (values.get("rope_parameters") or {}).get("rope_type") in _FIXED_ROTARY:
        names.discard("max_position_embeddings")
    found: dict[str, Any] = {}
    for key, value in values.items():
        if hasattr(inner := getattr(config, key, None), "to_dict") and hasattr(inner, "model_type"):
            found |= _with_effect(inner, value, read, f"{prefix}{key}.")
        elif key in names and key not in BOOKKEEPING and not _WITHOUT_EFFECT.search(key):
            found |= flattened({key: value}, prefix)
    return found


@functools.cache
def _keys_read_in(module: str) -> set[str]:
    file = getattr(sys.modules.get(module), "__file__", None)
    source = Path(file).read_text(errors="replace") if file and Path(file).is_file() else ""
    return set(re.findall(r"""(?:config|cfg|config\(.*?\))(?:\.|, ["'])(\w+)""", source))
