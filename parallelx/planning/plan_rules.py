"""The rules that a user's splits must keep whatever the model computes: which cuts go together, and along what."""

import collections
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import aliases, ancestors, block_names, join, output_dim, owner
from parallelx.planning.plan import Split, TensorPlan
from parallelx.planning.split_pair import column_cuts

# The fields of a split that each kind reads, beside its scopes and cuts.
_FIELDS = {
    "paired": ("columns", "row", "shared", "shared_outputs", "attributes", "arguments"),
    "experts": ("shared",),
    "gathered": (),
    "embedding": (),
}


class WrongSplit(Exception):
    """Raised for a wrong split in a user's plan. The message names the module, the fault and the fix."""

    def __init__(self, scope: str, why: str) -> None:
        super().__init__(f"the split of {scope} is wrong, for {why}")


def check_rules(model: nn.Module, plan: TensorPlan) -> None:
    """Raise WrongSplit for the first rule that the plan breaks.

    The model must have every parameter that the plan cuts, in the size that the plan gives.
    """
    blocks = set(block_names(model))
    for split in plan.splits:
        for scope in split.scopes:
            _check_fields(split, scope, plan.ranks)
            if split.kind == "paired":
                _check_pair(model.get_submodule(scope), split, scope)
            elif split.kind != "experts":
                _check_single(model.get_submodule(scope), split, scope)
            for name in [*split.shared, *(name for name, cut in split.cuts.items() if cut.overlaps)]:
                if blocks.isdisjoint(ancestors(join(scope, name))):
                    raise WrongSplit(scope, f"ranks can share {name} only inside a block. Remove the split.")
    _check_each_weight_has_one_cut(model, plan)


def _check_fields(split: Split, scope: str, ranks: int) -> None:
    if unread := [name for name in _FIELDS["paired"] if getattr(split, name) and name not in _FIELDS[split.kind]]:
        raise WrongSplit(scope, f"a split of kind {split.kind} has no use for `{unread[0]}`. Remove that.")
    if both := [name for name in split.shared if name in split.cuts]:
        raise WrongSplit(scope, f"{both[0]} has a cut, so it is not whole on every rank. Take it out of `shared`.")
    if len(set(split.columns)) < len(split.columns) or split.row in split.columns:
        raise WrongSplit(scope, "it names a layer twice. Give each once, in `columns` or as the `row`.")
    for name, cut in split.cuts.items():
        if any(len(cut.index(rank).unique()) < cut.width(rank) for rank in range(ranks)):
            raise WrongSplit(scope, f"a rank holds some entries of {name} twice. Keep each rank's ranges apart.")
    counts = {name: len(values) for name, values in split.attributes.items()}
    counts |= {name: len(argument.cut.ranges) for name, argument in split.arguments.items()}
    if short := [name for name, count in counts.items() if count != ranks]:
        raise WrongSplit(scope, f"{short[0]} is given for {counts[short[0]]} ranks. Give it for each of {ranks}.")


def _check_pair(module: nn.Module, split: Split, scope: str) -> None:
    linears: dict[str, Any] = {name: each for name, each in module.named_modules() if output_dim(each) is not None}
    for name in [*split.columns, str(split.row), *split.shared_outputs]:
        if name not in linears:
            raise WrongSplit(scope, f"{name} is not one of its linear layers. Choose from: {', '.join(linears)}.")
    for name, layer in linears.items():
        cuts = {key: cut for key, cut in split.cuts.items() if key.rpartition(".")[0] == name}
        if name in split.columns:
            _check_outputs(layer, cuts, f"{name}.", scope)
        elif name == split.row:
            inputs = 1 - (output_dim(layer) or 0)
            if len(cuts) > 1 or cuts[f"{name}.weight"].dim != inputs:
                raise WrongSplit(scope, f"{name} is its row. Cut only its weight, along its inputs (dim {inputs}).")
        elif cuts:
            raise WrongSplit(scope, f"{name} is cut, but is neither a column nor the row. Add it to `columns`.")
    for name, (start, stop) in split.shared_outputs.items():
        if name in (*split.columns, split.row):
            raise WrongSplit(scope, f"{name} is cut, so no rank computes it whole. Take it out of `shared_outputs`.")
        width = linears[name].weight.shape[output_dim(linears[name])]
        if not 0 <= start < stop <= width:
            raise WrongSplit(scope, f"{name} has {width} outputs. Keep its `shared_outputs` within them.")


