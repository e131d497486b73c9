"""Finds Megatron-style pairs, in which column-parallel linear layers feed one row-parallel layer and nothing else.

Which gradients are not zero then shows a pair's heads, key/value groups and fused weights, none of them by name.
"""

import collections
import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import spans
from parallelx.models.structure import ancestors, common_ancestor, join, relative
from parallelx.planning.flow import Flow
from parallelx.planning.sketch import Sketch


@dataclass(frozen=True)
class Pair:
    """A row-parallel layer and the column-parallel layers that feed it.

    Names are relative to `scope`, the smallest module that holds all the layers.
    """

    scope: str
    row: str
    columns: tuple[str, ...]
    # Layers that feed both the row and its columns, as a latent key does.
    latents: tuple[str, ...]
    # Parameters between the columns and the row, and those of them that others use as well.
    parameters: tuple[str, ...]
    used_elsewhere: frozenset[str]
    # Full names of what reaches the row from outside the scope.
    outside: frozenset[str]


def find_pairs(flow: Flow, linears: set[str], blocks: set[str]) -> list[Pair]:
    """Find the candidate pairs among `linears`, the layers that may be split.

    A layer can appear in several pairs, of which one can be used.
    """
    # For each layer, the names of what it reads, and whether each is a call's output or else a parameter.
    inputs: dict[str, dict[str, bool]] = collections.defaultdict(dict)
    readers: dict[str, set[str | None]] = collections.defaultdict(set)
    for call in [*flow.calls, None]:
        for source in flow.reads(call):
            readers[source.name].add(call and call[1])
            if call:
                inputs[call[1]][source.name] = source.call is not None

    pairs = []
    for row, sources in inputs.items():
        columns = [name for name in sources if name in linears and readers[name] == {row}]
        if row not in linears or not columns:
            continue
        latents = [name for name in sources if name in linears - {*columns} and readers[name] <= {row, *columns}]
        scope = common_ancestor([row, *columns, *latents])
        others = [name for name in sources if name not in columns and name not in latents]
        inside = [name for name in others if scope in ancestors(name)]
        if blocks.isdisjoint(ancestors(scope)) or any(sources[name] for name in inside):
            continue
        pairs.append(
            Pair(
                scope=scope,
                row=relative(row, scope),
                columns=tuple(relative(name, scope) for name in columns),
                latents=tuple(relative(name, scope) for name in latents),
                parameters=tuple(relative(name, scope) for name in inside),
                used_elsewhere=frozenset(relative(name, scope) for name in inside if readers[name] != {row}),
                outside=frozenset(others) - {*inside},
            )
        )
    return pairs


class Unsplittable(Exception):
    """Raised when some layers cannot be split together. The message is the reason that the plan gives."""


@dataclass(frozen=True)
class Heads:
    """The head structure of a row layer's input: `count` heads of `size` features.

    The heads in one of `groups` share keys and values.

    In an MLP every feature is a head and a group of its own.
    """

    count: int
    size: int
    groups: int

    def spans_by_rank(self, ranks: int) -> list[tuple[int, int]]:
        """Each rank's span of heads: whole groups if there are enough, or else a part of one group."""
        per_group = self.count // self.groups
        if self.groups >= ranks:
            return [(start * per_group, stop * per_group) for start, stop in spans(self.groups, ranks)]
        head_spans = [
            (group * per_group + start, group * per_group + stop)
            for group, (first, last) in enumerate(spans(ranks, self.groups))
            for start, stop in spans(per_group, last - first)
        ]
        if self.count == 1:
            raise Unsplittable("every feature between its layers depends on all the others")
        if any(start == stop for start, stop in head_spans):
            raise Unsplittable(f"its {self.count} heads are too few for {ranks} ranks")
        return head_spans


