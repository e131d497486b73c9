"""What the compiler did on each rank, and what that means for the verdict and the metrics."""

from dataclasses import dataclass, field
from typing import Any

from parallelx.result import Check


@dataclass
class Compilation:
    seconds: float = 0.0
    graphs: int = 0
    graph_breaks: int = 0
    recompiles: int = 0
    # Graphs that came from inductor's cache on disk.
    cache_hits: int = 0
    # Where and why the rank did not run the compiled code that it should have.
    faults: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def check_compiled(ranks: list[Compilation]) -> Check:
    faults = [
        (where, f"on rank {rank}, {why}") for rank, each in enumerate(ranks) for where, why in each.faults.items()
    ]
    if faults:
        return Check("compiled", False, len(faults), 0, *faults[0])
    return Check("compiled", True, 0, 0, detail="every call of the compiled parts ran a graph")


def compile_metrics(ranks: list[Compilation]) -> dict[str, Any]:
    """The compiler's metrics, each the largest over the ranks."""
    return {
        "compile_seconds": max(rank.seconds for rank in ranks),
        "compiled_graphs": max(rank.graphs for rank in ranks),
        "graph_breaks": max(rank.graph_breaks for rank in ranks),
        "recompiles": max(rank.recompiles for rank in ranks),
        "compile_cache_hits": max(rank.cache_hits for rank in ranks),
    }
