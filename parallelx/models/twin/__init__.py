"""Tiny twins: configs of the same architecture as a real model, with a few narrow layers so that they run fast."""

import copy
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from parallelx.models.structure import language_model_classes
from parallelx.models.twin import sizes
from parallelx.models.twin.layers import LAYERS, TOWER_LAYERS, fewer_layers


def default_config(dimensions: dict[str, Any]) -> PreTrainedConfig:
    """The config of the `model_type` in `dimensions`, with its defaults for all that they leave out."""
    return AutoConfig.for_model(**copy.deepcopy(sizes.REQUIRED.get(dimensions.get("model_type", ""), {}) | dimensions))


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a tiny twin. `config` is left as it is."""
    twin = _language_model(copy.deepcopy(config))
    parts = list(_parts(twin, LAYERS))
    hidden_sizes = {sizes.hidden_size(vars(part)) for part, _ in parts}
    for part, layers in parts:
        _shrink_part(part, layers, hidden_sizes)
    for part, _ in parts[1:]:
        vars(part).update(sizes.QUIRKS_OF_PARTS.get(twin.model_type, {}))
    sizes.move_special_tokens([vars(part) for part, _ in parts])
    # Rebuilding validates the twin and recomputes derived fields, so a saved twin loads back unchanged.
    return type(twin).from_dict(twin.to_dict())


def _language_model(config: PreTrainedConfig) -> PreTrainedConfig:
    """The part of a composite config that names no class, where the type's language model takes only that part."""
    parts = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    name = language_model_classes().get(config.model_type) if parts and not config.architectures else None
    if name is None:
        return config
    model_class = getattr(transformers, name)
    # A class may inherit the composite's config class, and name the part's only in its constructor.
    taken = (model_class.config_class, model_class.__init__.__annotations__.get("config"))
    for part in parts:
        if type(part) in taken and type(part) is not type(config):
            part.architectures = [name]
            return part
    return config


def _shrink_part(part: PreTrainedConfig, layers: int, hidden_sizes: set[int | None]) -> None:
    # Writing to the dict skips validation, which would refuse the half-shrunk states on the way.
    fields = vars(part)
    fields.pop("quantization_config", None)
    if by_layer := part.to_dict().get("per_layer_config"):
        # As a list, settings that differ by layer are cut like any other field with an entry for each layer.
        part.per_layer_config = None
        by_number = {int(layer): overrides for layer, overrides in by_layer.items()}
        fields["layer_overrides"] = [by_number.get(layer, {}) for layer in range(part.num_hidden_layers)]
    fields |= copy.deepcopy(sizes.missing_fields(part.model_type or type(part).__name__, fields))
    fields |= fewer_layers(fields, layers)
    kept_overrides = [sizes.smaller_overrides(overrides, fields) for overrides in fields.pop("layer_overrides", [])]
    fields |= sizes.smaller_sizes(fields, hidden_sizes)
    fields |= copy.deepcopy(sizes.QUIRKS.get(part.model_type, {}))
    if kept_overrides:
        part.per_layer_config = dict(enumerate(kept_overrides))


def _parts(config: PreTrainedConfig, layers: int) -> Iterator[tuple[PreTrainedConfig, int]]:
    """A config and all those inside it, each with the number of layers that it should keep."""
    yield config, layers
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            is_tower = any(word in name for word in ("vision", "audio", "vq", "acoustic", "semantic"))
            yield from _parts(value, TOWER_LAYERS if is_tower else layers)
