"""A module's call: its arguments by name, and its tensors by paths such as `position_embeddings.0`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import nn

from parallelx.models.structure import recorded_outputs, text_config_of, transformers_model

Mapper = Callable[[str, torch.Tensor], torch.Tensor]


def forward_parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(type(model).forward).parameters


def without_cache(model: Any) -> dict[str, Any]:
    """The argument that stops a model from building a cache, if it would build one."""
    model = transformers_model(model)
    if (config := text_config_of(model)) is None or not hasattr(model, "can_generate"):
        return {}
    accepted = forward_parameters(model)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    caches = getattr(config, "use_cache", False) and takes_any
    return {"use_cache": False} if "use_cache" in accepted or caches else {}


def argument_names(module: nn.Module) -> list[str]:
    return list(forward_parameters(module))[1:]


def bound_arguments(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(module), args, strict=False)) | kwargs


def routed_arguments(experts: nn.Module, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a stack of experts, in order: the tokens, each one's experts, and their weights."""
    if not kwargs:
        return list(args)
    return [*args, *(kwargs[name] for name in argument_names(experts) if name in kwargs)]


def map_arguments(function: Mapper, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    names = positional_names(type(module).forward)
    return (
        tuple(_map(function, value, names[at] if at < len(names) else str(at)) for at, value in enumerate(args)),
        {name: _map(function, value, name) for name, value in kwargs.items()},
    )


def map_outputs(function: Mapper, output: Any) -> Any:
    return _map(function, output, "output")


@functools.cache
def positional_names(forward: Callable) -> list[str]:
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


def recorded_counts() -> dict[str, int]:
    return {kind: len(values) for kind, values in recorded_outputs().items()}


def recorded_since(counts: dict[str, int]) -> list[tuple[str, int]]:
    """The kind and number of each entry that transformers' hooks have collected since `recorded_counts`."""
    return [(kind, at) for kind, count in recorded_counts().items() for at in range(counts[kind], count)]
