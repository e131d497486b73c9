"""Finds the tensors in whatever a script's module takes or returns: containers, and objects of any class."""

import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from parallelx.models.structure import join

Change = Callable[[str, torch.Tensor], torch.Tensor]


def change_tensors(change: Change, value: Any, name: str = "", within: tuple[int, ...] = ()) -> Any:
    """Put `change(name, tensor)` in the place of each tensor, where `name` is its dotted path.

    Containers and objects are changed in place, since the script may hold them. Only a tuple is made anew.
    """
    if isinstance(value, torch.Tensor):
        return change(name or "0", value)
    if id(value) in within or (entries := _entries(value)) is None:
        return value
    changed = {
        key: new
        for key, old in list(entries.items())
        if (new := change_tensors(change, old, join(name, str(key)), (*within, id(value)))) is not old
    }
    if changed and isinstance(value, tuple):
        items = [changed.get(at, old) for at, old in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    holder: Any = value if isinstance(value, list | MutableMapping) else entries
    for key, new in changed.items():
        holder[key] = new
    return value


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    change_tensors(found.setdefault, value)
    return found


def left_on_modules(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The results that a forward has left in attributes, as a router may its auxiliary loss. Each has a name."""
    return {
        f"attribute.{join(path, attribute)}": (module, attribute)
        for path, module in model.named_modules()
        for attribute, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.grad_fn and not is_flat_view(value)
    }


def is_flat_view(tensor: torch.Tensor) -> bool:
    """Whether it is a weight as FSDP 1 keeps it in a module's attribute."""
    return hasattr(tensor._base, "_is_flat_param")


def is_cache(value: Any) -> bool:
    """Whether it is one of transformers' key/value caches."""
    return hasattr(type(value), "get_seq_length")


def _entries(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if callable(value) or isinstance(value, types.ModuleType) or is_cache(value):
        return None
    return getattr(value, "__dict__", None)
