"""Finds Megatron-style pairs: column-parallel linear layers that feed one row-parallel layer and nothing else."""

import collections
from dataclasses import dataclass

from parallelx.models.structure import ancestors, common_ancestor, relative
from parallelx.planning.flow import Flow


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
