"""Says why one model's gradients in one step are not one device's, in the terms of the script."""

import dataclasses
import math
from dataclasses import dataclass

from parallelx.check.replay import clipping, suspects
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.recorded import RecordedStep
from parallelx.check.replay.weighting import Weighting
from parallelx.errors import Unsupported
from parallelx.verdict.judge import StepVerdict
from parallelx.verdict.record.step import LazyTensors, StepRecord
from parallelx.verdict.replay import Replayer
from parallelx.verify.gradients import GradientVerdict
from parallelx.verify.tolerance import verdict_on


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

    def run(self, gradients: GradientVerdict) -> bool:
        """Add the known faults to the findings. Returns whether a weighting of the micro-batches gives the gradients.

        Raises Unsupported if a difference may be what the script means.
        """
        is_weighting = True
        if wrong := {layer.name for layer in gradients.layers if not (layer.error or 0) <= (layer.limit or 0)}:
            is_weighting = self._diagnose(gradients, wrong)
        elif gradients.check.passed:
            self._check_weights_within_noise()
        else:
            # Only the replay by module has found something.
            is_weighting = False
        self._check_router_weight()
        return is_weighting

    def _fit(self, without: set[str]) -> suspects.Fit:
        parameters, names = self.step.first.parameters, self.step.updated_names(self.index)
        sizes = {own: math.prod(parameters[name].weight.shape) for own, name in names.items() if own not in without}
        parts = self.replayer.each_call(self.record, is_truth=not self.verdict.shares_forward)
        earlier = None
        if self.earlier:
            names = {own: name for own, name in names.items() if name in self.earlier.first.parameters}
            earlier = suspects.sampled(LazyTensors(clipping.readers(self.earlier.first, names, clipped=True)), sizes)
        actual = suspects.sampled(LazyTensors(self.verdict.actual), sizes)
        return suspects.Fit.of((suspects.sampled(part, sizes) for part in parts), actual, earlier)

    def _diagnose(self, gradients: GradientVerdict, wrong: set[str]) -> bool:
        read = set().union(*(each.read_directly.get(self.index, ()) for each in self.step.ranks))
        # FSDP 1 has one leaf for many parameters.
        if read and (wrong <= read or not read <= self.step.parameters_of(self.index).keys()):
            raise Unsupported(
                f"The loss reaches {min(wrong & read or read)} other than through a call of the model, as a penalty on "
                "weights does, or a layer that is called by itself. That part of its gradient cannot be replayed."
            )
        fit, weighting = self._fit(read), self.weighting
        if not fit.explains(gradients.noise):
            return False
        is_summed = all(math.isclose(each, weighting.data_ranks, rel_tol=0.05) for each in fit.factors)
        is_manual = self.step.first.models[self.index].setup.is_manual
        if is_summed and weighting.data_ranks > 1 and is_manual and not weighting.checks_loss:
            raise Unsupported(
                "The script sums the ranks' gradients and computes its own loss. That is right only if the loss is "
                "divided by all ranks' targets, which cannot be seen. Have the model compute the loss, or average."
            )
        if suspects.diagnose(fit, weighting, self.findings):
            self.findings.explained.append(gradients.check)
        return True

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
        nearest = min([[1.0] * len(factors), relative, factors], key=lambda each: fit.distance(each, fit.actual))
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