def _check_single(module: nn.Module, split: Split, scope: str) -> None:
    cut = split.cuts["weight"]
    if split.kind == "embedding":
        if not isinstance(module, nn.Embedding):
            raise WrongSplit(scope, "it is not an embedding. Remove the split, or give a linear layer kind gathered.")
        if len(split.cuts) > 1 or cut.dim != 0 or cut.overlaps or any(len(held) > 1 for held in cut.ranges):
            raise WrongSplit(scope, "each token must be on one rank. Give each rank one range of the weight's dim 0.")
        return
    if output_dim(module) is None:
        raise WrongSplit(scope, "only a linear layer can be gathered. Remove the split.")
    _check_outputs(module, split.cuts, "", scope)
    if not torch.equal(torch.cat([cut.index(rank) for rank in range(len(cut.ranges))]), torch.arange(cut.size)):
        raise WrongSplit(scope, "the ranks' outputs are joined in order. Start each range where the one before stops.")


def _check_outputs(layer: nn.Module, cuts: dict[str, Cut], prefix: str, scope: str) -> None:
    """Check that a layer which computes a shard of its outputs has its weight and bias cut alike, along them."""
    for name, expected in column_cuts(layer, cuts[f"{prefix}weight"], prefix).items():
        if name.endswith("weight") and cuts[name].dim != expected.dim:
            raise WrongSplit(scope, f"{name} must be cut along the layer's outputs. Set its dim to {expected.dim}.")
        if name not in cuts or _held(cuts[name]) != _held(expected):
            raise WrongSplit(scope, f"{name} is not cut like {prefix}weight. Give it the same ranges, along dim 0.")


def _check_each_weight_has_one_cut(model: nn.Module, plan: TensorPlan) -> None:
    counts = collections.Counter(
        join(scope, name) for split in plan.splits for scope in split.scopes for name in [*split.cuts, *split.shared]
    )
    cuts = plan.cuts()
    singles = {scope for split in plan.splits if split.kind in ("gathered", "embedding") for scope in split.scopes}
    for names in aliases(model).values():
        if not (named := [name for name in names if name in counts]):
            continue
        first, scope = named[0], named[0].rpartition(".")[0]
        # A module that the model holds twice has two names, and is split under one of them.
        holders = {owner(model, name)[0]: name for name in [*names, *named]}
        if sum(counts[name] for name in named) > sum(name in named for name in holders.values()):
            raise WrongSplit(scope, f"{first} is in the plan twice. Keep it in one split.")
        for holder, other in holders.items():
            # A head may keep its layer's bias under a name of its own too. A run shows whether it reads that.
            if other == first or first not in cuts or (scope in singles and not is_layer(holder)):
                continue
            if other not in cuts or (cuts[other].dim, _held(cuts[other])) != (cuts[first].dim, _held(cuts[first])):
                raise WrongSplit(scope, f"{first} is tied to {other}. Cut both alike, or neither.")
            if not {scope, other.rpartition(".")[0]} <= singles:
                raise WrongSplit(scope, f"{first} is tied to {other}, which a pair cannot allow. Remove the split.")


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or output_dim(module) is not None


def _held(cut: Cut) -> list[list[int]]:
    """Each rank's entries, which is the same for two ways of writing its ranges."""
    return [cut.index(rank).tolist() for rank in range(len(cut.ranges))]
