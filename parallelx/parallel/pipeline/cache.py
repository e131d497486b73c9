"""A stage's key/value cache, which holds its own layers only."""

import copy
from typing import Any

import torch
from transformers import Cache


class StageCache:
    """Models read the cache's length from its first layer, which a later stage never fills.

    So the first absent layer of each kind is fed one number per token, to keep count.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._counters: list[Any] | None = None

    @classmethod
    def of(cls, cache: Any, stages: list[int]) -> dict[int, "StageCache"]:
        """A rank's second stage gets a cache of its own, or it would see lengths that its first has advanced."""
        if not hasattr(cache, "stage_caches"):
            # A shallow copy shares the layers, and makes no reference cycle that would keep them alive.
            cache.stage_caches = {stage: cls(copy.deepcopy(cache)) for stage in stages[1:]} | {
                stages[0]: cls(copy.copy(cache))
            }
        return cache.stage_caches

    def advance(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Call after the stage has run on the given arguments of the model."""
        if self._counters is None:
            layers = getattr(self.cache, "self_attention_cache", self.cache).layers
            firsts = {type(layer): layer for layer in reversed(layers)}.values()
            self._counters = [layer for layer in firsts if getattr(layer, "is_initialized", True) is False]
        given = (
            kwargs.get(name) for name in ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
        )
        tokens = next(value for value in (*given, *args) if value is not None)
        for layer in self._counters:
            marks = torch.zeros(len(tokens), 1, tokens.shape[1], 1, device=tokens.device)
            layer.update(marks, marks)
