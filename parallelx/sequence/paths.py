"""Names the tensors in a module's arguments and outputs by paths such as `position_embeddings.0`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import nn

OUTPUT = "output"

Mapper = Callable[[str, torch.Tensor], torch.Tensor]


def map_arguments(function: Mapper, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    names = _names(type(module).forward)
    return (
        tuple(_map(function, value, names[at] if at < len(names) else str(at)) for at, value in enumerate(args)),
        {name: _map(function, value, name) for name, value in kwargs.items()},
    )


def map_outputs(function: Mapper, output: Any) -> Any:
    return _map(function, output, OUTPUT)


@functools.cache
def _names(forward: Callable) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _map(function: Mapper, tree: Any, path: str) -> Any:
    """A container in which nothing changes stays the same object, since layers may pass values on through it."""
    if isinstance(tree, torch.Tensor):
        return function(path, tree)
    if not isinstance(tree, dict | tuple | list):
        return tree
    before = dict(tree.items() if isinstance(tree, dict) else enumerate(tree))
    after = {key: _map(function, value, f"{path}.{key}") for key, value in before.items()}
    if all(after[key] is value for key, value in before.items()):
        return tree
    if isinstance(tree, dict):
        return type(tree)(**after) if is_dataclass(tree) else after
    return type(tree)(*after.values()) if hasattr(tree, "_fields") else type(tree)(after.values())
