"""The verdict on one model's forward and backward in each step."""

import dataclasses
import math
import traceback
from pathlib import Path

import torch

from parallelx.check.folder import CheckSettings
from parallelx.check.record import WatchedCall
from parallelx.check.replay import clipping
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.plain import (
    ScriptModel,
    changed_buffer,
    check_structure,
    meta_model,
    script_reference,
    take_shapes,
    untied,
)
from parallelx.check.replay.recorded import RecordedMicroBatch, RecordedStep
from parallelx.check.replay.suspects import GradientDiagnosis
from parallelx.check.replay.weighting import Weigher, Weighting
from parallelx.errors import Unsupported, first_line
from parallelx.result import Check
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.findings import Findings
from parallelx.verdict.judge import Judge, StepVerdict, run_judge
from parallelx.verdict.record.step import Call, StepPart, StepRecord
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.replay import Replayer

OUTPUTS = "outputs"


def step_record(step: RecordedStep, model: int, weighting: Weighting, *, has_gradients: bool) -> StepRecord:
    """One device's step on all of the micro-batches, with what the ranks got instead."""
    first, names = step.first, step.updated_names(model)
    clip_values = clipping.value_limits(first, names)
    return StepRecord(
        step.number,
        [_call(weighting, at) for at in range(len(weighting.batches))],
        clipping.readers(first, names, clipped=False) if has_gradients else None,
        # float16 needs the script's scale, or its gradients underflow.
        loss_scale=first.loss_scale if step.dtype == torch.float16 else 1.0,
        is_models_loss=False,
        replays_backward=step.number == 1 and weighting.follows_backward and not clip_values,
        trained=names.keys(),
        clip_values=clip_values,
        clip_norm=clipping.limit_of_own_clipping(first) if has_gradients else None,
    )


def _call(weighting: Weighting, at: int) -> Call:
    batch = weighting.batches[at]
    watched, inputs = batch.call, batch.call.inputs()
    traces = []
    if batch.trace:
        traces.append(dataclasses.replace(batch.trace, inputs=inputs, seeds=weighting.actual_seeds(at)))
    label = f"data rank {batch.data_rank}'s micro-batch {batch.number + 1}"
    return Call(
        inputs,
        Mode(watched.is_training, watched.autocast, watched.adapter_state),
        watched.outputs,
        None if watched.loss_path is None else float(watched.scalars[watched.loss_path]),
        traces,
        OUTPUTS,
        StepPart(label, weighting.seeds(at), watched.loss_path, watched.samples),
    )


class ModelJudge:
    """Checks one of the script's models. `steps` are those in which it trains."""

    def __init__(
        self, index: int, steps: list[RecordedStep], settings: CheckSettings, findings: ScriptFindings, folder: Path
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

    def check_step(self, step: RecordedStep, *, gradients_are_known: bool, ranks_agree: bool) -> None:
        """Have the judge compare a step with one device's, and diagnose what it finds."""
        batches, findings = self._counted(step), self._findings
        if not batches:
            raise Unsupported(f"In step {step.number}, no backward reached the outputs of {self._model.name}.")
        if missing := next((batch.call.missing for batch in batches if batch.call.missing), None):
            raise Unsupported(f"The model is given {missing}, which cannot be recorded.")
        weighting = self._weigher.weigh(step, batches)
        record = step_record(step, self._index, weighting, has_gradients=gradients_are_known)
        factors = (self._model.setup.layout.get("tensor", 1), weighting.data_ranks)
        found, verdict, replayer = _judged(
            record, script_reference(self._meta, self._index, step, factors, self._folder)
        )
        self._note_numbers(step, weighting, record, verdict)
        failed = [check for check in found.comparisons if not check.passed]
        try:
            if verdict.gradients and not ranks_agree:
                # Rank 0's gradients show where the ranks part. Why they do has been diagnosed, if it is known.
                failed = [check for check in failed if check.name != "gradients"]
                if "gradients not synchronised" in findings.diagnoses:
                    findings.explained.append(verdict.gradients.check)
            # Wrong outputs account for any gradients.
            elif verdict.gradients and all(check.name in ("gradients", "loss") for check in failed):
                earlier = next((each for each in reversed(self._steps) if each.number < step.number), None)
                diagnosis = GradientDiagnosis(
                    self._index, step, earlier, weighting, record, verdict, replayer, findings
                )
                if diagnosis.run(verdict.gradients):
                    failed = [check for check in failed if check.name != "gradients"]
            if failed:
                self._refuse_if_altered(failed[0])
        except Unsupported:
            found.comparisons = [check for check in found.comparisons if check.passed]
            raise
        finally:
            findings.merge(found)

    def finish(self) -> None:
        if self._has_unequal_targets is False:
            self._findings.note("All micro-batches had equally many targets, so a mean of means would not have shown.")

    def _refuse_if_altered(self, check: Check) -> None:
        """A failure may come from the script's own hooks."""
        if self._model.altered:
            size = f" by {check.error:.2g}" if check.error else ""
            raise Unsupported(
                f"The script has put a hook or its own forward on {self._model.altered[0]}, which a plain model lacks, "
                f"and the two differ{size} in {check.name}, at {check.where}. Make the change in a subclass, which can "
                "be built."
            )

    def _counted(self, step: RecordedStep) -> list[RecordedMicroBatch]:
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
                _is_like_any(call, trained) for call in calls if call.section not in {c.section for c in trained}
            )

        if all(counts := [forgotten(step) for step in self._steps]):
            total = len(self._steps[0].micro_batches(self._index))
            seen = f"{counts[0]} of a step's {total} micro-batches run forward with gradients, and never backward."
            self._findings.fail("gradients", "the backward", "micro-batches lost", seen)

    def _note_numbers(self, step: RecordedStep, weighting: Weighting, record: StepRecord, verdict: StepVerdict) -> None:
        """Record the step's norm and loss on both sides. The loss is a mean over all targets, whatever is logged."""
        row = self._findings.step(step.number)
        if record.gradients is not None and verdict.truth and row.reference_grad_norm is None:
            row.grad_norm = row.grad_norm or math.hypot(*(norm_of(read()) for read in record.gradients.values()))
            row.reference_grad_norm = verdict.truth.norm
        if len(weighting.targets) > 1:
            self._has_unequal_targets = self._has_unequal_targets or len(set(weighting.targets)) > 1
        if weighting.checks_loss and verdict.noisy and row.loss is None:
            row.loss = weighting.mean_loss([call.loss for call in record.calls])
            row.reference_loss = weighting.mean_loss([call.loss for call in verdict.noisy.calls])


def _judged(record: StepRecord, reference: Reference) -> tuple[Findings, StepVerdict, Replayer]:
    attempts: list[tuple[StepVerdict, Replayer]] = []

    def work(judge: Judge) -> None:
        attempts.append((judge.step(record), judge.replayer))

    try:
        findings = run_judge(reference, work)
    except Exception as error:
        if not any(frame.f_code is ScriptModel.call.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unsupported(f"The plain model cannot run what the script gave its own ({cause}).") from error
    if findings.undecided:
        raise findings.undecided
    return findings, *attempts[-1]


def _is_like_any(call: WatchedCall, trained: list[WatchedCall]) -> bool:
    """Whether a call looks like a training micro-batch.

    An evaluation runs in another mode, a reference policy without its adapter, and a NaN loss may be skipped.
    """
    is_finite = call.loss_path is None or bool(call.scalars[call.loss_path].isfinite())
    modes = [(each.is_training, each.adapter_state) for each in trained]
    return is_finite and (call.is_training, call.adapter_state) in modes
