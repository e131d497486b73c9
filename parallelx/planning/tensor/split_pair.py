"""Turns a pair of column and row layers into a proved split."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import join, output_dim
from parallelx.planning.flow import Flow
from parallelx.planning.plan import Argument, Split
from parallelx.planning.sketch import Sketch, repeatably
from parallelx.planning.tensor.pairs import Dependence, Heads, Pair, Unsplittable, used_along
from parallelx.planning.tensor.proof import Proof
from parallelx.utils.trees import map_tensors

# An error below this is float64's rounding.
_EXACT = 1e-12
# These can equal a head count or a width by chance, and are never divided.
_PER_HEAD_OR_UNRELATED = re.compile(
    r"idx|layer|position|window|chunk|block|bucket|len|rot|rope|rank|distance|per_head|proj_dim|_tp$"
    r"|kernel|conv\w*_width|(?<!all_)head_(dim|size)"
)
_MOST_GUESSES = 100


def split_pair(sketch: Sketch, flow: Flow, pair: Pair, arguments: dict[str, Any], ranks: int) -> Split:
    """Derive and prove the split of a pair, or raise Unsplittable.

    `arguments` are those of one real call of the pair's scope.
    """
    scope = sketch.model.get_submodule(pair.scope)
    try:
        dependence = Dependence(sketch, pair, arguments)
        heads = dependence.heads()
    except (RuntimeError, TypeError, KeyError, IndexError) as error:
        raise Unsplittable("gradients do not reach from its output layer back to its input layers") from error
    head_spans = heads.spans_by_rank(ranks)
    features = [(start * heads.size, stop * heads.size) for start, stop in head_spans]
    reached = [dependence.of(*span) for span in features]

    split = Split("paired", [pair.scope], {}, list(pair.columns), pair.row)
    columns = [_cut([masks[name] for masks in reached], dim=0) for name in pair.columns]
    for name, cut in zip(pair.columns, columns, strict=True):
        if not all(cut.widths) or not cut.holders().all():
            raise Unsplittable(f"some outputs of {name} belong to no head")
        split.cuts |= column_cuts(scope.get_submodule(name), cut, f"{name}.")
    row_dim = 1 - (output_dim(scope.get_submodule(pair.row)) or 0)
    split.cuts[f"{pair.row}.weight"] = Cut(row_dim, dependence.width, tuple((span,) for span in features))
    _add_parameters(split, pair, reached)
    _add_latents(split, pair, dependence)
    # What the columns read is whole. If it also reaches the row another way, that way's gradient would not be summed.
    whole = dependence.of_columns() if pair.outside else {}
    names = [name for name in arguments if name in reached[0] and name not in whole]
    _add_arguments(split, names, reached, Cut(0, heads.count, tuple((span,) for span in head_spans)))
    cut_sources = {source.name for name in split.arguments for source in flow.sources_of(arguments[name])}
    if outside := pair.outside - cut_sources:
        raise Unsplittable(f"all its heads use {min(outside)}, which lies outside it")

    proof = Proof(sketch, lambda: repeatably(scope, map_tensors(torch.clone, arguments)), ranks)
    for guess in _guess_attributes(scope, heads, head_spans, columns):
        split.attributes = guess
        if proof.first_wrong([split]) is None:
            return _without_harmful_attributes(split, proof)
    raise Unsplittable("the ranks' partial outputs do not sum to the whole")


def _without_harmful_attributes(split: Split, proof: Proof) -> Split:
    """Drop each attribute whose removal more than halves the proof's error.

    A number that equals a head count by chance, and whose effect a norm all but cancels, gets past the proof.
    """
    error = proof.error
    for path in list(split.attributes):
        fewer = dataclasses.replace(split, attributes={key: v for key, v in split.attributes.items() if key != path})
        if error > _EXACT and proof.first_wrong([fewer]) is None and proof.error < error / 2:
            split, error = fewer, proof.error
    return split


def column_cuts(layer: nn.Module, outputs: Cut, prefix: str = "") -> dict[str, Cut]:
    """The cuts of a linear layer's parameters that leave each rank the given outputs."""
    cuts = {f"{prefix}weight": outputs.along(output_dim(layer) or 0)}
    if getattr(layer, "bias", None) is not None:
        cuts[f"{prefix}bias"] = outputs.along(0)
    return cuts


def _cut(masks: list[torch.Tensor], dim: int) -> Cut:
    held = [used_along(mask, dim).nonzero().flatten().tolist() for mask in masks]
    return Cut.of_indices(dim, masks[0].shape[dim], held)


