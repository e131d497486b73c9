"""Compares one model's gradients in one step with one device's, and has a difference diagnosed."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from parallelx.check.replay import clipping, suspects
from parallelx.check.replay.findings import Findings
from parallelx.check.replay.outputs import check_losses, refuse_if_altered
from parallelx.check.replay.passes import Gradients, Passes, PlainRun
from parallelx.check.replay.recorded import RecordedStep
from parallelx.check.replay.weighting import Weighting
from parallelx.errors import Unsupported
from parallelx.verify.distance import norm_of
from parallelx.verify.gradients import GradientVerdict, judge_gradients
from parallelx.verify.pieces import Reader, times
from parallelx.verify.tolerance import verdict_on

# A gradient whose error is this many times its limit is beyond what another draw of the noise could excuse.
_FAR = 4


@dataclass
class GradientJudge:
    index: int
    step: RecordedStep
    earlier: RecordedStep | None
    weighting: Weighting
    passes: Passes
    runs: tuple[PlainRun, PlainRun]
    findings: Findings

    def __post_init__(self) -> None:
        first = self.step.first
        self._model = first.models[self.index]
        # From the model's name for each parameter that is updated to the step's.
        own = ((name, each) for name, each in first.parameters.items() if self.index in each.aliases and each.update)
        self._names = {each.aliases[self.index][0]: name for name, each in own}
        self._truth, self._noisy = self.passes.gradients(*self.runs)
        self._ours = clipping.readers(first, self._names, clipped=False)

    def check(self) -> None:
        self._undo_clipping_by_hand()
        verdict, findings = self._compare(), self.findings
        runs = (self.runs[1], self.runs[1]) if self.passes.shares_forward else self.runs
        loss = check_losses(self.weighting.batches, runs, self.passes.tolerance, verdict.noise)
        if loss and not loss.passed:
            refuse_if_altered(self.passes, self.weighting.batches[0], self._model, loss)
        if loss:
            findings.add(loss, self.step.number)
        self._note_coverage(verdict)
        if verdict.check.passed:
            findings.add(verdict.check, self.step.number)
            self._check_weights_within_noise()
        else:
            is_explained = self._diagnose(verdict)
            findings.layers = findings.layers or verdict.layers
            findings.add(verdict.check, self.step.number, is_explained=is_explained)
        self._check_router_weight()

    def _compare(self) -> GradientVerdict:
        truth, noisy = self._selected(self._truth), self._selected(self._noisy)
        tolerance, ranks = self.passes.tolerance, self.passes.replayer.ranks
        verdict = judge_gradients(self._ours, truth, noisy, tolerance, ranks)
        # Further draws of the noise take a replay each, and cannot excuse what is far off in most parameters.
        far = sum(not (layer.error or 0) <= _FAR * (layer.limit or 0) for layer in verdict.layers)
        if not verdict.check.passed and 2 * far <= len(verdict.layers):
            more = map(self._selected, self.passes.more_noise())
            verdict = judge_gradients(self._ours, truth, noisy, tolerance, ranks, more)
        return verdict

    def _selected(self, gradients: Gradients) -> Gradients:
        return clipping.clamped(self.step.first, self._names, _only(gradients, self._names))

    def _undo_clipping_by_hand(self) -> None:
        """Scale the ranks' gradients back up if the script's own code has clipped them. Also records both norms."""
        true_norm = math.hypot(*map(norm_of, _only(self._truth, self._names).values()))
        own_norm = math.hypot(*(norm_of(read()) for read in self._ours.values()))
        row = self.findings.step(self.step.number)
        if limit := clipping.clipped_by_hand(self.step.first, true_norm, own_norm):
            self._ours = {name: times(read, true_norm / own_norm) for name, read in self._ours.items()}
            self.findings.note(
                f"The script clips to {limit:g} by its own code, which hides a gradient that is too large."
            )
        if row.reference_grad_norm is None:
            row.grad_norm, row.reference_grad_norm = row.grad_norm or own_norm, true_norm

    def _fit(self, without: set[str]) -> suspects.Fit:
        parameters = self.step.first.parameters
        sizes = {
            own: math.prod(parameters[name].weight.shape) for own, name in self._names.items() if own not in without
        }
        parts = (suspects.sampled(each, sizes) for each in self.passes.each_micro_batch())
        earlier = None
        if self.earlier:
            names = {own: name for own, name in self._names.items() if name in self.earlier.first.parameters}
            earlier = suspects.sampled(_Read(clipping.readers(self.earlier.first, names, clipped=True)), sizes)
        return suspects.Fit.of(parts, suspects.sampled(_Read(self._ours), sizes), earlier)

    def _diagnose(self, verdict: GradientVerdict) -> bool:
        """Diagnose gradients that failed, and return whether the fault is a known one.

        Raises Unsupported if the difference may be what the script means.
        """
        read = set().union(*(each.read_directly.get(self.index, ()) for each in self.step.ranks))
        wrong = {layer.name for layer in verdict.layers if not (layer.error or 0) <= (layer.limit or 0)}
        # FSDP 1 has one leaf for many parameters.
        if read and (wrong <= read or not read <= self.step.parameters_of(self.index).keys()):
            raise Unsupported(
                f"The loss reaches {min(wrong & read or read)} other than through a call of the model, as a penalty on "
                "weights does, or a layer that is called by itself. That part of its gradient cannot be replayed."
            )
        fit, weighting = self._fit(read), self.weighting
        if not fit.explains(verdict.noise):
            if self._model.altered:
                refuse_if_altered(self.passes, weighting.batches[0], self._model, verdict.check)
            return False
        is_summed = all(math.isclose(each, weighting.data_ranks, rel_tol=0.05) for each in fit.factors)
        if is_summed and weighting.data_ranks > 1 and self._model.setup.is_manual and not weighting.checks_loss:
            raise Unsupported(
                "The script sums the ranks' gradients and computes its own loss. That is right only if the loss is "
                "divided by all ranks' targets, which cannot be seen. Have the model compute the loss, or average."
            )
        return suspects.diagnose(fit, weighting, self.findings)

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
        fit, relative = self._fit(set()), suspects.as_in_script(weighting)
        nearest = min([[1.0] * len(factors), relative, factors], key=lambda each: fit.distance(each, fit.ours))
        if (error := max(abs(each - 1) for each in nearest)) > weighting.precision:
            check = verdict_on("loss", error, weighting.precision, "its weights")
            exact = dataclasses.replace(fit, factors=nearest, carried=0.0, residual=weighting.precision / 4)
            self.findings.add(check, self.step.number, is_explained=suspects.diagnose(exact, weighting, self.findings))

    def _check_router_weight(self) -> None:
        """Fail if a router's auxiliary loss counts once for each micro-batch.

        A model that is given `num_items_in_batch` divides its main loss by that, but not the router's.
        """
        weighting = self.weighting
        if weighting.router_coefficient and math.isclose(sum(weighting.in_script), 1, rel_tol=0.1):
            total = sum(weighting.router_in_script) / sum(weighting.in_script)
            if total > 1.25:
                seen = f"the router's loss is added for each micro-batch, and so counts {total:.3g} times, not once."
                self.findings.fail("loss", "the router's loss", "router loss scaled", seen, self.step.number)

    def _note_coverage(self, verdict: GradientVerdict) -> None:
        coverage, truth = self.findings.coverage, self._truth
        idle = [name for name in self._names if name not in truth or not truth[name].count_nonzero()]
        is_first = not coverage.replayed_steps
        coverage.no_gradient = [name for name in idle if is_first or name in coverage.no_gradient]
        coverage.too_noisy = [name for name in verdict.too_noisy if is_first or name in coverage.too_noisy]
        coverage.replayed_steps = sorted({*coverage.replayed_steps, self.step.number})
        self.findings.note_resolution("gradients", verdict.resolution)


class _Read(Mapping[str, torch.Tensor]):
    """Tensors that are read when they are asked for."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _only(gradients: Gradients, names: Mapping[str, str]) -> Gradients:
    return _Read({name: functools.partial(gradients.__getitem__, name) for name in gradients if name in names})
