"""Checks a plan that a user hands in: by rules for its cuts, and by a proof forward and backward."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import aliases, ancestors, block_names, join, output_dim, owner
from parallelx.planning.plan import Split, TensorPlan
from parallelx.planning.sketch import Sketch, close
from parallelx.planning.tensor.backward_proof import WrongSplit, check_backward
from parallelx.planning.tensor.pairs import Unsplittable
from parallelx.planning.tensor.planner import TensorPlanner, is_lookup
from parallelx.planning.tensor.proof import Proof
from parallelx.planning.tensor.split_pair import column_cuts
from parallelx.utils.hooks import replace_forward
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import tensors

# The fields of a split that each kind reads, beside its scopes and cuts.
_FIELDS = {
    "paired": ("columns", "row", "shared", "shared_outputs", "attributes", "arguments"),
    "experts": ("shared",),
    "gathered": (),
    "embedding": (),
}


def _check_rules(model: nn.Module, plan: TensorPlan) -> None:
    """Raise WrongSplit for the first rule that the plan breaks.

    The model must have every parameter that the plan cuts, in the size that the plan gives.
    """
    blocks = set(block_names(model))
    for scope, split in plan.by_scope():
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
                raise WrongSplit(
                    scope, f"{name} is its row-parallel layer. Cut only its weight, along its inputs (dim {inputs})."
                )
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
        join(scope, name) for scope, split in plan.by_scope() for name in [*split.cuts, *split.shared]
    )
    cuts = plan.cuts()
    singles = {scope for scope, split in plan.by_scope() if split.kind in ("gathered", "embedding")}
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
            if other == first or first not in cuts or (scope in singles and not _is_layer(holder)):
                continue
            if other not in cuts or (cuts[other].dim, _held(cuts[other])) != (cuts[first].dim, _held(cuts[first])):
                raise WrongSplit(scope, f"{first} is tied to {other}. Cut both alike, or neither.")
            if not {scope, other.rpartition(".")[0]} <= singles:
                raise WrongSplit(
                    scope,
                    f"{first} is tied to {other}, so it cannot be in a column/row-parallel pair. Remove the split.",
                )


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or output_dim(module) is not None


def _held(cut: Cut) -> list[list[int]]:
    """Each rank's entries, which is the same for two ways of writing its ranges."""
    return [cut.index(rank).tolist() for rank in range(len(cut.ranges))]


def prove_plan(model: nn.Module, sketch: Sketch, planner: TensorPlanner, plan: TensorPlan) -> None:
    """Raise WrongSplit unless a user's tensor plan keeps the rules and is right both forward and backward."""
    _check_rules(model, plan)
    if handed := sorted(sketch.handed_weights & _layer_weights(plan)):
        why = "the model may pass this weight straight to a kernel, without calling its layer. Remove the split."
        raise WrongSplit(handed[0], why)
    pairs = [split for split in plan.splits if split.kind == "paired"]
    proof = Proof(sketch, sketch.run, plan.ranks)
    if wrong := proof.first_wrong(pairs):
        raise WrongSplit(
            wrong.scopes[0],
            "the ranks' partial outputs do not sum to the whole. Correct its `cuts`, `attributes` and `arguments`.",
        )
    _check_pairs_ran(sketch, proof, pairs)
    check_backward(sketch, proof, pairs)
    for split in plan.splits:
        for scope in split.scopes:
            if split.kind == "experts":
                _check_experts(sketch, planner, split, scope)
            elif split.kind == "embedding" and not is_lookup(sketch.model.get_submodule(scope)):
                raise WrongSplit(scope, "it does more than look tokens up. Remove the split.")
        if split.kind in ("gathered", "embedding") and not _is_read_by_its_layers(sketch, split, split.scopes):
            alone = (scope for scope in split.scopes if not _is_read_by_its_layers(sketch, split, [scope]))
            why = "the model reads its weight itself, not through the layer. Remove the split."
            raise WrongSplit(next(alone, split.scopes[0]), why)


def _layer_weights(plan: TensorPlan) -> set[str]:
    """The cut parameters of the layers whose `forward` has a collective. The model may read a pair's others itself."""
    layers = plan.layers()
    return {name for name in plan.cuts() if name.rpartition(".")[0] in layers}