def _differing_cut(masks: list[torch.Tensor]) -> Cut | None:
    """The cut along the first dim where the ranks use different entries, if there is one."""
    cuts = (_cut(masks, dim) for dim in range(masks[0].ndim))
    return next((cut for cut in cuts if len(set(cut.ranges)) > 1 and all(cut.widths) and cut.holders().all()), None)


def _add_parameters(split: Split, pair: Pair, reached: list[dict[str, torch.Tensor]]) -> None:
    for name in pair.parameters:
        cut = _differing_cut([masks[name] for masks in reached]) if name in reached[0] else None
        if name in pair.used_elsewhere and (cut is None or cut.overlaps):
            raise Unsplittable(f"{name} is used both by all its heads and elsewhere")
        if cut:
            split.cuts[name] = cut
        else:
            split.shared.append(name)


def _add_latents(split: Split, pair: Pair, dependence: Dependence) -> None:
    if not pair.latents:
        return
    direct = dependence.of(0, dependence.width)
    through_columns = dependence.of_columns()
    for name in pair.latents:
        ranges = _cut([direct[name]], 0).ranges[0] if name in direct else ()
        # A column sums its input's gradient already, and nothing may be summed twice.
        if len(ranges) != 1 or name not in through_columns or (direct[name] & through_columns[name]).any():
            raise Unsplittable(f"the outputs of {name} are used both by all its heads and by its other layers")
        split.shared_outputs[name] = ranges[0]


def _add_arguments(split: Split, names: list[str], reached: list[dict[str, torch.Tensor]], heads: Cut) -> None:
    for name in names:
        cut = _differing_cut([masks[name] for masks in reached])
        if cut is not None and cut.size % heads.size == 0:
            is_folded = cut.dim == 0 and (cut.size > heads.size or reached[0][name].ndim == 3)
            split.arguments[name] = Argument(heads.along(cut.dim), is_folded)


def _guess_attributes(
    scope: nn.Module, heads: Heads, head_spans: list[tuple[int, int]], columns: list[Cut]
) -> Iterator[dict[str, list[int]]]:
    """Guess, likeliest first, which attributes are head counts or widths, and each rank's values for them."""
    if heads.size == 1:
        yield {}
    per_group = heads.count // heads.groups
    queries = [stop - start for start, stop in head_spans]
    groups = [max(1, count // per_group) for count in queries]
    ratio = (per_group, [count // held for count, held in zip(queries, groups, strict=True)])
    meanings = [
        (heads.count, queries),
        (heads.groups, groups),
        (heads.count * heads.size, [count * heads.size for count in queries]),
        (heads.groups * heads.size, [count * heads.size for count in groups]),
        *((cut.size, cut.widths) for cut in columns),
    ]
    # For each attribute, the ranks' values under each meaning that it could have. None leaves it as it is.
    choices: dict[str, list[tuple[int, ...] | None]] = {}
    for path, value in numbers(scope).items():
        ordered = [ratio, *meanings] if "group" in path.rpartition(".")[2] else [*meanings, ratio]
        options = [None if set(local) == {value} else tuple(local) for whole, local in ordered if whole == value]
        if any(options):
            choices[path] = list(dict.fromkeys([*options, None]))

    likeliest = {path: options[0] for path, options in choices.items()}
    changes = (
        dict(zip(paths, picks, strict=True))
        for count in range(len(choices) + 1)
        for paths in itertools.combinations(choices, count)
        for picks in itertools.product(*(choices[path][1:] for path in paths))
    )
    for change in itertools.islice(changes, _MOST_GUESSES):
        yield {path: list(values) for path, values in (likeliest | change).items() if values}


def numbers(scope: nn.Module) -> dict[str, int]:
    """The integers that the scope's modules keep, or read from their config."""
    found = {}
    for path, module in scope.named_modules():
        if output_dim(module) is not None or isinstance(module, nn.Embedding):
            continue
        values = dict(vars(module))
        if config := values.get("config"):
            values |= {
                f"config.{name}": vars(config).get(config.attribute_map.get(name, name))
                for name in _names_used(type(module))
            }
        for name, value in values.items():
            if type(value) is int and not _PER_HEAD_OR_UNRELATED.search(name):
                found[join(path, name)] = value
    return found


def _names_used(cls: type) -> list[str]:
    methods = [inspect.unwrap(method) for name, method in vars(cls).items() if name != "__init__" and callable(method)]
    return [name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names]
