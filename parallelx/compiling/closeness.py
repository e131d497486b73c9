"""The classic test of a compiler: every element is close to the eager model's, by one fixed tolerance."""

import math
from collections.abc import Iterator

import torch

from parallelx.jobs.job import Job
from parallelx.result import Check
from parallelx.verdict.evidence import Evidence
from parallelx.verify.tolerance import verdict_on


def check_closeness(job: Job, evidence: Evidence, tolerance: float) -> Check:
    """As `torch.allclose` with this `rtol` and `atol`, on the outputs and the first step's gradients."""
    errors = dict(_errors(job, evidence))
    where = next((name for name, error in errors.items() if not error <= tolerance), None)
    return verdict_on("closeness", errors[where] if where else max(errors.values()), tolerance, where or "")


def _errors(job: Job, evidence: Evidence) -> Iterator[tuple[str, float]]:
    # The plain model's float32 training run has ReLUs flipped on purpose, to show the worst that rounding can do.
    plain = evidence.truth if job.trains and job.rounding == torch.float32 else evidence.plain
    ours = evidence.ours
    batch = job.workload.batches[job.workload.steps_done]
    mask = None if job.model.config.is_encoder_decoder else batch.get("attention_mask")
    for name in plain.values["outputs"]:
        yield name, _error(ours[name], plain[name], mask) if name in ours else math.inf
    for name in plain.names("grad"):
        expected = plain[f"grad.{name}"]
        yield name, _error(ours[f"grad.{name}"] if f"grad.{name}" in ours else torch.zeros_like(expected), expected)


def _error(actual: torch.Tensor, expected: torch.Tensor, mask: torch.Tensor | None = None) -> float:
    """The least tolerance, as both `rtol` and `atol`, at which the two are close where `mask` is set."""
    if actual.shape != expected.shape:
        return math.inf
    wide = torch.promote_types(actual.dtype, torch.float32)
    errors = (actual.to(wide) - expected).abs_().div_(expected.abs() + 1).masked_fill_(actual == expected, 0)
    if mask is not None and mask.shape == errors.shape[:2]:
        errors[mask == 0] = 0
    return float(errors.max())
