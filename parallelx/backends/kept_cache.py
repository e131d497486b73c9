"""One static cache for all of a job's calls of `generate`."""

from collections.abc import Callable
from typing import Any

from transformers import Cache, EncoderDecoderCache


class KeptCache:
    """Makes `generate` empty its last static cache and use it again, for as long as the sizes stay.

    A captured step or a CUDA graph holds the cache's addresses, so a new cache would mean a new capture in every call.
    """

    def __init__(self, model: Any, on_emptied: Callable[[], None]) -> None:
        self.cache: Cache | None = None
        self._sizes: tuple = ()
        self._model, self._prepare, self._on_emptied = model, model._prepare_static_cache, on_emptied
        model._prepare_static_cache = self._prepare_or_reuse

    def close(self) -> None:
        """Free the cache, and let `generate` make its caches as before."""
        self.cache, self._model._prepare_static_cache = None, self._prepare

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
