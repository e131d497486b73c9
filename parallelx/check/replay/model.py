"""The verdict on one model's forward and backward in each step."""

import dataclasses
import math
import traceback
from pathlib import Path

import torch

from parallelx.check.folder import CheckSettings
from parallelx.check.record import RecordedMicroBatch, RecordedStep
from parallelx.check.replay import plain
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.suspects import GradientDiagnosis
from parallelx.check.replay.weighting import Weigher, Weighting
from parallelx.errors import Unsupported, cause_of
from parallelx.models.structure import assign
from parallelx.result import Check
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.findings import Findings
from parallelx.verdict.judge import StepVerdict, run_judge_in_memory
from parallelx.verdict.record.step import Call, StepPart, StepRecord
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.replay import Replayer


def step_record(step: RecordedStep, model: int, weighting: Weighting, *, has_gradients: bool) -> StepRecord:
    """One device's step on all of the micro-batches, with what the ranks got instead."""
    first, names = step.first, step.updated_names(model)
    limits = {name: clip.limit for clip in first.clips if clip.norm is None for name in clip.names}
    clip_values = {own: limits[name] for own, name in names.items() if name in limits}
    return StepRecord(
        step.number,
        [_call(weighting, at) for at in range(len(weighting.batches))],
        first.gradients(names, clipped=False) if has_gradients else None,
        # float16 needs the script's scale, or its gradients underflow.
        loss_scale=first.loss_scale if step.dtype == torch.float16 else 1.0,
        is_models_loss=False,
        replays_backward=step.number == 1 and weighting.follows_backward and not clip_values,
        trained=names.keys(),
        clip_values=clip_values,
        clip_norm=_limit_of_own_clipping(step) if has_gradients and not first.clips else None,
    )


def _limit_of_own_clipping(step: RecordedStep) -> float | None:
    """The gradients' norm, if that is so round a number that the script's own code must have clipped them to it."""
    names = (name for name in step.updates if step.first.parameters[name].gradient)
    norm = math.hypot(*(norm_of(step.first.gradient(name, clipped=True)) for name in names))
    limit = float(f"{norm:.2g}")
    return limit if norm and math.isclose(norm, limit, rel_tol=2e-5) else None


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
        "outputs",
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
        self._meta = plain.meta_model(self._model)
        self._has_unequal_targets: bool | None = None

    def check_start(self) -> None:
        """The model that the ranks start from must be the one that its config describes."""
        step, findings = self._steps[0], self._findings
        parameters = step.parameters_of(self._index)
        plain.check_structure(self._meta, self._model, parameters)
        if any(len(each.aliases) > 1 and each.trains for each in parameters.values()):
            raise Unsupported(f"{self._model.name} shares weights with another model that the script calls.")
        plain.check_ties(self._meta, self._model, parameters, findings)
        for each in parameters.values():
            assign(self._meta, each.aliases[self._index], torch.empty(each.weight.shape, device="meta"))
        self._weigher = Weigher(self._meta, self._index, self._settings, findings)
        plain.check_buffers(self._meta, self._model, step.first.buffers[self._index], findings)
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
        references = plain.script_references(self._meta, self._index, step, factors, self._folder)
        found, verdict, replayer = _judged(record, references)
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
            if failed and self._model.altered:
                raise _may_be_the_hook(self._model.altered[0], failed[0])
        except Unsupported:
            found.comparisons = [check for check in found.comparisons if check.passed]
            raise
        finally:
            findings.merge(found)

    def finish(self) -> None:
        if self._has_unequal_targets is False:
            self._findings.note("All micro-batches had equally many targets, so a mean of means would not have shown.")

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
        if all(counts := [_without_backward(step.micro_batches(self._index)) for step in self._steps]):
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


def _judged(record: StepRecord, references: list[Reference]) -> tuple[Findings, StepVerdict, Replayer]:
    attempts: list[tuple[StepVerdict, Replayer]] = []
    try:
        findings = run_judge_in_memory(references, lambda judge: attempts.append((judge.step(record), judge.replayer)))
    except Exception as error:
        if not any(
            frame.f_code is plain.ScriptModel.call.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)
        ):
            raise
        raise Unsupported(f"The plain model cannot run what the script gave its own ({cause_of(error)}).") from error
    if findings.undecided:
        raise findings.undecided
    return findings, *attempts[-1]


def _may_be_the_hook(module: str, check: Check) -> Unsupported:
    size = f" by {check.error:.2g}" if check.error else ""
    return Unsupported(
        f"The script has put a hook or its own forward on {module}, which a plain model lacks, and the two "
        f"differ{size} in {check.name}, at {check.where}. Make the change in a subclass, which can be built."
    )


def _without_backward(batches: list[RecordedMicroBatch]) -> int:
    """How many calls look like training micro-batches, and had no backward.

    An evaluation runs in another mode, a reference policy without its adapter, and a NaN loss may be skipped.
    """
    calls = [batch.call for batch in batches]
    modes = [(call.is_training, call.adapter_state) for call in calls if call.seeds]
    trained = {call.section for call in calls if call.seeds}
    others = [call for call in calls if call.section not in trained and (call.is_training, call.adapter_state) in modes]
    return sum(call.loss_path is None or bool(call.scalars[call.loss_path].isfinite()) for call in others)