class Dependence:
    """Finds by autograd what each feature of the row layer's input depends on.

    It runs the scope once, and keeps the graph from the row's input back to everything that it comes from.
    """

    def __init__(self, sketch: Sketch, pair: Pair, arguments: dict[str, Any]) -> None:
        scope = sketch.model.get_submodule(pair.scope)
        self._pair = pair
        self._generator = torch.Generator().manual_seed(0)
        self._inputs: dict[str, torch.Tensor] = {}
        self._leaves: list[tuple[str, torch.Tensor]] = [(name, scope.get_parameter(name)) for name in pair.parameters]
        self._leaves += [
            (name, value.detach().clone())
            for name, value in arguments.items()
            if isinstance(value, torch.Tensor) and value.is_floating_point()
        ]
        for _, leaf in self._leaves:
            leaf.requires_grad_()
        layers = [join(pair.scope, name) for name in (*pair.columns, *pair.latents, pair.row)]
        with sketch.hooks(layers, after=self._intercept), torch.enable_grad(), contextlib.suppress(_ReachedRow):
            scope(**arguments | {name: leaf.clone() for name, leaf in self._leaves if name in arguments})
        self.width = self._inputs[pair.row].shape[-1]

    def _intercept(self, layer: str, _: nn.Module, args: tuple, __: Any, output: torch.Tensor) -> torch.Tensor:
        name = relative(layer, self._pair.scope)
        self._inputs[name] = args[0]
        if name == self._pair.row:
            raise _ReachedRow
        # Small and positive, so that no ReLU, clamp or softmax hides a dependence behind a zero gradient.
        leaf = (0.1 + 0.4 * torch.rand(output.shape, generator=self._generator)).to(output.dtype).requires_grad_()
        self._leaves.append((name, leaf))
        return leaf.clone()

    def of(self, start: int, stop: int) -> dict[str, torch.Tensor]:
        """For each column, parameter and argument, which entries the row's features [start, stop) depend on."""
        return self._reached([self._inputs[self._pair.row][..., start:stop]])

    def of_columns(self) -> dict[str, torch.Tensor]:
        """Like `of`, for the inputs of the column layers."""
        return self._reached([self._inputs[name] for name in self._pair.columns if self._inputs[name].requires_grad])

    def _reached(self, outputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        if not outputs:
            return {}
        weights = [1 + torch.rand(out.shape, generator=self._generator).to(out.dtype) for out in outputs]
        leaves = [leaf for _, leaf in self._leaves]
        gradients = torch.autograd.grad(outputs, leaves, weights, retain_graph=True, allow_unused=True)
        reached: dict[str, torch.Tensor] = {}
        for (name, _), gradient in zip(self._leaves, gradients, strict=True):
            if gradient is not None:
                is_layer = name in self._pair.columns or name in self._pair.latents
                mask = used_along(gradient != 0, -1) if is_layer else gradient != 0
                reached[name] = reached[name] | mask if name in reached else mask
        return reached

    def heads(self) -> Heads:
        """Infer the heads and key/value groups from which column outputs the row's features share."""

        def features(index: int) -> torch.Tensor:
            reached = self.of(index, index + 1)
            return torch.cat([reached[name] for name in self._pair.columns])

        first, second = features(0), features(min(1, self.width - 1))
        if not (first & second).any():
            return Heads(self.width, 1, self.width)
        # The next feature of a head brings only its own value; the first of the next head brings a whole query.
        within_head = (second & ~first).sum()
        size = group = self.width
        for divisor in (d for d in range(2, self.width) if self.width % d == 0):
            other = features(divisor)
            if size == self.width and (other & ~first).sum() > within_head:
                size = divisor
            if divisor % size == 0 and not (other & first).any():
                group = divisor
                break
        return Heads(self.width // size, size, self.width // group)


class _ReachedRow(Exception):
    """Ends the scope's forward once the row's input is known."""


def used_along(mask: torch.Tensor, dim: int) -> torch.Tensor:
    """Which indices of `dim` have any entry set."""
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1)
