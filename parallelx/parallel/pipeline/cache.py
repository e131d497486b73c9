"""Caches under a pipeline: divided by layer where transformers' own classes allow it, and otherwise sent whole.

Of a divided cache each rank fills only its own layers. Between layers, models read the cache's length from one layer
of each kind, which may belong to another rank. So the stage that fills such a layer reports its progress.

Nothing says how a model's own kind of cache divides. It travels with the transcript, each stage adds its layers' part,
and the last stage sends it back to all.
"""

import contextlib
import copy
import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, StaticCache, cache_utils

from parallelx.errors import UserError
from parallelx.planning.plan import Call
from parallelx.utils.trees import leaves, map_leaves, map_tensors

# Pickled objects as text, and the tensors in them, which is a form that can be sent between ranks.
Packed = tuple[str, list[torch.Tensor]]

# The arguments that transformers' models take their cache or state in.
STATE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


class LayerProgress(NamedTuple):
    """How far one layer of a cache has got."""

    rows: int
    # Of its keys.
    length: int
    # Of its recurrent states, with whether each of those has begun. Older transformers does not count the steps.
    steps: int = 0
    states: tuple[bool, ...] = ()

    @property
    def has_begun(self) -> bool:
        return bool(self.length or self.steps or any(self.states))


# For each layer that a call advanced: the stage that did, and how far the layer got.
CacheUpdates = dict[int, tuple[int, LayerProgress | torch.Tensor]]


class StageCache:
    """What a pipeline remembers about one cache. It is kept on the cache, so that a copy of that has it too."""

    def __init__(self, cache: Cache, owner: str, layer_types: list[str]) -> None:
        self.owner = owner
        self.divisible = is_divisible(cache)
        self._watched = _watched_layers(cache, layer_types) if self.divisible else []
        # A static layer counts on the device, where reading would stall the host in every step. So once it is known
        # which stage fills it, its counter travels as a tensor.
        self.static_layers: dict[int, int] = {}

    @classmethod
    def of(cls, cache: Any, owner: str, layer_types: list[str]) -> "StageCache":
        """The record kept on `cache`, which is made on first use.

        `owner` names one rank of one split model. A cache that anything else has filled is refused.
        """
        known = getattr(cache, "stage_cache", None)
        if known is None or known.owner != owner:
            if any(_progress(layer).has_begun for part in _parts(cache) for layer in getattr(part, "layers", ())):
                raise UserError(
                    "The cache was filled by something other than this split model, whose ranks each keep their own "
                    "part of it. Pass an empty cache, and fill it by calling the split model on the earlier tokens."
                )
            known = cache.stage_cache = cls(cache, owner, layer_types)
        return known

    def progress(self, cache: Cache) -> dict[int, LayerProgress]:
        """How far each layer that the model may ask about has got."""
        layers = _layers(cache)
        return {
            index: _progress(layers[index])
            for index in self._watched
            if index < len(layers) and index not in self.static_layers
        }

    def updates(self, cache: Cache, before: dict[int, LayerProgress], stage: int) -> CacheUpdates:
        """What has advanced since `before`, now that `stage` has run."""
        counters = {
            index: _layers(cache)[index].cumulative_length for index, by in self.static_layers.items() if by == stage
        }
        advanced = {index: now for index, now in self.progress(cache).items() if now != before.get(index)}
        return {index: (stage, now) for index, now in (advanced | counters).items()}

    def catch_up(self, cache: Cache, reported: CacheUpdates, device: torch.device) -> None:
        """Advance the layers of other ranks to their reported lengths, with one placeholder number for each token."""
        for index, (stage, now) in reported.items():
            layer = _layer(cache, index)
            if isinstance(now, torch.Tensor):
                layer.cumulative_length.copy_(now)
                continue
            if type(layer) is cache_utils.StaticLayer:
                self.static_layers[index] = stage
            rows, length, steps, states = now
            if length and (missing := length - _length(layer)) > 0:
                if layer.is_initialized and layer.keys.ndim == 4:
                    marks = [_zeros_like(held, missing) for held in (layer.keys, layer.values)]
                else:
                    marks = [torch.zeros(rows, 1, missing, 1, device=device)] * 2
                layer.update(*marks)
            if steps:
                layer.cumulative_length_linear.fill_(steps)
            if states:
                layer.has_previous_state.update(enumerate(states))

    def snapshot(self, cache: Cache) -> dict[int, Any]:
        """Copies of the layers that the model may ask about, which keep their present lengths."""
        return {index: _frozen(_layer(cache, index)) for index in self._watched}

    @contextlib.contextmanager
    def rewound(self, cache: Cache, earlier: dict[int, Any]) -> Iterator[None]:
        """Swap in a snapshot's layers while the block runs.

        A rank's second stage must not see lengths that its first advanced.
        """
        layers = _layers(cache)
        present = {index: layers[index] for index in earlier}
        try:
            for index, layer in earlier.items():
                layers[index] = layer
            yield
        finally:
            for index, layer in present.items():
                layers[index] = layer


def is_divisible(cache: Any) -> bool:
    """Whether all that a cache holds is in transformers' own layers, each of which serves one layer of the model."""
    return all(
        type(part) in (Cache, DynamicCache, StaticCache)
        and all(
            type(layer).__module__ == cache_utils.__name__ and "Quantized" not in type(layer).__name__
            for layer in part.layers
        )
        for part in _parts(cache)
    )


def give_absent_layers_rows(cache: Cache, device: torch.device) -> None:
    """Give unfilled layers keys of no length, for code that crops every layer or, like Whisper's, regroups its rows."""
    layers = [layer for part in _parts(cache) for layer in part.layers]
    rows = max((_progress(layer).rows for layer in layers), default=0)
    for layer in layers:
        if not getattr(layer, "is_initialized", True):
            layer.keys = layer.values = torch.zeros(rows, 1, 0, 1, device=device)


