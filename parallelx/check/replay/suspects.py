"""Names what is wrong with a step's gradients.

The usual faults all leave a weighted sum of the micro-batches' true gradients and of the step before's. Each of those
is replayed once, and least squares finds their weights in the ranks' gradient.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from parallelx.check.record import RecordedStep
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.weighting import BY_RANKS, BY_STEPS, Weighting, normalised
from parallelx.errors import Unsupported
from parallelx.jobs.reporting.text import count
from parallelx.verdict.compare.gradients import GradientVerdict
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.judge import StepVerdict
from parallelx.verdict.record.step import StepRecord
from parallelx.verdict.record.tensor_file import LazyTensors, sample_of
from parallelx.verdict.replay import Replayer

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
    pairs = zip(normalised(weighting.in_script), normalised(weighting.expected), strict=True)
    return [own / right for own, right in pairs]


def diagnose(fit: Fit, weighting: Weighting, findings: ScriptFindings) -> bool:
    """Add the known faults that the fit shows to `findings`, and return whether there are any."""
    room, framework = max(1e-5, 4 * fit.residual), findings.framework
    found = _lost(fit, weighting) or _as_one_cause(_reweighted(fit, weighting, room, framework), weighting, framework)
    if abs(fit.carried) > max(0.2, room):
        found["gradients not cleared"] = "each step's gradient still includes the previous step's."
    for fault, seen in found.items():
        # Micro-batches that never ran backward leave the others' weights short of one.
        if not (fault.startswith("scaled") and "micro-batches lost" in findings.diagnoses):
            findings.diagnose(fault, seen)
    return bool(found)


def _lost(fit: Fit, weighting: Weighting) -> dict[str, str]:
    kept = [abs(factor / own) for factor, own in zip(fit.factors, as_in_script(weighting), strict=True)]
    lost = [batch for batch, each in zip(weighting.batches, kept, strict=True) if each < max(0.1 * max(kept), 1e-9)]
    if not lost:
        return {}
    if lost == [batch for batch in weighting.batches if batch.data_rank]:
        return {"gradients not synchronised": "the gradients are those of the first rank's rows alone."}
    numbers = ", ".join(map(str, sorted({batch.number + 1 for batch in lost})))
    seen = f"the gradient lacks {len(lost)} of a step's {len(kept)} micro-batches (on a rank, number {numbers})."
    return {"micro-batches lost": seen}


def _reweighted(fit: Fit, weighting: Weighting, room: float, framework: str | None) -> dict[str, str]:
    """The faults in how the micro-batches are weighted: unevenly, by a common factor, or both.

    Uneven weights at the losses are no fault if the fit shows that the script corrects them afterwards.
    """
    options = [(as_in_script(weighting), _misweighted(fit, weighting)), ([1.0] * len(fit.factors), {})]
    ratios = [([each / own for each, own in zip(fit.factors, base, strict=True)], found) for base, found in options]
    own, found = min(ratios, key=lambda pair: max(pair[0]) - min(pair[0]))
    if max(own) - min(own) > max(room, 0.02) * abs(max(own)):
        return {}
    factor = sum(own) / len(own)
    return found | (_scaled(factor, weighting, room, framework) if abs(factor - 1) > room else {})


def _misweighted(fit: Fit, weighting: Weighting) -> dict[str, str]:
    if not weighting.checks_loss or weighting.are_like(weighting.in_script, weighting.expected):
        return {}
    factors = as_in_script(weighting)
    size = f"{100 * fit.distance(factors):.3g}%"
    effect = (
        f"The micro-batches have {min(weighting.targets):g} to {max(weighting.targets):g} target tokens. Some tokens "
        f"count {max(factors) / min(factors):.3g} times as much as others, and the gradient is off by {size}."
    )
    if kind := weighting.mean_of_means():
        return {"mean of means": f"the loss is a mean of each {kind}'s mean. {effect}"}
    return {"wrong weights on micro-batches": f"the losses are not weighted by their target tokens. {effect}"}


def _scaled(factor: float, weighting: Weighting, room: float, framework: str | None) -> dict[str, str]:
    ranks, parts = weighting.data_ranks, weighting.accumulation
    size = max(factor, 1 / factor) if factor > 0 else math.nan
    how = f"the gradients are {size:.3g} times too {'large' if factor > 1 else 'small'}"
    faults = weighting.scaled_by(factor, room)
    # The weights at the losses do not show what is done with the gradients afterwards.
    is_in_loss = weighting.checks_loss and math.isclose(sum(weighting.in_script), factor, rel_tol=0.1)
    if faults == [BY_STEPS] and ranks == parts:
        # A loop of one's own more often forgets that ranks average. A framework divides by the steps itself.
        faults = [BY_STEPS if is_in_loss and (factor > 1 or framework) else BY_RANKS]
        how += f" (there are {ranks} data ranks and {parts} accumulation steps, and either could be the cause)"
    if faults == ["scaled loss"]:
        return {"scaled loss": f"the gradients are {factor:.4g} times one device's."}
    if faults == [BY_RANKS]:
        return {BY_RANKS: f"{how}, and there are {count(ranks, 'data rank')}."}
    divided = "not divided by the accumulation steps" if factor > 1 else "divided by the accumulation steps twice"
    also = f", and is off by the {ranks} data ranks too" if BY_RANKS in faults else ""
    return {BY_STEPS: f"{how}. The loss is {divided} ({parts} on each rank){also}."}


def _as_one_cause(found: dict[str, str], weighting: Weighting, framework: str | None) -> dict[str, str]:
    """A mean loss that is not weighted at all is too large, and a mean of means too. That gets one diagnosis."""
    fault = weighting.unweighted(framework)
    if fault is None or found.keys().isdisjoint([BY_STEPS, BY_RANKS]):
        return found
    subject = "each micro-batch's mean loss"
    if framework == "Trainer":
        subject = "Trainer expects a loss that is divided by num_items_in_batch, and this one ignores that count. So it"
    divisor = "the accumulation steps" if fault == BY_STEPS else "the number of ranks"
    factors = [f"{weighting.accumulation} accumulation steps"] if fault == BY_STEPS else []
    if sum(weighting.in_script) > 1.5 * weighting.accumulation:
        factors.append(f"{weighting.data_ranks} ranks")
    size = f"{sum(weighting.in_script):.3g} times too large ({' x '.join(factors)})"
    seen = f"{subject} is not divided by {divisor}, and the gradients are {size}."
    if "mean of means" in found:
        fewest, most = min(weighting.targets), max(weighting.targets)
        seen += f" A token also counts up to {most / fewest:.3g} times as much as another, as in a mean of means."
    return {fault: seen}


@dataclass
class GradientDiagnosis:
    index: int
    step: RecordedStep
    earlier: RecordedStep | None
    weighting: Weighting
    record: StepRecord
    verdict: StepVerdict
    replayer: Replayer
    findings: ScriptFindings

    def run(self, gradients: GradientVerdict) -> None:
        """Add the known faults to the findings. Raises Unsupported if a difference may be what the script means."""
        # Only the micro-batches that reach this model have a part in its gradient.
        own = [any(call.model == self.index for call in batch.calls) for batch in self.weighting.batches]
        self.weighting = self.weighting.only(own)
        if wrong := {layer.name for layer in gradients.layers if not (layer.error or 0) <= (layer.limit or 0)}:
            self._diagnose(gradients, wrong)
        elif gradients.check.passed:
            self._check_weights_within_noise()

    def _fit(self, without: set[str]) -> Fit:
        parameters, names = self.step.first.parameters, self.step.updated_names(self.index)
        sizes = {own: math.prod(parameters[name].weight.shape) for own, name in names.items() if own not in without}
        of_calls = (
            sampled(each, sizes)
            for each in self.replayer.each_call(self.record, is_truth=not self.verdict.shares_forward)
        )
        counts = (sum(call.model == self.index for call in batch.calls) for batch in self.weighting.batches)
        parts = [torch.stack(list(itertools.islice(of_calls, number))).sum(0) for number in counts]
        earlier = None
        if self.earlier:
            names = {own: name for own, name in names.items() if name in self.earlier.first.parameters}
            earlier = sampled(LazyTensors(self.earlier.first.gradients(names, clipped=True)), sizes)
        return Fit.of(parts, sampled(LazyTensors(self.verdict.actual), sizes), earlier)

    def _diagnose(self, gradients: GradientVerdict, wrong: set[str]) -> None:
        read = set().union(*(each.read_directly.get(self.index, ()) for each in self.step.ranks))
        # FSDP 1 has one leaf for many parameters.
        is_flat = not read <= self.step.parameters_of(self.index).keys()
        may_be_the_reads = bool(read) and (wrong <= read or is_flat)
        is_recorded = not any(each.lacks_direct_reads for each in self.step.ranks)
        if not may_be_the_reads and (missing := wrong - self.verdict.actual.keys()):
            seen = (
                f"the loss depends on {count(len(missing), 'parameter')} that got no gradient, such as {min(missing)}."
            )
            self.findings.diagnose("gradients missing", seen)
            return self.findings.explained.append(gradients.check)
        if is_recorded or not may_be_the_reads:
            fit = self._fit(set() if is_recorded else read)
            if fit.explains(gradients.noise) and diagnose(fit, self.weighting, self.findings):
                return self.findings.explained.append(gradients.check)
        if is_recorded and self.earlier and len(wrong) < len(gradients.layers):
            fit = self._fit(self.step.updated_names(self.index).keys() - wrong)
            if fit.explains(gradients.noise) and fit.carried > 0.2:
                seen = f"the gradients of {count(len(wrong), 'parameter')}, such as {min(wrong)}, keep the last step's."
                self.findings.diagnose("gradients not cleared", seen)
                return self.findings.explained.append(gradients.check)
        if may_be_the_reads:
            raise Unsupported(
                f"The loss reaches {min(wrong & read or read)} other than through a call that can be replayed: as a "
                "shard, by a hook inside the model, or under reentrant checkpointing outside it."
            )

    def _check_weights_within_noise(self) -> None:
        """Find wrong weights on the micro-batches' losses whose effect is within the gradients' rounding.

        The gradient that reached each loss gives its weight exactly. A script may correct that afterwards, so wrong
        weights count only if they fit the recorded gradients better than the right ones.
        """
        weighting = self.weighting
        factors = [own / right for own, right in zip(weighting.in_script, weighting.expected, strict=True)]
        error = max((abs(each - 1) for each in factors), default=0.0)
        if error <= weighting.precision:
            return
        fit, relative = self._fit(set()), as_in_script(weighting)
        nearest = min([[1.0] * len(factors), relative, factors], key=lambda each: fit.distance(each, fit.actual))
        if (error := max(abs(each - 1) for each in nearest)) > weighting.precision:
            check = verdict_on("loss", error, weighting.precision, "its weights")
            exact = dataclasses.replace(fit, factors=nearest, carried=0.0, residual=weighting.precision / 4)
            self.findings.add(check, self.step.number, is_explained=diagnose(exact, weighting, self.findings))
