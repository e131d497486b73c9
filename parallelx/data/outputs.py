"""Joins the outputs for parts of a batch into the output for the whole."""

from typing import Any, TypedDict

import torch

from parallelx.utils.trees import leaves, map_leaves


class Rows(TypedDict):
    """A model's output, with how many targets its loss is the mean of."""

    output: Any
    targets: int


def join(parts: list[Rows]) -> Rows | None:
    if len(parts) <= 1:
        return parts[0] if parts else None
    targets = sum(part["targets"] for part in parts)

    def joined(values: tuple[Any, ...]) -> Any:
        if not isinstance(values[0], torch.Tensor):
            return values[0]
        if values[0].ndim:
            return torch.cat(values)
        weighted = [value * part["targets"] for value, part in zip(values, parts, strict=True) if part["targets"]]
        return sum(weighted) / targets if targets else values[0]

    columns = zip(*(leaves(part["output"]) for part in parts), strict=True)
    output = map_leaves(lambda _: joined(next(columns)), parts[0]["output"])
    return Rows(output=output, targets=targets)
