"""Applies a tensor plan's splits. Modules keep their class and name; only the split layers' `forward` changes."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.errors import UserError
from parallelx.models.calls import argument_names
from parallelx.models.cut import Cut
from parallelx.models.structure import GROUPED_EXPERTS, ROW_ALIGNMENT, output_dim, owner
from parallelx.parallel.comm.group import Group
from parallelx.parallel.matmul.linear import linear, use_our_linear
from parallelx.parallel.tensor.collectives import Collectives
from parallelx.planning.plan import Argument, Split, TensorPlan
from parallelx.utils.hooks import forward_of
from parallelx.utils.lazy import LazyTensor
from parallelx.utils.trees import map_tensors


def localise(
    scope: nn.Module, split: Split, rank: int, enter: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole
) -> contextlib.ExitStack:
    """Set the split's attributes to the rank's values, and hook the module to cut its arguments after `enter`.

    Closing the returned stack undoes both.
    """
    undo = contextlib.ExitStack()
    for path, values in split.attributes.items():
        *parents, name = path.split(".")
        holder: Any = functools.reduce(getattr, parents, scope)
        if not isinstance(holder, nn.Module):
            # A config is shared by the whole model, so this module gets a copy of its own.
            module = functools.reduce(getattr, parents[:-1], scope)
            undo.callback(setattr, module, parents[-1], holder)
            holder = copy.copy(holder)
            setattr(module, parents[-1], holder)
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, values[rank])

    names = argument_names(scope)

    def take_shard(name: str | None, value: Any) -> Any:
        argument = split.arguments.get(name or "")
        return _take(argument, value, rank, enter) if argument and isinstance(value, torch.Tensor) else value

    def cut_arguments(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        positional = tuple(take_shard(names[at] if at < len(names) else None, value) for at, value in enumerate(args))
        return positional, {name: take_shard(name, value) for name, value in kwargs.items()}

    if split.arguments:
        undo.enter_context(scope.register_forward_pre_hook(cut_arguments, with_kwargs=True))
    return undo


def keep_localised(scope: nn.Module, split: Split, rank: int) -> None:
    """Give the rank's attributes also to any module that later takes the place of one in `scope`.

    BigBird, for one, builds a new attention module from its config when it meets a short input.
    """
    for path, values in split.attributes.items():
        parent, _, name = path.rpartition(".")
        if parent and "config" not in parent.split("."):
            holder, child = owner(scope, parent)
            vars(holder).setdefault("_rank_attributes", {}).setdefault(child, {})[name] = values[rank]
            _watch_replacements()


@functools.cache
def _watch_replacements() -> None:
    def pass_on(holder: nn.Module, child: str, module: nn.Module | None) -> None:
        for name, value in vars(holder).get("_rank_attributes", {}).get(child, {}).items():
            if hasattr(module, name):
                setattr(module, name, value)

    nn.modules.module.register_module_module_registration_hook(pass_on)


def _take(argument: Argument, value: torch.Tensor, rank: int, enter: Callable) -> torch.Tensor:
    cut = argument.cut
    if argument.folded:
        unfolded = enter(value).unflatten(cut.dim, (-1, cut.size))
        return cut.along(cut.dim + 1).take(unfolded, rank).flatten(cut.dim, cut.dim + 1)
    # T5's first layer makes the position bias for all the others, so it arrives cut already.
    return cut.take(enter(value), rank) if value.shape[cut.dim] == cut.size else value


class LogitShards(LazyTensor):
    """Follows `generate` as it takes the last position, widens it and asks for the largest. All else gathers."""

    group: Group
    widths: list[int]

    @classmethod
    def of(cls, shard: torch.Tensor, group: Group, widths: list[int]) -> "LogitShards":
        lazy = cls.around(shard, (*shard.shape[:-1], sum(widths)), shard.dtype)
        lazy.group, lazy.widths = group, widths
        return lazy

    def compute(self) -> torch.Tensor:
        return torch.cat(self.group.gather_uneven(self.carrier, -1, self.widths), -1)

    def defer(self, func: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if self.computed is not None or not args or args[0] is not self:
            return None
        index = args[1] if name == "__getitem__" and isinstance(args[1], tuple) else ()
        is_position = self.ndim == 3 and len(index) == 2 and index[0] == slice(None) and isinstance(index[1], int)
        is_widening = name == "to" and kwargs.get("dtype") == torch.float32 and kwargs.get("device") == self.device
        if is_position or is_widening:
            return self.of(func(self.carrier, *args[1:], **kwargs), self.group, self.widths)
        return self._argmax() if name == "argmax" and len(args) == 1 and kwargs == {"dim": -1} else None

    def _argmax(self) -> torch.Tensor:
        """Of equal logits the first wins, and NaN wins over all, as on one device."""
        largest, place = self.carrier.max(-1)
        first = sum(self.widths[: self.group.rank])
        own = torch.stack([largest.double(), (place + first).double()], -1)
        offers = self.group.all_gather(own)
        return offers[..., 1].gather(0, offers[..., 0].argmax(0, keepdim=True))[0].long()


def split_layers(model: nn.Module, plan: TensorPlan, collectives: Collectives) -> None:
    """Make the layers expect their shard of the weights, which is loaded separately."""
    appliers = {"paired": _pair, "experts": _experts, "gathered": _gathered, "embedding": _embedding}
    for scope, split in plan.by_scope():
        appliers[split.kind](model.get_submodule(scope), split, collectives)
    # Last, since a layer with shared outputs may itself be gathered.
    for scope, split in plan.by_scope():
        for name, span in split.shared_outputs.items():
            _share_outputs(model.get_submodule(scope).get_submodule(name), *span, collectives)


def _pair(scope: nn.Module, split: Split, collectives: Collectives) -> None:
    localise(scope, split, collectives.rank, collectives.copy_to_tensor_ranks).pop_all()
    keep_localised(scope, split, collectives.rank)
    entered: list[tuple[torch.Tensor, torch.Tensor]] = []

    def enter(input: torch.Tensor) -> torch.Tensor:
        """Apply `copy_to_tensor_ranks` once for each distinct input.

        Columns that read the same tensor, as queries, keys and values do, share one all-reduce of its gradient.
        """
        if not input.requires_grad:
            return input
        if not entered or entered[0][0] is not input:
            entered[:] = [(input, collectives.copy_to_tensor_ranks(input))]
        return entered[0][1]

    def entering(forward: Callable) -> Callable:
        """Wrap a column's `forward` so that its input goes through `enter`.

        This is a closure, since dynamo tells partials apart by identity and would compile every block anew.
        """
        return lambda input: forward(enter(input))

    for name in split.columns:
        column = scope.get_submodule(name)
        use_our_linear(column)
        column.forward = entering(column.forward)

    row: Any = scope.get_submodule(str(split.row))
    transposed, unpatched = output_dim(row) == 1, type(row).forward

    def row_forward(input: torch.Tensor) -> torch.Tensor:
        if type(row).forward is not unpatched:
            raise UserError(f"{split.row} is split by its inputs, and cannot run a patched forward. Use a hook.")
        if entered:
            entered.clear()
        output = collectives.reduce_row_output(linear(row, input, None, transposed=transposed))
        # After the sum, so that it counts once and every rank gets its whole gradient.
        return output if row.bias is None else output + row.bias.to(output.dtype)

    row.forward = row_forward


def _share_outputs(layer: nn.Module, start: int, stop: int, collectives: Collectives) -> None:
    forward = forward_of(layer)

    def sharing(input: torch.Tensor) -> torch.Tensor:
        output = forward(input)
        if not output.requires_grad:
            return output
        shared = collectives.copy_to_tensor_ranks(output[..., start:stop])
        return torch.cat([output[..., :start], shared, output[..., stop:]], -1)

    layer.forward = sharing


def _gathered(layer: nn.Module, split: Split, collectives: Collectives) -> None:
    use_our_linear(layer)
    forward, widths = layer.forward, split.cuts["weight"].widths

    def gathering(input: torch.Tensor) -> torch.Tensor:
        shard = forward(collectives.copy_to_tensor_ranks(input))
        if not torch.compiler.is_compiling() and collectives.greedy_head is layer and all(widths):
            return LogitShards.of(shard, collectives.group, widths)
        return collectives.gather_from_tensor_ranks(shard, widths)

    layer.forward = gathering


def _experts(experts: Any, split: Split, collectives: Collectives) -> None:
    _refuse_unaligned(experts, split)
    forward, ranks = forward_of(experts), collectives.group.size

    @functools.wraps(forward)
    def summing(*args: Any, **kwargs: Any) -> torch.Tensor:
        args, kwargs = map_tensors(collectives.copy_to_tensor_ranks, (args, kwargs))
        biases = {name: experts._parameters[name] for name in split.shared}
        experts._parameters.update({name: bias / ranks for name, bias in biases.items()})
        try:
            return collectives.reduce_from_tensor_ranks(forward(*args, **kwargs))
        finally:
            experts._parameters.update(biases)

    experts.forward = summing


def _refuse_unaligned(experts: Any, split: Split) -> None:
    """Raise UserError for cuts that break the alignment that `grouped_mm` needs. Only a user's plan can have them."""
    if getattr(getattr(experts, "config", None), "_experts_implementation", None) not in GROUPED_EXPERTS:
        return
    for name, cut in split.cuts.items():
        unit = ROW_ALIGNMENT // experts.get_parameter(name).itemsize
        if cut.size % unit == 0 and any(width % unit for width in cut.widths):
            raise UserError(
                f"The plan cuts {split.scopes[0]}.{name} into widths {cut.widths}, but grouped_mm needs multiples of "
                f"{unit}. Correct its cuts, or drop parallel.plan to derive a plan."
            )


def _embedding(embedding: Any, split: Split, collectives: Collectives) -> None:
    cut: Cut = split.cuts["weight"]
    ((start, stop),) = cut.ranges[collectives.rank]
    forward, padding = forward_of(embedding), embedding.padding_idx
    embedding.padding_idx = padding - start if padding is not None and start <= padding < stop else None
    # Ids outside the vocabulary go to the first or last rank, whose lookup refuses them as the whole one would.
    lowest = start if start > 0 else torch.iinfo(torch.int32).min
    highest = stop if stop < cut.size else torch.iinfo(torch.int32).max

    def look_up(input: torch.Tensor) -> torch.Tensor:
        elsewhere = (input < lowest) | (input >= highest)
        found = forward((input - start).masked_fill(elsewhere, 0))
        return collectives.reduce_from_tensor_ranks(found.masked_fill(elsewhere.unsqueeze(-1), 0))

    embedding.forward = look_up
