"""Fits transformers' `generate` to a decoding step that is compiled already."""

from collections.abc import Callable
from typing import Any

from transformers import Cache, EncoderDecoderCache, GenerationConfig


class KeptCache:
    """Makes `generate` empty its last static cache and use it again, for as long as the sizes stay.

    A CUDA graph holds the cache's addresses, so a new cache would mean a new recording in every call.
    """

    def __init__(self, model: Any, on_emptied: Callable[[], None]) -> None:
        self.cache: Cache | None = None
        self._sizes: tuple = ()
        self._prepare, self._on_emptied = model._prepare_static_cache, on_emptied
        model._prepare_static_cache = self._prepare_or_reuse

    def _prepare_or_reuse(self, *, batch_size: int, **arguments: Any) -> Cache:
        # A cache takes no memory until it is filled.
        fresh = self._prepare(batch_size=batch_size, **arguments)
        is_pair = isinstance(fresh, EncoderDecoderCache)
        parts = [fresh.self_attention_cache, fresh.cross_attention_cache] if is_pair else [fresh]
        sizes = (batch_size, *(getattr(layer, "max_cache_len", None) for part in parts for layer in part.layers))
        if self.cache is None or sizes != self._sizes:
            self.cache, self._sizes = fresh, sizes
        else:
            self.cache.reset()
        self._on_emptied()
        return self.cache


def declare_compiled(model: Any, is_compiled: Callable[[], bool]) -> None:
    """Tell `generate` that its steps are compiled, without letting it compile them again.

    On CUDA it then launches each step before it has read whether the last one ended the text, so the host's work
    for a token overlaps the device's. That can run one step too many, so a call that returns its logits is left alone.
    """

    def criteria(_arguments: dict[str, Any], settings: GenerationConfig) -> bool:
        return is_compiled() and not settings.return_dict_in_generate

    model._valid_auto_compile_criteria = criteria
    model.get_compiled_call = lambda _settings: model.__call__
