"""Splits mixture-of-experts weights that are stacked in one tensor. Every rank holds a share of every expert."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from parallelx.models.cut import Cut
from parallelx.planning.heads import Unsplittable
from parallelx.planning.plan import Split
from parallelx.planning.proof import close
from parallelx.planning.sketch import Sketch, repeatably
from parallelx.utils.trees import map_tensors


def split_experts(sketch: Sketch, name: str, arguments: dict[str, Any], ranks: int) -> Split:
    """Prove a packing on the sketch's narrowed experts, and return its cuts at their real width."""
    module, stack = sketch.model.get_submodule(name), sketch.experts[name]
    if not arguments:
        raise Unsplittable("its experts did not run")
    if stack.width < ranks * stack.unit:
        raise Unsplittable(f"its experts are too narrow for {ranks} shares that keep the alignment of grouped_mm")
    whole = repeatably(module, map_tensors(torch.clone, arguments))
    # Biases added after the last product are not cut. Each rank adds an equal part of them.
    scaled = [key for key, _ in module.named_parameters(recurse=False) if key not in stack.dims]
    for interleaved in (False, True):
        cuts = stack.cuts(stack.narrow_width, ranks, interleaved=interleaved)
        with contextlib.suppress(RuntimeError, TypeError):
            total = sum(
                repeatably(module, map_tensors(torch.clone, arguments)) for _ in _as_ranks(module, cuts, scaled, ranks)
            )
            if isinstance(whole, torch.Tensor) and close(torch.as_tensor(total), whole):
                aligned = stack.cuts(stack.width, ranks, interleaved=interleaved, unit=stack.unit)
                return Split("experts", [name], aligned, shared=scaled)
    raise Unsplittable("the ranks' partial outputs do not sum to the whole")


def _as_ranks(module: Any, cuts: dict[str, Cut], scaled: list[str], ranks: int) -> Iterator[int]:
    original: dict[str, Any] = dict(module._parameters)
    try:
        for rank in range(ranks):
            shares = {key: cut.take(original[key], rank) for key, cut in cuts.items()}
            module._parameters |= shares | {key: original[key] / ranks for key in scaled}
            yield rank
    finally:
        module._parameters |= original
