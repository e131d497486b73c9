"""Makes a module see one rank's heads. The proof and the ranks run this same code."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.models.calls import argument_names
from parallelx.models.structure import owner
from parallelx.planning.plan import Argument, Split


def localise(
    scope: nn.Module, split: Split, rank: int, enter: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole
) -> contextlib.ExitStack:
    """Set the split's attributes to the rank's values, and hook the module to cut its arguments after `enter`.

    Closing the returned stack undoes both.
    """
    undo = contextlib.ExitStack()
    for path, values in split.attributes.items():
        *parents, name = path.split(".")
        holder: Any = functools.reduce(getattr, parents, scope)
        if not isinstance(holder, nn.Module):
            # A config is shared by the whole model, so this module gets a copy of its own.
            module = functools.reduce(getattr, parents[:-1], scope)
            undo.callback(setattr, module, parents[-1], holder)
            holder = copy.copy(holder)
            setattr(module, parents[-1], holder)
        undo.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, values[rank])

    names = argument_names(scope)

    def take_shard(name: str | None, value: Any) -> Any:
        argument = split.arguments.get(name or "")
        return _take(argument, value, rank, enter) if argument and isinstance(value, torch.Tensor) else value

    def cut_arguments(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        positional = tuple(take_shard(names[at] if at < len(names) else None, value) for at, value in enumerate(args))
        return positional, {name: take_shard(name, value) for name, value in kwargs.items()}

    if split.arguments:
        undo.enter_context(scope.register_forward_pre_hook(cut_arguments, with_kwargs=True))
    return undo


def keep_localised(scope: nn.Module, split: Split, rank: int) -> None:
    """Give the rank's attributes also to any module that later takes the place of one in `scope`.

    BigBird, for one, builds a new attention module from its config when it meets a short input.
    """
    for path, values in split.attributes.items():
        parent, _, name = path.rpartition(".")
        if parent and "config" not in parent.split("."):
            holder, child = owner(scope, parent)
            vars(holder).setdefault("_rank_attributes", {}).setdefault(child, {})[name] = values[rank]
            _watch_replacements()


@functools.cache
def _watch_replacements() -> None:
    def pass_on(holder: nn.Module, child: str, module: nn.Module | None) -> None:
        for name, value in vars(holder).get("_rank_attributes", {}).get(child, {}).items():
            if hasattr(module, name):
                setattr(module, name, value)

    nn.modules.module.register_module_module_registration_hook(pass_on)


def _take(argument: Argument, value: torch.Tensor, rank: int, enter: Callable) -> torch.Tensor:
    cut = argument.cut
    if argument.folded:
        unfolded = enter(value).unflatten(cut.dim, (-1, cut.size))
        return cut.along(cut.dim + 1).take(unfolded, rank).flatten(cut.dim, cut.dim + 1)
    # T5's first layer makes the position bias for all the others, so it arrives cut already.
    return cut.take(enter(value), rank) if value.shape[cut.dim] == cut.size else value
