"""Orders a batch's rows so that ranks and micro-batches, which take consecutive ones, get about equally many tokens."""

import itertools

import numpy

from parallelx.models.cut import spans


def balanced_order(tokens: list[int], ranks: int, microbatches: int) -> list[int]:
    """The rows, which have so many `tokens` each, in their new order. Each rank keeps its number of rows."""
    order = []
    for own in _balanced_groups(tokens, ranks):
        parts = _balanced_groups([tokens[row] for row in own], microbatches)
        order += [own[index] for index in itertools.chain(*parts)]
    return order


def _balanced_groups(tokens: list[int], count: int) -> list[list[int]]:
    """Groups of the sizes that `spans` gives. Each row, the longest first, joins the lightest group that has room."""
    if not tokens:
        return []
    sizes = [stop - start for start, stop in spans(len(tokens), min(count, len(tokens)))]
    groups: list[list[int]] = [[] for _ in sizes]
    loads = [0] * len(sizes)
    for row in sorted(range(len(tokens)), key=lambda row: -tokens[row]):
        with_room = (index for index, size in enumerate(sizes) if len(groups[index]) < size)
        lightest = min(with_room, key=lambda index: (loads[index], sizes[index]))
        groups[lightest].append(row)
        loads[lightest] += tokens[row]
    _swap_rows(groups, numpy.array(tokens))
    return [sorted(group) for group in groups]


def _swap_rows(groups: list[list[int]], tokens: numpy.ndarray) -> None:
    """Swap rows between the heaviest group and the lightest, for as long as that brings them closer."""
    while len(groups) > 1:
        heavy, light = (pick(groups, key=lambda group: tokens[group].sum()) for pick in (max, min))
        gap = tokens[heavy].sum() - tokens[light].sum()
        gaps = abs(gap - 2 * (tokens[heavy][:, None] - tokens[light]))
        if gaps.min() >= gap:
            return
        given, taken = divmod(int(gaps.argmin()), len(light))
        heavy[given], light[taken] = light[taken], heavy[given]
