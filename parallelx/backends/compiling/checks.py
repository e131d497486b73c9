"""What the compiler did on each rank, and what that means for the verdict and the metrics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.jobs.job import Job
from parallelx.result import Check
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.evidence import Evidence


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


def check_closeness(job: Job, evidence: Evidence, tolerance: float) -> Check:
    """As `torch.allclose` with this `rtol` and `atol`, on the outputs and the first step's gradients."""
    errors = dict(_errors(job, evidence))
    where = next((name for name, error in errors.items() if not error <= tolerance), None)
    check = verdict_on("closeness", errors[where] if where else max(errors.values()), tolerance, where or "")
    check.where_kind = "output" if where in evidence.truth else None
    return check


def _errors(job: Job, evidence: Evidence) -> Iterator[tuple[str, float]]:
    # The plain model's float32 training run has ReLUs flipped on purpose, to show the worst that rounding can do.
    plain = evidence.truth if job.trains and job.rounding == torch.float32 else evidence.plain
    actual = evidence.actual
    batch = job.workload.batches[job.workload.steps_done]
    mask = None if job.model.config.is_encoder_decoder else batch.get("attention_mask")
    for name in plain.values["outputs"]:
        yield name, _error(actual[name], plain[name], mask) if name in actual else math.inf
    gradients = actual.readers("grad")
    for name, read in plain.readers("grad").items():
        yield name, _error(gradients[name]() if name in gradients else torch.zeros_like(read()), read())


def _error(actual: torch.Tensor, expected: torch.Tensor, mask: torch.Tensor | None = None) -> float:
    """The least tolerance, as both `rtol` and `atol`, at which the two are close where `mask` is set."""
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.promote_types(actual.dtype, torch.float32)
    errors = (actual.to(wide) - expected).abs_().div_(expected.abs() + 1).masked_fill_(actual == expected, 0)
    if mask is not None and mask.shape == errors.shape[:2]:
        errors[mask == 0] = 0
    return float(errors.max())
