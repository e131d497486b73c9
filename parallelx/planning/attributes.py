"""Guesses which of a module's numbers are head counts and widths. The proof picks among the guesses."""

import inspect
import itertools
import re
from collections.abc import Iterator

from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import join, output_dim
from parallelx.planning.heads import Heads

# These can equal a head count or a width by chance, and are never divided.
_PER_HEAD_OR_UNRELATED = re.compile(
    r"idx|layer|position|window|chunk|block|bucket|len|rot|rope|rank|distance|per_head|proj_dim|_tp$"
    r"|kernel|conv\w*_width|(?<!all_)head_(dim|size)"
)
_MOST_GUESSES = 100


def guess_attributes(
    scope: nn.Module, heads: Heads, head_spans: list[tuple[int, int]], columns: list[Cut]
) -> Iterator[dict[str, list[int]]]:
    """Yield guesses, likeliest first, at which attributes to change and at each rank's values for them."""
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
    choices: dict[str, list[tuple[int, ...] | None]] = {}
    for path, value in numbers(scope).items():
        ordered = [ratio, *meanings] if "group" in path.rpartition(".")[2] else [*meanings, ratio]
        options = dict.fromkeys(
            tuple(local) if set(local) != {value} else None for whole, local in ordered if whole == value
        )
        if any(options):
            choices[path] = list(options | {None: None})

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
