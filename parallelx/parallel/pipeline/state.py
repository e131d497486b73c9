"""A model's own kind of cache under a pipeline. Nothing says how it divides by layer, so every rank keeps all of it.

It travels with the transcript, each stage adds its layers' part, and the last stage sends it back to all.
"""

import copy
import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache

from parallelx.errors import UserError
from parallelx.planning.plan import Call
from parallelx.utils.trees import leaves, map_leaves

# Pickled objects as text, and the tensors in them, which is a form that can be sent between ranks.
Packed = tuple[str, list[torch.Tensor]]

# The arguments that transformers' models take their cache or state in.
STATE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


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
            unpack(self._received, self._caches, self._device)

    def packed(self) -> Packed:
        return pack(None, self._caches)


def pack(value: Any, caches: Sequence[Any]) -> Packed:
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


def unpack(packed: Packed, caches: Sequence[Any], device: torch.device) -> Any:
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
