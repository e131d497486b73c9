"""Walks the nested tuples, lists and dicts that modules take and return, and reads the tensors in them."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from typing import Any

import torch

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of `tree` with `function` applied to everything that is not a container."""
    if isinstance(tree, dict):
        items = {key: map_leaves(function, value) for key, value in tree.items()}
        # transformers' outputs are dicts and dataclasses at once.
        return type(tree)(**items) if is_dataclass(tree) else items
    if isinstance(tree, tuple | list) and not isinstance(tree, torch.Size):
        values = [map_leaves(function, value) for value in tree]
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    return function(tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def leaves(tree: Any) -> list[Any]:
    """Everything in `tree` that is not a container, in the order that `map_leaves` visits it."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, tuple | list) and not isinstance(tree, torch.Size):
        return [leaf for item in tree for leaf in leaves(item)]
    return [tree]


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes in row-major order. For a contiguous tensor on the CPU they are its own memory."""
    flat = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    if flat.nbytes and not flat.data_ptr():
        raise TypeError(f"A {type(flat).__name__} has no memory of its own to read.")
    buffer: Any = (ctypes.c_ubyte * flat.nbytes).from_address(flat.data_ptr())
    buffer.keeps_alive = flat
    return memoryview(buffer).cast("B")


def named_tensors(tree: Any, path: tuple = ()) -> list[tuple[tuple, torch.Tensor]]:
    """Each tensor with the keys and indices that lead to it."""
    if isinstance(tree, dict | tuple | list):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [found for key, item in items for found in named_tensors(item, (*path, key))]
    return [(path, tree)] if isinstance(tree, torch.Tensor) else []
