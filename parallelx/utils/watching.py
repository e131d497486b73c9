"""Gives a recorder a module's whole output and its gradient, though this rank may have only a part of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Watched:
    """How to read one output whole. All ranks that hold a part of it must call `values` and `gradient` together."""

    values: Callable[[], torch.Tensor | None]
    # The tensor in this rank's graph, if there is one.
    own: torch.Tensor | None = None
    # From the gradient of `own` to that of the whole.
    gradient: Callable[[torch.Tensor], torch.Tensor] = lambda gradient: gradient
    # What takes the output's place, given a view of `own`.
    rebuilt: Callable[[torch.Tensor], torch.Tensor] = lambda view: view


# Takes the module's name and its output, while its hooks run.
OutputReader = Callable[[str, torch.Tensor], Watched]


def as_it_is(_name: str, output: torch.Tensor) -> Watched:
    return Watched(lambda: output, output)