def _check_pairs_ran(sketch: Sketch, proof: Proof, pairs: list[Split]) -> None:
    """Raise WrongSplit for a pair that the proof did not cover.

    One that did not run, such as an idle expert, is proved only by a module of the same class with the same split.
    """
    kinds = [
        (scope, split.row, (type(sketch.model.get_submodule(scope)), dataclasses.replace(split, scopes=[])))
        for split in pairs
        for scope in split.scopes
    ]
    proved = [kind for scope, row, kind in kinds if proof.has_run(f"{scope}.{row}")]
    for scope, _, kind in kinds:
        if kind not in proved:
            raise WrongSplit(scope, "the inputs never run it, so it cannot be proved. Remove it, or give some that do.")


def _is_read_by_its_layers(sketch: Sketch, split: Split, scopes: list[str]) -> bool:
    """Whether the output holds when all but the layers themselves see a shard's shape, filled with NaN."""
    expected = tensors(sketch.run())[0]

    def with_whole(layer: nn.Module, whole: dict[str, Any], forward: Callable, *args: Any, **kwargs: Any) -> Any:
        with temporarily(layer, _parameters=whole):
            return forward(*args, **kwargs)

    layers = [sketch.model.get_submodule(scope) for scope in scopes]
    cuts = {id(layer.get_parameter(name)): cut for layer in layers for name, cut in split.cuts.items()}
    with contextlib.ExitStack() as stack:
        for module in sketch.model.modules():
            if _is_layer(module) and module not in layers:
                continue
            whole = module._parameters
            spoilt = {name: _nan_shard(each, cuts[id(each)]) for name, each in whole.items() if id(each) in cuts}
            stack.enter_context(temporarily(module, _parameters=whole | spoilt))
            if module in layers:
                forward = functools.partial(with_whole, module, whole, module.forward)
                stack.enter_context(replace_forward(module, forward))
        try:
            return close(tensors(sketch.run())[0], expected)
        except Exception:
            # A model that is given the wrong shapes can fail in any way at all.
            return False


def _nan_shard(whole: Any, cut: Cut) -> Any:
    return whole.new_full((), torch.nan).expand(whole.narrow(cut.dim, 0, cut.width(0)).shape)


def _check_experts(sketch: Sketch, planner: TensorPlanner, split: Split, scope: str) -> None:
    """Raise WrongSplit unless a user's split of stacked experts is right.

    The planner proves how the weights are packed. Any division of the inner features then holds, if all the weights
    follow it.
    """
    if scope not in sketch.experts:
        raise WrongSplit(scope, "it is not a stack of experts. Remove the split, or give it another kind.")
    try:
        proved, stack = planner.split_experts(scope), sketch.experts[scope]
    except Unsplittable as reason:
        raise WrongSplit(scope, f"{reason}. Remove the split.") from reason
    dims = {name: cut.dim for name, cut in proved.cuts.items()}
    if {name: cut.dim for name, cut in split.cuts.items()} != dims:
        listed = ", ".join(f"{name} along dim {dim}" for name, dim in dims.items())
        raise WrongSplit(scope, f"experts are cut along their inner width. Cut {listed}, and nothing else.")
    if set(split.shared) != set(proved.shared):
        fix = f"Set `shared` to [{', '.join(proved.shared)}]."
        raise WrongSplit(scope, f"each rank adds an equal part of every parameter that is not cut. {fix}")
    last = next(name for name, (_, parts) in reversed(stack.dims.items()) if parts == 1)
    if split.cuts[last].overlaps:
        raise WrongSplit(scope, f"features that two ranks hold would count twice. Keep the ranges of {last} apart.")
    interleaved = proved.cuts != stack.following(proved.cuts[last], interleaved=False)
    for name, cut in stack.following(split.cuts[last], interleaved=interleaved).items():
        if _held(split.cuts[name]) != _held(cut):
            ranges = str([[list(span) for span in held] for held in cut.ranges])
            raise WrongSplit(scope, f"{name} and {last} give a rank different features. Cut {name} at {ranges}.")
