"""Proves a plan that a user hands in, forward and backward. A derived plan is right by how it is found."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.experts import ExpertStack
from parallelx.planning.backward_proof import check_backward
from parallelx.planning.find_pairs import Unsplittable
from parallelx.planning.plan import Split, TensorPlan
from parallelx.planning.plan_rules import WrongSplit, check_rules, is_layer
from parallelx.planning.proof import Proof
from parallelx.planning.sketch import Sketch, close
from parallelx.planning.tensor import TensorPlanner, is_lookup
from parallelx.utils.hooks import replace_forward
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import tensors


def prove_plan(model: nn.Module, sketch: Sketch, planner: TensorPlanner, plan: TensorPlan) -> None:
    """Raise WrongSplit unless a user's tensor plan keeps the rules and is right both forward and backward."""
    check_rules(model, plan)
    if handed := sorted(sketch.handed_weights & _layer_weights(plan)):
        why = "the model may hand this weight to a kernel, past its layer. Remove the split."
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
            if is_layer(module) and module not in layers:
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
    interleaved = proved.cuts != _following(stack, proved.cuts[last], interleaved=False)
    for name, cut in _following(stack, split.cuts[last], interleaved=interleaved).items():
        if not all(torch.equal(split.cuts[name].index(rank), cut.index(rank)) for rank in range(len(cut.ranges))):
            ranges = str([[list(span) for span in held] for held in cut.ranges])
            raise WrongSplit(scope, f"{name} and {last} give a rank different features. Cut {name} at {ranges}.")


def _following(stack: ExpertStack, features: Cut, *, interleaved: bool) -> dict[str, Cut]:
    """The cuts that leave each rank the given inner features, of every projection that a weight fuses."""

    def entries(rank: int, parts: int) -> list[int]:
        own, part = features.index(rank), torch.arange(parts)
        indices = own[:, None] * parts + part if interleaved else part[:, None] * stack.width + own
        return indices.flatten().tolist()

    return {
        name: Cut.of_indices(dim, parts * stack.width, (entries(rank, parts) for rank in range(len(features.ranges))))
        for name, (dim, parts) in stack.dims.items()
    }
