"""The static cache that a compiler and a captured decoding step share."""

from types import SimpleNamespace
from unittest.mock import Mock

from parallelx.backends.kept_cache import KeptCache


def model_with_a_cache():
    return SimpleNamespace(_prepare_static_cache=lambda batch_size: Mock(layers=[]))


def test_a_cache_that_two_keep_is_emptied_once():
    model, callbacks = model_with_a_cache(), [Mock(), Mock()]
    for callback in callbacks:
        KeptCache.keep(model, callback)
    cache = model._prepare_static_cache(batch_size=1)
    assert model._prepare_static_cache(batch_size=1) is cache
    assert cache.reset.call_count == 1
    assert [callback.call_count for callback in callbacks] == [2, 2]
    assert model._prepare_static_cache(batch_size=2) is not cache


def test_a_dropped_capture_does_not_leave_its_cache_to_the_compiler():
    """The capture replaces the cache's sliding-window layers."""
    model, compiler, capture = model_with_a_cache(), Mock(), Mock()
    KeptCache.keep(model, compiler)
    kept = KeptCache.keep(model, capture)
    captured = model._prepare_static_cache(batch_size=1)
    kept.release(capture)
    compiled = model._prepare_static_cache(batch_size=1)
    assert compiled is not captured and model._prepare_static_cache(batch_size=1) is compiled
    assert capture.call_count == 1
    kept.release(compiler)
    assert model._prepare_static_cache(batch_size=1) is not model._prepare_static_cache(batch_size=1)
