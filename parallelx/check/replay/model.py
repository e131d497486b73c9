"""The verdict on one model's forward and backward in each step."""

import math
from pathlib import Path

from parallelx.check.folder import Settings
from parallelx.check.record import Call
from parallelx.check.replay.findings import Findings
from parallelx.check.replay.gradients import GradientJudge
from parallelx.check.replay.outputs import check_outputs
from parallelx.check.replay.passes import Passes, PlainRun
from parallelx.check.replay.plain import changed_buffer, check_structure, meta_model, take_shapes, untied
from parallelx.check.replay.recorded import MicroBatch, RecordedStep
from parallelx.check.replay.weighting import Weigher, Weighting
from parallelx.errors import Unsupported


class ModelJudge:
    """Checks one of the script's models. `steps` are those in which it trains."""

    def __init__(
        self, index: int, steps: list[RecordedStep], settings: Settings, findings: Findings, folder: Path
    ) -> None:
        self._index, self._steps, self._findings, self._folder = index, steps, findings, folder
        self._settings = settings
        self._model = steps[0].first.models[index]
        self._meta = meta_model(self._model)
        self._has_unequal_targets: bool | None = None

    def check_start(self) -> None:
        """The model that the ranks start from must be the one that its config describes."""
        step, findings = self._steps[0], self._findings
        parameters = step.parameters_of(self._index)
        check_structure(self._meta, self._model, parameters, self._index)
        if any(len(each.aliases) > 1 and each.trains for each in parameters.values()):
            raise Unsupported(f"{self._model.name} shares weights with another model that the script calls.")
        if names := untied(self._meta, self._model, parameters, self._index):
            seen = f"{names[0]} and {names[1]} are one weight by the config, and are trained as two."
            findings.fail("first weights", names[1], "untied weights", seen)
        take_shapes(self._meta, parameters, self._index)
        self._weigher = Weigher(self._meta, self._index, self._settings, findings)
        if changed := changed_buffer(self._meta, self._model, step.first.buffers[self._index]):
            (name, is_wild), layout = changed, self._model.setup.layout
            seen = f"{name} does not have the values that the model computes from its config."
            # A script may rescale such a buffer on purpose. One that splits its weights has more likely lost it.
            if is_wild or layout.get("zero") or layout.get("tensor", 1) > 1:
                findings.fail("first weights", name, "lost buffers", seen)
            else:
                findings.note(f"{seen} The replay took the script's.")
        if not self._settings.has_own_loss:
            self._check_calls_without_backward()

    def check_step(self, step: RecordedStep, *, gradients_are_known: bool) -> None:
        """Compare a step's outputs with the plain ones and, if they pass and `gradients_are_known`, its gradients."""
        batches, findings = self._counted(step), self._findings
        if not batches:
            raise Unsupported(f"In step {step.number}, no backward reached the outputs of {self._model.name}.")
        if missing := next((batch.call.missing for batch in batches if batch.call.missing), None):
            raise Unsupported(f"The model is given {missing}, which cannot be recorded.")
        weighting = self._weigher.weigh(step, batches)
        passes = Passes(self._meta, self._index, step, weighting, self._folder)
        runs = passes.run()
        self._note_losses(step, weighting, runs[1])
        forward = [check_outputs(passes, weighting.batches, runs, self._model, findings), passes.routing(*runs)]
        for check in filter(None, forward):
            findings.add(check, step.number)
        if gradients_are_known and all(check.passed for check in filter(None, forward)):
            earlier = next((each for each in reversed(self._steps) if each.number < step.number), None)
            GradientJudge(self._index, step, earlier, weighting, passes, runs, findings).check()
        if passes.replayer.has_relu_flips:
            findings.note("Rounding could flip a ReLU, so the limits on gradients are loose.")

    def finish(self) -> None:
        if self._has_unequal_targets is False:
            self._findings.note("All micro-batches had equally many targets, so a mean of means would not have shown.")

    def _counted(self, step: RecordedStep) -> list[MicroBatch]:
        """The micro-batches that count in the step's gradient.

        One whose gradient is cleared again is left out as a warm-up, unless later steps do that too.
        """
        batches = [batch for batch in step.micro_batches(self._index) if batch.call.has_gradient()]
        later = [call for each in self._steps[1:] for rank in each.ranks for call in rank.calls]
        if later and not any(call.was_cleared for call in later):
            return [batch for batch in batches if not batch.call.was_cleared]
        return batches

    def _check_calls_without_backward(self) -> None:
        """Fail if every step has a forward with gradients that no backward follows.

        If only some steps have one, it is taken for an evaluation without `no_grad`.
        """

        def forgotten(step: RecordedStep) -> int:
            calls = [batch.call for batch in step.micro_batches(self._index)]
            trained = [call for call in calls if call.seeds]
            return sum(
                _is_like_any(call, trained) for call in calls if call.stretch not in {c.stretch for c in trained}
            )

        if all(counts := [forgotten(step) for step in self._steps]):
            total = len(self._steps[0].micro_batches(self._index))
            seen = f"{counts[0]} of a step's {total} micro-batches run forward with gradients, and never backward."
            self._findings.fail("gradients", "the backward", "micro-batches lost", seen)

    def _note_losses(self, step: RecordedStep, weighting: Weighting, plain: PlainRun) -> None:
        """Record the ranks' loss and the plain model's, each as a mean over all targets, whatever the script logs."""
        if not weighting.checks_loss:
            return
        if len(weighting.targets) > 1:
            self._has_unequal_targets = self._has_unequal_targets or len(set(weighting.targets)) > 1
        row, terms = self._findings.step(step.number), []
        for at, batch in enumerate(weighting.batches):
            path, weight = batch.call.loss_path or (), weighting.expected[at] / weighting.returned_share[at]
            terms.append((weight * float(batch.call.scalars[path]), weight * plain.scalars[at].get(path, math.nan)))
        if row.loss is None:
            row.loss, row.reference_loss = map(math.fsum, zip(*terms, strict=True))


def _is_like_any(call: Call, trained: list[Call]) -> bool:
    """Whether a call looks like a training micro-batch.

    An evaluation runs in another mode, a reference policy without its adapter, and a NaN loss may be skipped.
    """
    is_finite = call.loss_path is None or bool(call.scalars[call.loss_path].isfinite())
    modes = [(each.is_training, each.adapter_state) for each in trained]
    return is_finite and (call.is_training, call.adapter_state) in modes
