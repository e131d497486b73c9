"""Follows the autograd graph outside the watched calls: the script's own loss, and the weights that it reads itself."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from parallelx.check.loss_terms import LossGraph, Term, join_of
from parallelx.check.record import Backward, WatchedCall
from parallelx.check.watch.calls import Seed
from parallelx.check.watch.engines.base import whole
from parallelx.utils.hooks import nodes_from

_FOLLOWED = "parallelx has followed it"


class OuterGraph:
    """Follows one rank's graph.

    `on_read` gets each parameter that the script reads, and whether the gradient from that read can be had by itself.
    It returns the function that is to take that gradient, or None.
    """

    def __init__(
        self,
        on_read: Callable[[torch.Tensor, bool], Callable[[torch.Tensor], None] | None],
        recording: Callable[[], contextlib.AbstractContextManager],
    ) -> None:
        self._on_read, self._recording = on_read, recording
        # The sequence numbers of the nodes that each call has made.
        self._inside: list[range] = []

    @contextlib.contextmanager
    def inside_a_call(self) -> Iterator[None]:
        first = torch.autograd._get_sequence_nr()
        yield
        self._inside.append(range(first, torch.autograd._get_sequence_nr()))

    def follow_inputs(self, call: WatchedCall, inputs: list[torch.Tensor]) -> None:
        nodes = _nodes_of(inputs)
        for seed in _seeds_behind(nodes):
            seed.call.nonlinear.add(seed.output)
            call.is_fed = True
        self._follow(nodes)

    def follow_loss(self, roots: list[torch.Tensor]) -> Backward:
        """Put hooks on the loss's terms, which give each to the last call that it comes from."""
        nodes = _nodes_of(roots)
        graph = LossGraph.behind(nodes, _is_seed)
        backward = Backward(bool(graph.others), graph.has_other_likelihood, is_separable=not graph.others)
        for seed in _seeds_behind([*graph.terms, *graph.others]):
            # An engine's node may join all of a call's outputs, so that the search reaches more than the gradient does.
            if seed.output not in seed.call.scalars or seed not in graph.stops:
                seed.call.nonlinear.add(seed.output)
        for node, read in graph.terms.items():
            seeds = _seeds_behind([node])
            backward.is_separable &= len({seed.call for seed in seeds}) == 1
            if seeds:
                last = max(seeds, key=lambda seed: seed._sequence_nr())
                node.register_prehook(functools.partial(self._note_term, last.call, read))
            else:
                backward.has_other_terms = True
        if len(nodes) == 1 and (join := join_of(nodes[0])):
            join.register_prehook(functools.partial(self._note_join, backward))
        self._follow(nodes)
        return backward

    def _follow(self, roots: list[Any]) -> None:
        """Report the parameters that these nodes lead to. No node is followed twice."""
        nodes = list(nodes_from(roots, lambda each: _is_seed(each) or _FOLLOWED in each.metadata))
        for node in nodes:
            if isinstance(leaf := getattr(node, "variable", None), nn.Parameter):
                if node in roots:
                    self._on_read(leaf, False)
            elif not _is_seed(node) and _FOLLOWED not in node.metadata:
                self._hook_reads(node)

    def _hook_reads(self, node: Any) -> None:
        node.metadata[_FOLLOWED] = True
        # The gradient that leaves a node inside a call is partly that of the call's outputs.
        is_outside = not any(node._sequence_nr() in numbers for numbers in self._inside)
        for at, (earlier, _) in enumerate(node.next_functions):
            leaf = getattr(earlier, "variable", None)
            if isinstance(leaf, nn.Parameter) and (take := self._on_read(leaf, is_outside)):
                node.register_hook(functools.partial(_pass_on, take, at))

    def _note_term(self, call: WatchedCall, read: Callable[[torch.Tensor], Term], gradients: tuple) -> None:
        if gradients[0] is not None:
            with self._recording():
                call.terms.append(read(whole(gradients[0])))

    def _note_join(self, backward: Backward, gradients: tuple) -> None:
        if gradients[0] is not None and not gradients[0].ndim:
            backward.joint_weight = float(whole(gradients[0]))


def _pass_on(take: Callable[[torch.Tensor], None], at: int, gradients: tuple, _: tuple) -> None:
    if gradients[at] is not None:
        take(gradients[at])


def _nodes_of(values: Iterable[Any]) -> list[Any]:
    return [get_gradient_edge(each).node for each in values if isinstance(each, torch.Tensor) and each.requires_grad]


def _is_seed(node: Any) -> bool:
    return isinstance(node, Seed._backward_cls)


def _seeds_behind(nodes: list[Any]) -> list[Any]:
    return [node for node in nodes_from(nodes, _is_seed) if _is_seed(node)]
