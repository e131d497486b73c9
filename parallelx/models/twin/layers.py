"""Chooses the layers that a twin keeps: a few, with one of every kind that the model mixes."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

LAYERS = 4
# For image and audio towers, which a text input never reaches.
TOWER_LAYERS = 1

_DEPTH = re.compile(
    r"num_hidden_layers|num_layers|n_layers?|depth|num_blocks|(?!num_sparse)(\w+_)?(en|de)coder_layers"
    r"|num_self_attends_per_block"
)
# Lists that name some of the layers, as opposed to lists with an entry for each.
_LAYER_NUMBERS = re.compile(
    r"\w+_(idxs|layer_ids|layer_indices|attn_indexes|layers_indices)|attn_layer_indices"
    r"|(cross_attention|mlp_only|moe|index)_layers"
)
_COUNTED_FROM_ONE = {"ple_layer_ids"}
_LEADING_COUNT = re.compile(
    r"first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers|moe_layer_start_index"
    r"|loop_layer_index_(start|end)"
)
_TRAILING_COUNT = re.compile(r"num_kv_shared_layers")
_PERIOD = re.compile(
    r"\w+_every_n_layers|_?sliding_window_pattern|\w+_(period|interval|sparse_step)|layer_group_size|n_layers_per_\w+"
)
# Lists whose entry for a layer is the number of the layer that it borrows from.
_SOURCES = re.compile(r"\w+_source_layers")
# Lists that can be as long as the model is deep by chance.
_NOT_PER_LAYER = re.compile(r"architectures|\w+_(token_ids?|tokens|multipliers|limit|shape|dim)|langs|languages")


def fewer_layers(fields: dict[str, Any], layers: int) -> dict[str, Any]:
    """The fields that change when a config keeps about `layers` layers in each stack."""
    depths = {name: value for name, value in fields.items() if _DEPTH.fullmatch(name) and type(value) is int}
    changes: dict[str, Any] = {name: min(depth, layers) if depth < 2 else layers for name, depth in depths.items()}
    changes |= _shorter_periods(fields)
    depth = fields.get("num_hidden_layers") or next(iter(depths.values()), None)
    depth = depth or len(fields.get("layers_block_type") or fields.get("layer_types") or ())
    if not depth:
        return changes

    kinds: list[tuple[Hashable, ...]] = [
        tuple(_trait(name, value, layer, depth) for name, value in fields.items()) for layer in range(depth)
    ]
    kept = _choose(kinds, layers)
    for name in filter(_SOURCES.fullmatch, fields):
        kept = sorted(kept + list({fields[name][layer] for layer in kept} - set(kept)))
    changes |= {name: len(kept) for name, value in depths.items() if value == depth}
    for name, value in fields.items():
        if _trait(name, value, 0, depth) is not None:
            changes[name] = _for_kept_layers(name, value, kept, depth)
    return changes


def _trait(name: str, value: Any, layer: int, depth: int) -> Hashable:
    """What one field says about one layer, or None if the field does not tell layers apart."""
    if type(value) is int:
        if _LEADING_COUNT.fullmatch(name):
            return layer < value
        if _TRAILING_COUNT.fullmatch(name):
            return layer >= depth - value
    elif isinstance(value, list | tuple):
        if _LAYER_NUMBERS.fullmatch(name):
            return (layer + 1 if name in _COUNTED_FROM_ONE else layer) in value
        if len(value) == depth and not _NOT_PER_LAYER.fullmatch(name):
            return value[layer] == layer if _SOURCES.fullmatch(name) else repr(value[layer])
    return None


def _choose(kinds: list[tuple[Hashable, ...]], layers: int) -> list[int]:
    """The layers to keep, in the model's order: the first of each kind, then later ones whose kinds take turns."""
    kept = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer]
    while len(kept) < layers:
        later = range(max(kept) + 1, len(kinds))
        spare = [layer for layer in range(len(kinds)) if layer not in kept]
        count = Counter(kinds[layer] for layer in kept)
        # A model that is shallower than its twin repeats layers.
        kept.append(min(later or spare or kept, key=lambda layer: count[kinds[layer]]))
    return sorted(kept)


def _for_kept_layers(name: str, value: Any, kept: list[int], depth: int) -> Any:
    if type(value) is int:
        return sum(bool(_trait(name, value, layer, depth)) for layer in kept)
    if _LAYER_NUMBERS.fullmatch(name):
        first = int(name in _COUNTED_FROM_ONE)
        return [new + first for new, old in enumerate(kept) if old + first in value]
    if _SOURCES.fullmatch(name):
        return [kept.index(value[layer]) for layer in kept]
    return type(value)(value[layer] for layer in kept)


def _shorter_periods(fields: dict[str, Any]) -> dict[str, Any]:
    """Shorten each 'every nth layer' period, so that it occurs within the twin's few layers."""
    changes = {}
    for name, period in fields.items():
        if _PERIOD.fullmatch(name) and type(period) is int and period > 2:
            offset = name.replace("_period", "_offset")
            if offset != name and offset in fields:
                # Offsets set two patterns against each other, which takes more than two layers to show.
                changes[name] = min(period, LAYERS)
                changes[offset] = fields[offset] * changes[name] // period
            else:
                changes[name] = 2
    return changes