def empty(cache: Cache) -> None:
    """Take every token out of the cache. In older transformers, `reset` leaves a growing layer as long as it was."""
    cache.reset()
    for layer in (layer for part in _parts(cache) for layer in part.layers):
        if isinstance(layer, cache_utils.DynamicLayer):
            layer.keys = layer.values = None
            layer.is_initialized = False


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _layers(cache: Any) -> list[Any]:
    return getattr(cache, "self_attention_cache", cache).layers


def _layer(cache: Any, index: int) -> Any:
    """A cache that was made without a config adds its layers as they are first used."""
    part = getattr(cache, "self_attention_cache", cache)
    while len(part.layers) <= index:
        part.layers.append(part.layer_class_to_replicate())
    return part.layers[index]


def _watched_layers(cache: Any, layer_types: list[str]) -> list[int]:
    """The first layer of each kind, in the cache and in the model's config, and the last recurrent one."""
    part = getattr(cache, "self_attention_cache", cache)
    layers = part.layers
    listed = layer_types if part.layer_class_to_replicate else layer_types[: len(layers)]
    kinds = [(type(layer), getattr(layer, "sliding_window", None)) for layer in layers]
    recurrent = [index for index, layer in enumerate(layers) if hasattr(layer, "has_previous_state")]
    return sorted({0, *map(kinds.index, kinds), *map(listed.index, listed), *recurrent[-1:]})


def _progress(layer: Any) -> LayerProgress:
    length = _length(layer)
    rows = len(layer.keys) if length else 0
    if hasattr(layer, "has_previous_state"):
        steps = int(getattr(layer, "cumulative_length_linear", 0))
        return LayerProgress(rows, length, steps, tuple(layer.has_previous_state.values()))
    return LayerProgress(rows, length)


def _length(layer: Any) -> int:
    return int(layer.get_seq_length()) if isinstance(layer, cache_utils.CacheLayerMixin) else 0


def _zeros_like(held: torch.Tensor, length: int) -> torch.Tensor:
    return held.new_zeros(*held.shape[:2], length, held.shape[3])


def _frozen(layer: Any) -> Any:
    """A snapshot of a cache layer. Counters are advanced in place, so they are copied; keys and states are shared."""
    frozen = copy.copy(layer)
    vars(frozen).update(map_tensors(lambda value: value if value.ndim else value.clone(), vars(layer)))
    return frozen


def find_caches(tree: Any) -> list[Any]:
    """The cache objects in `tree`."""
    return [leaf for leaf in leaves(tree) if _is_cache(leaf)]


def with_copied_caches(tree: Any) -> Any:
    return map_leaves(lambda leaf: copy.deepcopy(leaf) if _is_cache(leaf) else leaf, tree)


def carries_state(inputs: dict[str, Any]) -> bool:
    """Whether a call continues or begins a cache or state. That covers all its rows, so they must run together."""
    return bool(inputs.get("use_cache")) or any(inputs.get(name) is not None for name in STATE_ARGUMENTS)


class CacheFollower:
    """Follows the caches that one run of a stage hands to its modules, whether the caller or the model made them."""

    def __init__(self, last_call: Call | None, received: Packed | None, device: torch.device) -> None:
        self._last_call, self._received, self._device = last_call, received, device
        self._caches: list[Any] = []

    def __call__(self, call: Call, arguments: Any) -> None:
        """Note the caches in a call's arguments.

        At the earlier stages' last call, fill them with what those stages sent.
        """
        self._caches += [cache for cache in find_caches(arguments) if all(cache is not seen for seen in self._caches)]
        if call == self._last_call and self._received:
            unpack_caches(self._received, self._caches, self._device)

    def packed(self) -> Packed:
        return pack_caches(None, self._caches)


def pack_caches(value: Any, caches: Sequence[Any]) -> Packed:
    """Pickle `value` and the contents of `caches`, for a rank that has caches of its own in their place."""
    tensors: list[torch.Tensor] = []
    places = {id(cache): ("cache", index) for index, cache in enumerate(caches)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> tuple[str, int] | None:
            if isinstance(part, torch.Tensor) and id(part) not in places:
                places[id(part)] = ("tensor", len(tensors))
                tensors.append(part)
            return ("device", 0) if isinstance(part, torch.device) else places.get(id(part))

    text = io.BytesIO()
    try:
        Pickler(text).dump((value, [_contents(cache) for cache in caches]))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"The cache cannot be sent between stages ({error}). Use a DynamicCache, or pass use_cache=False."
        ) from error
    return text.getvalue().decode("latin-1"), tensors


def unpack_caches(packed: Packed, caches: Sequence[Any], device: torch.device) -> Any:
    """Fill `caches` in place, and return the value that was packed with them."""
    text, tensors = packed
    known = {"cache": caches, "tensor": tensors, "device": [device]}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: tuple[str, int]) -> Any:
            return known[place[0]][place[1]]

    value, contents = Unpickler(io.BytesIO(text.encode("latin-1"))).load()
    for cache, fields in zip(caches, contents, strict=False):
        vars(cache).update(fields)
    return value


def _is_cache(value: Any) -> bool:
    """Whether `value` is a cache. A model's own cache need not derive from `Cache`, but is named like it."""
    return isinstance(value, Cache) or "Cache" in type(value).__name__


def _contents(cache: Any) -> dict[str, Any]:
    """A cache's attributes, without this rank's `StageCache`."""
    return {name: value for name, value in vars(cache).items() if name != "stage_cache"}
