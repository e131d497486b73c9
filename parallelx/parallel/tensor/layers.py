"""Applies a tensor plan's splits. Modules keep their class and name; only the split layers' `forward` changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.errors import UserError
from parallelx.models.cut import Cut
from parallelx.models.experts import ROW_ALIGNMENT
from parallelx.models.structure import output_dim
from parallelx.parallel.linear import linear, use_our_linear
from parallelx.parallel.tensor.collectives import Collectives
from parallelx.parallel.tensor.greedy import LogitShards
from parallelx.planning.localise import keep_localised, localise
from parallelx.planning.plan import Split, TensorPlan
from parallelx.utils.trees import map_tensors


def split_layers(model: nn.Module, plan: TensorPlan, collectives: Collectives) -> None:
    """Make the layers expect their shard of the weights, which is loaded separately."""
    appliers = {"paired": _pair, "experts": _experts, "gathered": _gathered, "embedding": _embedding}
    for split in plan.splits:
        for scope in split.scopes:
            appliers[split.kind](model.get_submodule(scope), split, collectives)
    # Last, since a layer with shared outputs may itself be gathered.
    for split in plan.splits:
        for scope in split.scopes:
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
    transposed = output_dim(row) == 1

    def row_forward(input: torch.Tensor) -> torch.Tensor:
        if entered:
            entered.clear()
        output = collectives.reduce_row_output(linear(row, input, None, transposed=transposed))
        # After the sum, so that it counts once and every rank gets its whole gradient.
        return output if row.bias is None else output + row.bias.to(output.dtype)

    row.forward = row_forward


def _share_outputs(layer: nn.Module, start: int, stop: int, collectives: Collectives) -> None:
    forward = layer.forward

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
    forward, ranks = experts.forward, collectives.group.size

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
    if getattr(getattr(experts, "config", None), "_experts_implementation", None) not in ("grouped_mm", "auto"):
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
    forward, padding = embedding.forward, embedding.padding_idx
    embedding.padding_idx = padding - start if padding is not None and start <= padding < stop else None
    # Ids outside the vocabulary go to the first or last rank, whose lookup refuses them as the whole one would.
    lowest = start if start > 0 else torch.iinfo(torch.int32).min
    highest = stop if stop < cut.size else torch.iinfo(torch.int32).max

    def look_up(input: torch.Tensor) -> torch.Tensor:
        elsewhere = (input < lowest) | (input >= highest)
        found = forward((input - start).masked_fill(elsewhere, 0))
        return collectives.reduce_from_tensor_ranks(found.masked_fill(elsewhere.unsqueeze(-1), 0))

    embedding.forward = look_up
