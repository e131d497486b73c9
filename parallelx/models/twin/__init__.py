"""Tiny twins: configs of the same architecture as a real model, small enough to run in a blink."""

import copy
from collections.abc import Iterator

from transformers import PreTrainedConfig

from parallelx.models.twin.layers import LAYERS, TOWER_LAYERS, fewer_layers
from parallelx.models.twin.quirks import QUIRKS
from parallelx.models.twin.sizes import smaller_sizes
from parallelx.models.twin.tokens import move_special_tokens


def shrink(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a tiny twin. `config` is left as it is."""
    twin = copy.deepcopy(config)
    parts = list(_parts(twin, LAYERS))
    for part, layers in parts:
        # Writing to the dict skips validation, which would refuse the half-shrunk states on the way.
        fields = vars(part)
        fields.pop("quantization_config", None)
        fields |= smaller_sizes(fields) | fewer_layers(fields, layers)
        fields |= copy.deepcopy(QUIRKS.get(part.model_type, {}))
    move_special_tokens([vars(part) for part, _ in parts])
    # Rebuilding validates the twin and recomputes derived fields, so a saved twin loads back unchanged.
    return type(config).from_dict(twin.to_dict())


def _parts(config: PreTrainedConfig, layers: int) -> Iterator[tuple[PreTrainedConfig, int]]:
    """A config and all those inside it, each with the number of layers that it should keep."""
    yield config, layers
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            is_tower = any(word in name for word in ("vision", "audio", "vq", "acoustic", "semantic"))
            yield from _parts(value, TOWER_LAYERS if is_tower else layers)
