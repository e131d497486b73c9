"""Walks autograd's graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from parallelx.utils.trees import tensors


def graph_nodes(tree: Any) -> set[Any]:
    return {get_gradient_edge(value).node for value in tensors(tree) if value.requires_grad}


def nodes_behind(tree: Any, given: Any = ()) -> Iterator[Any]:
    """The nodes that a backward from `tree` reaches, by ways that do not lead through the nodes `given`."""
    seen = set(given)
    waiting = [get_gradient_edge(each).node for each in tensors(tree) if each.requires_grad]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def other_leaves(loss: Any, given: set[Any]) -> list[torch.Tensor]:
    """The tensors that `loss` has gradients for by a way that does not lead through the nodes `given`."""
    return [node.variable for node in nodes_behind(loss, given) if hasattr(node, "variable")]
