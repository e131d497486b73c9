"""One static cache for all of a job's calls of `generate`."""

from collections.abc import Callable
from typing import Any

from transformers import Cache, EncoderDecoderCache


class KeptCache:
    """Makes `generate` empty its last static cache and use it again, for as long as the sizes stay.

    A captured step or a CUDA graph holds the cache's addresses, so a new cache would mean a new capture in every call.
    It takes the place of the model's `_prepare_static_cache`, and all that keep the model's cache share it.
    """

    def __init__(self, prepare: Callable[..., Cache]) -> None:
        self.cache: Cache | None = None
        self._prepare = prepare
        self._sizes: tuple = ()
        self._on_emptied: list[Callable[[], None]] = []

    @classmethod
    def keep(cls, model: Any, on_emptied: Callable[[], None]) -> "KeptCache":
        """Keep the model's cache until `release`, and call `on_emptied` before each prompt."""
        if not isinstance(model._prepare_static_cache, cls):
            model._prepare_static_cache = cls(model._prepare_static_cache)
        kept = model._prepare_static_cache
        kept._on_emptied.append(on_emptied)
        return kept

    def release(self, on_emptied: Callable[[], None]) -> None:
        """Undo one `keep`. The present cache is freed, since the caller may have changed its layers."""
        self._on_emptied.remove(on_emptied)
        self.cache = None

    def __call__(self, *, batch_size: int, **arguments: Any) -> Cache:
        # A cache takes no memory until it is filled.
        fresh = self._prepare(batch_size=batch_size, **arguments)
        if not self._on_emptied:
            return fresh
        is_pair = isinstance(fresh, EncoderDecoderCache)
        parts = [fresh.self_attention_cache, fresh.cross_attention_cache] if is_pair else [fresh]
        sizes = (batch_size, *(getattr(layer, "max_cache_len", None) for part in parts for layer in part.layers))
        if self.cache is None or sizes != self._sizes:
            self.cache, self._sizes = fresh, sizes
        else:
            self.cache.reset()
        for callback in self._on_emptied:
            callback()
        return self.cache
