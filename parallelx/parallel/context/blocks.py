"""Gives each block this rank's part of the sequence, and hands its outputs back as shards that pass for the whole."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import Cache, GradientCheckpointingLayer

from parallelx.errors import Unsupported
from parallelx.models.calls import map_arguments, map_outputs, recorded_counts, recorded_since
from parallelx.models.randomness import drops_rows
from parallelx.models.structure import block_names, join, recorded_outputs
from parallelx.parallel.context.mixers import part_of, prepare_mixers, shard_of
from parallelx.parallel.context.partition import ContextPartition, Peers, TensorPartition
from parallelx.parallel.context.running import Running, not_planned, running
from parallelx.parallel.context.shard import SequenceShard, TracedShard
from parallelx.planning.plan import BlockPlan, ContextPlan
from parallelx.utils.generators import own_stream, shared_stream
from parallelx.utils.hooks import forward_of, has_users_hooks, intercept_calls, replace_forward
from parallelx.utils.lazy import whole
from parallelx.utils.scopes import binding, temporarily
from parallelx.utils.trees import leaves, map_tensors, tensors

# Makes a shard of the plain tensor that carries its values.
Form = Callable[[torch.Tensor], torch.Tensor]
_KEYWORD = "parallelx_crossing"
_DIVIDED: contextvars.ContextVar["DividedBlocks | None"] = contextvars.ContextVar("divided blocks", default=None)


@dataclass
class _Crossing:
    """What a block's call and its `forward` tell each other.

    FSDP and activation checkpointing lie between the two. They take only plain tensors, and may run `forward` again.
    """

    running: Running
    # Whether the tensor ranks' shards may cross, or are gathered first.
    passes_shards: bool
    arguments: dict[str, Form] = field(default_factory=dict)
    outputs: dict[str, Form] = field(default_factory=dict)


class DividedBlocks:
    """Prepares a model's blocks for the context `plan`, and with `scatters` for sequence parallelism.

    Outside `dividing`, as in `generate`, every rank runs the whole sequence. `undo` restores the model.
    """

    def __init__(
        self, model: nn.Module, plan: ContextPlan | None, peers: Peers, *, scatters: bool, has_dropout: bool = True
    ) -> None:
        self._model, self._peers, self._scatters, self._has_dropout = model, peers, scatters, has_dropout
        self.undo = contextlib.ExitStack()
        plans = plan.by_block() if plan else {}
        names = block_names(model) if scatters else list(plans)
        for name in names:
            block = model.get_submodule(name)
            handler = functools.partial(self._call, block, plans.get(name))
            self.undo.enter_context(intercept_calls(block, "sequence", handler))
            self.undo.enter_context(replace_forward(block, self._forward(block)))
            if name not in plans:
                continue
            prepare_mixers(block, plans[name], self.undo)
            for module in filter(drops_rows, block.modules()):
                alike = functools.partial(_alike_on_all_ranks, forward_of(module))
                self.undo.enter_context(replace_forward(module, alike))
            for inner in plans[name].unproved:
                refuse = functools.partial(_refuse_a_part, join(name, inner))
                self.undo.enter_context(block.get_submodule(inner).register_forward_pre_hook(refuse))

    @contextlib.contextmanager
    def dividing(self) -> Iterator[None]:
        """Divide the sequence in the calls of the model, whose outputs are whole."""
        # Before FSDP's hook, which would gather them past the end of its unit.
        with binding(_DIVIDED, self), self._model.register_forward_hook(_gather_outputs, prepend=True):
            yield

    def _call(self, block: nn.Module, plan: BlockPlan | None, call: Callable, args: tuple, kwargs: dict) -> Any:
        if _DIVIDED.get() is not self:
            return call(*args, **kwargs)
        state = self._start(block, plan, args, kwargs)
        # A user's hook would mistake a tensor rank's positions for the whole sequence.
        passes_shards = not has_users_hooks(block) and "hidden_states" not in recorded_outputs()
        crossing = _Crossing(state, passes_shards)
        partition = state.partition
        planned = plan.signature.arguments if plan else {}

        def enter(path: str, value: torch.Tensor) -> torch.Tensor:
            at = planned.get(path)
            if partition and at and partition.is_whole(value, at):
                value = part_of(value, partition, at)
            return _carried(value, path, crossing.arguments, may_stay=crossing.passes_shards)

        def leave(path: str, value: torch.Tensor) -> torch.Tensor:
            if path in crossing.outputs:
                value = crossing.outputs[path](value)
            if not (partition and plan):
                return value
            known = plan.signature.outputs
            at = known[path] if path in known else partition.find_positions(value, state.rows)
            if at is None or not partition.is_part(value, at):
                return value
            return shard_of(value, partition, at)

        args, kwargs = map_arguments(enter, block, args, kwargs)
        before = recorded_counts()
        with state.entered():
            output = call(*args, **kwargs, **{_KEYWORD: crossing})
        if partition:
            _gather_recorded(state, partition, before)
        return map_outputs(leave, output)

    def _start(self, block: nn.Module, plan: BlockPlan | None, args: tuple, kwargs: dict[str, Any]) -> Running:
        """Decide how this call of the block runs.

        A cache, attention weights and users' hooks need the whole sequence. A very short one stays whole too.
        """
        undivided = Running(scatters=self._scatters)
        wants_weights = kwargs.get("output_attentions") or any("attentions" in kind for kind in recorded_outputs())
        if plan is None or wants_weights or _has_cache(args, kwargs):
            return undivided
        if any(map(has_users_hooks, block.modules())):
            return undivided
        found: dict[str, torch.Tensor] = {}
        map_arguments(found.setdefault, block, args, kwargs)
        path, at = next(iter(plan.signature.arguments.items()))
        if path not in found or found[path].ndim != at.ndim:
            return undivided
        shape = found[path].shape
        if not ContextPartition.can_divide(shape[at.dim], self._peers.size):
            return undivided
        # Again at each call, since BigBird, for one, builds a new attention module when it meets a short input.
        prepare_mixers(block, plan, self.undo)
        exchanges = {block.get_submodule(name): proved for name, proved in plan.attention.items()}
        partition = ContextPartition.of(self._peers, shape[at.dim])
        return Running(partition, shape[0] if at.dim else 1, exchanges, self._scatters)

    def _forward(self, block: nn.Module) -> Callable:
        forward = forward_of(block)

        def on_a_part(crossing: _Crossing, /, *args: Any, **kwargs: Any) -> Any:
            forms = crossing.arguments
            args, kwargs = map_arguments(lambda at, each: forms[at](each) if at in forms else each, block, args, kwargs)
            with contextlib.ExitStack() as stack:
                stack.enter_context(crossing.running.entered())
                if crossing.running.partition and block.training and self._has_dropout:
                    stack.enter_context(own_stream(tensors((args, kwargs))[0].device, self._peers.rank))
                if _checkpoints_in_forward(block):
                    stack.enter_context(temporarily(block, gradient_checkpointing=False))
                output = forward(*args, **kwargs)
            return map_outputs(
                lambda path, each: _carried(each, path, crossing.outputs, may_stay=crossing.passes_shards), output
            )

        @functools.wraps(forward)
        def choose(*args: Any, **kwargs: Any) -> Any:
            if (crossing := kwargs.pop(_KEYWORD, None)) is None:
                return forward(*args, **kwargs)
            run = functools.partial(on_a_part, crossing, **kwargs)
            trains = block.training and torch.is_grad_enabled()
            if _checkpoints_in_forward(block) and trains and not _has_cache(args, kwargs):
                # transformers' checkpoint goes around all this, so that the backward runs the block on its part again.
                return vars(block)["_gradient_checkpointing_func"](run, *args)
            return run(*args)

        return choose


def _has_cache(args: tuple, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(leaf, Cache) for leaf in leaves((args, kwargs)))


def _checkpoints_in_forward(block: nn.Module) -> bool:
    """Whether transformers checkpoints the block in its `forward`. Earlier versions do so in `__call__`."""
    is_on = isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing
    return is_on and "__call__" not in vars(GradientCheckpointingLayer)


def _carried(value: torch.Tensor, path: str, forms: dict[str, Form], *, may_stay: bool) -> torch.Tensor:
    """A plain tensor for `value`. A tensor rank's shard stays a part, and its form goes into `forms`.

    So do the attention weights of a traced module, which few callers read.
    """
    is_part = isinstance(value, TracedShard) or isinstance(getattr(value, "partition", None), TensorPartition)
    if may_stay and is_part and isinstance(value, SequenceShard) and value.is_intact:
        # For the hooks on the block that watch its output.
        forms[path] = vars(value.carrier)["sequence_form"] = value.form()
        return value.carrier
    return whole(value)


def _gather_recorded(state: Running, partition: ContextPartition, before: dict[str, int]) -> None:
    """Make whole the hidden states and router logits that transformers' hooks have collected inside a block."""

    def gather(kind: str, part: torch.Tensor) -> torch.Tensor:
        if (at := partition.find_positions(part, state.rows)) is None:
            raise Unsupported(f"The model's {kind} do not run along the sequence, so context ranks cannot join them.")
        return partition.gather_at(whole(part), at)

    recorded = recorded_outputs()
    for kind, number in recorded_since(before):
        if (kind, number) not in state.recorded_whole:
            recorded[kind][number] = map_tensors(functools.partial(gather, kind), recorded[kind][number])


def _gather_outputs(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    return map_outputs(lambda _, each: whole(each) if isinstance(each, SequenceShard) else each, output)


def _alike_on_all_ranks(forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with shared_stream(tensors((args, kwargs))[0].device):
        return forward(*args, **kwargs)


def _refuse_a_part(name: str, *_: Any) -> None:
    if running().partition:
        raise not_planned(name)
