"""Lets attention see the whole sequence from a part of it. The model's own attention function and mask do the work."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from parallelx.errors import Unsupported
from parallelx.models.cut import Cut, spans
from parallelx.parallel.context.partition import ContextPartition, with_backward
from parallelx.planning.plan import Exchange
from parallelx.utils.scopes import binding

# Queries, keys and values are [rows, heads, positions, features], and the output is [rows, positions, heads, features].
_HEADS, _POSITIONS = 1, 2
# The names under which the function's own first arguments may come.
_ARGUMENTS = ("query", "key", "value", "attention_mask")

_HANDLER: contextvars.ContextVar[Callable | None] = contextvars.ContextVar("attention handler", default=None)


def intercepting_attention(handler: Callable | None) -> contextlib.AbstractContextManager:
    """Send the calls of transformers' attention interface to `handler(function, module, query, key, value, ...)`."""
    _install()
    return binding(_HANDLER, handler)


@functools.cache
def _install() -> None:
    """Patch transformers' lookup of attention functions.

    Registering one of ours would not do: eager attention is each model's own, and its name decides the mask.
    """
    get_interface = AttentionInterface.get_interface

    @functools.wraps(get_interface)
    def intercepted(*args: Any, **kwargs: Any) -> Callable:
        function = get_interface(*args, **kwargs)
        handler = None if torch.compiler.is_compiling() else _HANDLER.get()
        return functools.partial(handler, function) if handler else function

    AttentionInterface.get_interface = intercepted


