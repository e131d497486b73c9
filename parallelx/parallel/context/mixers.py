"""Runs the modules of a block that cannot simply be given a part of the sequence, since they mix or count positions."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported
from parallelx.models.calls import map_arguments, map_outputs, recorded_counts, recorded_since
from parallelx.parallel.context.attention import attend, intercepting_attention
from parallelx.parallel.context.partition import ContextPartition
from parallelx.parallel.context.running import Running, running
from parallelx.parallel.context.shard import SequenceShard, TracedShard
from parallelx.planning.plan import BlockPlan, CallLayout, Positions
from parallelx.utils.hooks import forward_of, replace_forward
from parallelx.utils.lazy import whole
from parallelx.utils.trees import map_tensors, tensors

_PLANNED: weakref.WeakSet[Callable] = weakref.WeakSet()


def prepare_mixers(block: nn.Module, plan: BlockPlan, undo: contextlib.ExitStack) -> None:
    """Give the modules that the plan names the `forward` that it asks for, unless they have it."""
    wrappers: list[tuple[Any, Callable]] = [
        (plan.gathered, gathering),
        (plan.traced, _tracing),
        (plan.per_position, _on_a_part),
    ]
    for signatures, wrapper in wrappers:
        for name, signature in signatures.items():
            module = block.get_submodule(name)
            if not is_planned(module.forward):
                forward = wrapper(module, signature)
                _PLANNED.add(forward)
                undo.enter_context(replace_forward(module, forward))


def is_planned(forward: Callable | None) -> bool:
    return forward in _PLANNED


def gathering(module: nn.Module, signature: CallLayout, *, traces: bool = False) -> Callable:
    """The module's `forward`, with the whole sequence before it and this rank's part taken after it.

    With `traces`, shards stand in for the whole.
    """
    forward = forward_of(module)

    def on_the_whole(*args: Any, **kwargs: Any) -> Any:
        outer = running()
        if (partition := outer.partition) is None:
            return forward(*args, **kwargs)

        def gather(path: str, value: torch.Tensor) -> torch.Tensor:
            at = signature.arguments.get(path)
            if not (at and partition.is_part(value, at)):
                return value
            return shard_of(value, partition, at, TracedShard) if traces else partition.gather_at(whole(value), at)

        def take(path: str, value: torch.Tensor) -> torch.Tensor:
            if path not in signature.outputs:
                raise Unsupported(f"{type(module).__name__} returns more than when the context axis was planned.")
            at = signature.outputs[path]
            return part_of(value, partition, at) if at and partition.is_whole(value, at) else value

        args, kwargs = map_arguments(gather, module, args, kwargs)
        before = recorded_counts()
        inner = replace(outer, partition=None, traced_from=outer if traces else None)
        with inner.entered(), intercepting_attention(functools.partial(_attend, outer) if traces else None):
            output = forward(*args, **kwargs)
        if outer.must_stay_divided and not isinstance(tensors(output)[0], TracedShard):
            raise RuntimeError("The module computed the whole sequence.")
        outer.recorded_whole.update(recorded_since(before))
        return map_outputs(take, output)

    return on_the_whole


_tracing = functools.partial(gathering, traces=True)


def shard_of(part: torch.Tensor, partition: ContextPartition, at: Positions, kind: Any = SequenceShard) -> torch.Tensor:
    """What passes for the whole: a shard if it can have its positions there, and otherwise the whole itself."""
    if at.folded or at.dim == at.ndim - 1:
        return partition.gather_at(whole(part), at)
    return kind.of(part, partition, at.dim)


def part_of(value: torch.Tensor, partition: ContextPartition, at: Positions) -> torch.Tensor:
    if isinstance(value, SequenceShard) and _is_shard(value, partition, at):
        return value.part
    return partition.take_at(whole(value), at)


def _is_shard(value: torch.Tensor, partition: ContextPartition, at: Positions) -> bool:
    wanted = None if at.folded else (partition, at.dim - at.ndim, at.ndim)
    return isinstance(value, SequenceShard) and value.is_intact and (value.partition, value.along, value.ndim) == wanted


def _on_a_part(module: nn.Module, signature: CallLayout) -> Callable:
    """The `forward` of a layer in a traced module that treats each position alone, and so is given the part itself."""
    forward = forward_of(module)
    first = next(iter(signature.arguments.values()))

    def on_a_part(*args: Any, **kwargs: Any) -> Any:
        outer = running().traced_from
        if not (outer and (partition := outer.partition) and _is_shard(tensors((args, kwargs))[0], partition, first)):
            return forward(*args, **kwargs)

        def take(path: str, value: torch.Tensor) -> torch.Tensor:
            at = signature.arguments.get(path)
            return part_of(value, partition, at) if at and partition.is_whole(value, at) else whole(value)

        def trace(path: str, value: torch.Tensor) -> torch.Tensor:
            return shard_of(value, partition, at, TracedShard) if (at := signature.outputs[path]) else value

        args, kwargs = map_arguments(take, module, args, kwargs)
        with outer.entered():
            return map_outputs(trace, forward(*args, **kwargs))

    return on_a_part


def _attend(outer: Running, function: Callable, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A traced module's call of the attention interface."""
    partition, exchanges = outer.partition, outer.exchanges.get(module)
    given = tensors((args, kwargs))[:3]
    assert partition is not None
    is_divided = [_is_shard(each, partition, Positions(2, 4)) for each in given]
    if not (exchanges and is_divided[0]):
        return function(module, *map_tensors(whole, args), **map_tensors(whole, kwargs))
    # Queries, keys and values stay divided if all three are, and otherwise only the queries.
    divided = given if all(is_divided) else given[:1]
    parts = {id(each): vars(each)["part"] for each in divided}
    args, kwargs = map_tensors(lambda each: whole(parts.get(id(each), each)), (args, kwargs))
    return TracedShard.of(attend(partition, exchanges, function, module, *args, **kwargs)[0], partition, 1), None
