"""Names what is wrong with a step's gradients.

The usual faults all leave a weighted sum of the micro-batches' true gradients and of the step before's. Each of those
is replayed once, and least squares finds their weights in the ranks' gradient.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.weighting import Weighting, normalised
from parallelx.reporting.text import count
from parallelx.verify.compact import sample_of

# How many values of a gradient are fitted, over all parameters.
_SAMPLED = 2**18
# The fit must account for all but this share of the error.
_UNEXPLAINED = 0.25


def sampled(gradients: Mapping[str, torch.Tensor], sizes: Mapping[str, int]) -> torch.Tensor:
    """A sample of the gradients in `sizes` as one vector, scaled to have about their norm. A missing one is zero."""
    size, parts = max(256, _SAMPLED // len(sizes)), []
    for name, numel in sizes.items():
        values = sample_of(gradients[name], size).double() if name in gradients else torch.zeros(min(size, numel))
        parts.append(values * math.sqrt(numel / max(1, len(values))))
    return torch.cat(parts)


@dataclass
class Fit:
    """The ranks' gradient as a sum of the micro-batches' parts of the true one, and of the earlier step's gradient."""

    parts: torch.Tensor
    actual: torch.Tensor
    # What each part, and the earlier gradient, is multiplied by. On one device that is 1, and 0.
    factors: list[float]
    carried: float
    residual: float

    @classmethod
    def of(cls, parts: Iterable[torch.Tensor], actual: torch.Tensor, earlier: torch.Tensor | None) -> "Fit":
        own = torch.stack(list(parts), 1)
        terms = torch.cat([own, (torch.zeros_like(actual) if earlier is None else earlier)[:, None]], 1)
        # Solving for the error shares it evenly among micro-batches that have the same rows.
        error = (actual - own.sum(1)).nan_to_num(0, 0, 0)
        solution = torch.linalg.lstsq(terms, error[:, None], rcond=1e-6, driver="gelsd").solution[:, 0]
        residual = float((terms @ solution - error).norm() / own.sum(1).norm())
        return cls(own, actual, (1 + solution[:-1]).tolist(), float(solution[-1]), residual)

    def distance(self, factors: list[float], to: torch.Tensor | None = None) -> float:
        """The relative distance from the parts' sum with these `factors` to the true gradient, or to `to`."""
        truth = self.parts.sum(1)
        summed = self.parts @ torch.tensor(factors, dtype=torch.float64)
        return float((summed - (truth if to is None else to)).norm() / truth.norm())

    def explains(self, noise: float) -> bool:
        error = self.distance([1.0] * len(self.factors), self.actual)
        return self.residual <= max(_UNEXPLAINED * error, 2 * noise)


def as_in_script(weighting: Weighting) -> list[float]:
    """The factors that the script's weights lead to, apart from one that is common to all."""
    if not weighting.checks_loss:
        return [1.0] * len(weighting.batches)
    return [
        own / right for own, right in zip(normalised(weighting.in_script), normalised(weighting.expected), strict=True)
    ]


def diagnose(fit: Fit, weighting: Weighting, findings: ScriptFindings) -> bool:
    """Add the known faults that the fit shows to `findings`, and return whether there are any."""
    room = max(1e-5, 4 * fit.residual)
    found = _lost(fit, weighting) or _reweighted(fit, weighting, room)
    if abs(fit.carried) > max(0.2, room):
        found["gradients not cleared"] = "each step's gradient still has the previous step's in it."
    for fault, seen in found.items():
        # Micro-batches that never ran backward leave the others' weights short of one.
        if not (fault.startswith("scaled") and "micro-batches lost" in findings.diagnoses):
            findings.diagnose(fault, seen)
    return bool(found)


def _lost(fit: Fit, weighting: Weighting) -> dict[str, str]:
    kept = [abs(factor / own) for factor, own in zip(fit.factors, as_in_script(weighting), strict=True)]
    lost = [batch for batch, each in zip(weighting.batches, kept, strict=True) if each < max(0.1 * max(kept), 1e-3)]
    if not lost:
        return {}
    if lost == [batch for batch in weighting.batches if batch.data_rank]:
        return {"gradients not synchronised": "the gradients are those of the first rank's rows alone."}
    numbers = ", ".join(map(str, sorted({batch.number + 1 for batch in lost})))
    seen = f"the gradient lacks {len(lost)} of a step's {len(kept)} micro-batches (on a rank, number {numbers})."
    return {"micro-batches lost": seen}


def _reweighted(fit: Fit, weighting: Weighting, room: float) -> dict[str, str]:
    """The faults in how the micro-batches are weighted: unevenly, by a common factor, or both.

    Uneven weights at the losses are no fault if the fit shows that the script corrects them afterwards.
    """
    options = [(as_in_script(weighting), _misweighted(fit, weighting)), ([1.0] * len(fit.factors), {})]
    ratios = [([each / own for each, own in zip(fit.factors, base, strict=True)], found) for base, found in options]
    own, found = min(ratios, key=lambda pair: max(pair[0]) - min(pair[0]))
    if max(own) - min(own) > max(room, 0.02) * abs(max(own)):
        return {}
    factor = sum(own) / len(own)
    return found | (_scaled(factor, weighting, room) if abs(factor - 1) > room else {})


def _misweighted(fit: Fit, weighting: Weighting) -> dict[str, str]:
    if not weighting.checks_loss or weighting.are_like(weighting.in_script, weighting.expected):
        return {}
    factors = as_in_script(weighting)
    size = f"{100 * fit.distance(factors):.3g}%"
    effect = (
        f"The micro-batches have {min(weighting.targets)} to {max(weighting.targets)} targets. Some targets count "
        f"{max(factors) / min(factors):.3g} times as much as others, and the gradient is off by {size}."
    )
    if kind := weighting.mean_of_means():
        return {"mean of means": f"the loss is a mean of each {kind}'s mean. {effect}"}
    return {"wrong weights on micro-batches": f"the losses are not weighted by their targets. {effect}"}


def _scaled(factor: float, weighting: Weighting, room: float) -> dict[str, str]:
    ranks, parts = weighting.data_ranks, weighting.accumulation
    size = max(factor, 1 / factor) if factor > 0 else math.nan
    how = f"the gradients are {size:.3g} times too {'large' if factor > 1 else 'small'}"
    by_ranks = {"scaled by the number of ranks": f"{how}, and there are {count(ranks, 'data rank')}."}
    by_parts = {"scaled by the accumulation steps": f"{how}, and each rank accumulates {parts} micro-batches."}

    def is_size(number: int) -> bool:
        return number > 1 and math.isclose(size, number, rel_tol=max(room, 0.05))

    # The weights at the losses do not show what is done with the gradients afterwards.
    is_in_loss = weighting.checks_loss and math.isclose(sum(weighting.in_script), factor, rel_tol=0.1)
    if is_size(ranks) and is_size(parts) and is_in_loss:
        either = f"{how}. That is the number of data ranks, and of accumulation steps too; one of them is the cause."
        return dict.fromkeys([*by_ranks, *by_parts], either)
    if is_size(ranks) or is_size(parts):
        return by_ranks if is_size(ranks) else by_parts
    if is_size(ranks * parts):
        return by_ranks | by_parts
    return {"scaled loss": f"the gradients are {factor:.4g} times one device's."}