def attend(
    partition: ContextPartition,
    exchanges: Collection[Exchange],
    function: Callable,
    module: nn.Module,
    *args: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The attention output at this rank's positions, by the best of `exchanges` that its heads and kernel allow."""
    query, key, value, mask, *rest = *args, *(options.pop(name, None) for name in _ARGUMENTS[len(args) :])
    if query.ndim != 4 or query.shape[_POSITIONS] != partition.width:
        raise Unsupported(f"The queries of {type(module).__name__} do not run along the sequence.")
    call = _Attention(partition, function, module, mask, rest, options)
    # A layer may reuse the keys of one that had the whole sequence.
    has_all_keys = "cross" in exchanges or key.shape[_POSITIONS] != partition.width
    can_keep_queries = ("keys" in exchanges or "cross" in exchanges) and call.takes_any_queries
    heads, ranks = key.shape[_HEADS], partition.peers.size
    divides = heads % ranks == 0 or (heads >= ranks and not can_keep_queries)
    if "heads" in exchanges and divides and not has_all_keys:
        return call.by_heads(query, key, value), None
    if not has_all_keys:
        key, value = (partition.gather(each, _POSITIONS) for each in (key, value))
    if can_keep_queries:
        return call.by_keys(query, key, value), None
    return call.on_every_rank(query, key, value), None


@dataclass
class _Attention:
    """One call of an attention function, whose mask and options are for the whole sequence."""

    partition: ContextPartition
    function: Callable
    module: Any
    mask: Any
    rest: list[Any]
    options: dict[str, Any]

    @property
    def takes_any_queries(self) -> bool:
        """Whether the queries may be any positions. Fused kernels assume consecutive ones for padding and windows."""
        return self.function is sdpa_attention_forward or "eager" in getattr(self.function, "__name__", "")

    def by_heads(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Exchange heads for positions, before and after. A key/value head stays with its queries."""
        peers, positions = self.partition.peers, self.partition.cut
        shards = spans(key.shape[_HEADS], peers.size)

        def heads_of(tensor: torch.Tensor) -> Cut:
            group = tensor.shape[_HEADS] // key.shape[_HEADS]
            return Cut(_HEADS, tensor.shape[_HEADS], tuple(((start * group, stop * group),) for start, stop in shards))

        heads = heads_of(query)

        def own_heads(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim == 4:
                dim = _HEADS
            elif tensor.ndim == 1 and tensor.is_floating_point():
                # Such as attention sinks. A vector of integers has the bounds of packed documents.
                dim = 0
            else:
                return tensor
            return heads.along(dim).take(tensor, peers.rank) if tensor.shape[dim] == heads.size > 1 else tensor

        query, key, value = [self._recut(at, positions.along(_POSITIONS), heads_of(at)) for at in (query, key, value)]
        output = self._run(query, key, value, own_heads, for_all_queries=True)
        return self._recut(output, heads.along(2), positions.along(1))

    def by_keys(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """This rank's queries against all keys."""
        partition, options = self.partition, self.options
        is_causal = options.get("is_causal")
        if is_causal is None:
            is_causal = getattr(self.module, "is_causal", True)
        if self.function is sdpa_attention_forward and self.mask is None and is_causal:
            if options.get("position_bias") is None and not self.rest:
                return self._causal(query, key, value)
            own = partition.cut.index(partition.peers.rank, query.device)
            self.mask = (own[:, None] >= torch.arange(key.shape[_POSITIONS], device=query.device))[None, None]

        def own_queries(tensor: torch.Tensor) -> torch.Tensor:
            return partition.take(tensor, -2) if tensor.ndim > 2 and tensor.shape[-2] == partition.length else tensor

        return self._run(query, key, value, own_queries)

    def on_every_rank(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """All queries against all keys, which is always right and saves nothing."""
        query = self.partition.gather(query, _POSITIONS)
        return self.partition.take(self._run(query, key, value, lambda each: each, for_all_queries=True), 1)

    def _run(self, query: Any, key: Any, value: Any, take: Callable, *, for_all_queries: bool = False) -> torch.Tensor:
        def taken(given: Any) -> Any:
            return take(given) if isinstance(given, torch.Tensor) else given

        partition = self.partition
        options = {name: taken(given) for name, given in self.options.items()}
        ids = options.get("position_ids")
        # Flash attention finds packed documents by these.
        if for_all_queries and not self.takes_any_queries and ids is not None and ids.shape[-1] == partition.width:
            options["position_ids"] = partition.gather(ids, -1)
        return self.function(self.module, query, key, value, *map(taken, [self.mask, *self.rest]), **options)[0]

    def _recut(self, shard: torch.Tensor, held: Cut, wanted: Cut) -> torch.Tensor:
        """From a shard under `held` to one under `wanted`, by all-to-all."""
        peers = self.partition.peers

        def move(tensor: torch.Tensor, held: Cut, wanted: Cut) -> torch.Tensor:
            def shape(source: int, target: int) -> list[int]:
                sizes = list(tensor.shape)
                sizes[held.dim], sizes[wanted.dim] = held.widths[source], wanted.widths[target]
                return sizes

            return held.join(peers.all_to_all([wanted.take(tensor, rank) for rank in range(peers.size)], shape))

        return with_backward(shard, lambda each: move(each, held, wanted), lambda each: move(each, wanted, held))

    def _causal(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """What transformers' SDPA does without a mask. Each span of queries sees the keys up to its end."""
        own = self.partition.cut.ranges[self.partition.peers.rank]
        settings = {"dropout_p": self.options.get("dropout", 0.0), "scale": self.options.get("scaling")}
        outputs = []
        for (_, stop), queries in zip(own, query.split([stop - start for start, stop in own], _POSITIONS), strict=True):
            output = _causal_from_the_end(queries, key[:, :, :stop], value[:, :, :stop], settings)
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)


def _causal_from_the_end(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, settings: dict) -> torch.Tensor:
    """Causal attention whose queries are the last positions of the keys, with no queries x keys mask in memory."""
    queries, keys, device = query.shape[_POSITIONS], key.shape[_POSITIONS], query.device.type
    attention: Any = functools.partial(nn.functional.scaled_dot_product_attention, **settings)
    # Autocast would copy the mask, and does not reach the CUDA kernels from here.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    query, key, value = (each.to(dtype) for each in (query, key, value))
    groups = query.shape[_HEADS] // key.shape[_HEADS]
    if groups > 1 and (device != "cpu" and dtype.itemsize > 2):
        # Only the 16-bit kernel takes grouped heads.
        key, value = (each.repeat_interleave(groups, _HEADS) for each in (key, value))
    is_grouped = query.shape[_HEADS] != key.shape[_HEADS]
    if device != "cpu":
        return attention(query, key, value, attn_mask=causal_lower_right(queries, keys), enable_gqa=is_grouped)
    # With the queries reversed, the mask depends only on the sum of its indices, and so is a view of one line.
    line = query.new_zeros(queries + keys - 1)
    line[keys:] = -torch.inf
    mask = line.as_strided((queries, keys), (1, 1))
    return attention(query.flip(_POSITIONS), key, value, attn_mask=mask, enable_gqa=is_grouped).flip(_POSITIONS)
