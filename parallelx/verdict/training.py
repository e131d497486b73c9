"""The verdict on a run of steps: each replayed step from the ranks' weights, and each update from their gradients."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.result import Check, worst_of
from parallelx.utils import progress
from parallelx.utils.optimizers import ELEMENTWISE
from parallelx.verdict.compare.updates import STEP_LIMIT, compare_checksums
from parallelx.verdict.findings import Diverged
from parallelx.verdict.judge import Judge, check_own_norm, relative_error, step_check
from parallelx.verdict.local import LocalReplay, check_weighting, replay_locally
from parallelx.verdict.record.history import History
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.sampling import LogitSketch
from parallelx.verdict.record.step import EVALUATION_LOSS, LOSS, NORM, TRAINED, Call, StepRecord, section_of
from parallelx.verdict.record.tensor_file import Reader, sample_of
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import Reference, StepWeights
from parallelx.verdict.updates import ADAMS, Update, UpdateVerdict, choose_kernel, judge_updates

# The share of the learning rate by which an update from a 16-bit job's rounded gradients may be off.
_ROUNDED_STEP_LIMIT = 2**-11
# Two honest runs drift apart at a rate that varies widely, so a free run is given this much more room.
_ROOM_FOR_DRIFT = 100
# The losses and norms of the plain model as it trained by itself from the first step: the truth's, and the noise's.
FreeRun = tuple[Mapping[str, list[float]], Mapping[str, list[float]]]


@dataclass(frozen=True)
class UpdateRule:
    """What a job's config asks for: an optimizer's class and arguments, and the norm to which gradients are clipped."""

    kind: Any
    settings: dict[str, Any]
    clip: float | None = None
    # Each step's learning rate, if that is not the settings'.
    schedule: Callable[[int], float] | None = None

    @property
    def is_adam(self) -> bool:
        return self.kind in ADAMS

    @property
    def is_elementwise(self) -> bool:
        """Whether a sample of the elements is known to be updated as it would be within the whole."""
        return self.kind in ELEMENTWISE

    def rate(self, step: int) -> float:
        return self.schedule(step) if self.schedule else self.settings["lr"]

    def clipping(self, norm: float) -> float:
        """What gradients of this norm are multiplied by."""
        return min(1.0, self.clip / (norm + 1e-6)) if self.clip else 1.0

    def mistakes(self) -> Iterator[tuple[str, "UpdateRule"]]:
        """The rules that common faults follow instead, each with its description."""
        if self.settings.get("weight_decay"):
            undecayed = self.settings | {"weight_decay": 0.0}
            yield "the weights were not decayed", dataclasses.replace(self, settings=undecayed)
        if self.schedule:
            yield "the learning rate did not follow its schedule", dataclasses.replace(self, schedule=None)
        if self.clip:
            yield "the gradients were not clipped", dataclasses.replace(self, clip=None)


@dataclass
class TrainingRecord:
    """Consecutive steps of a job. `observation` has their losses and norms, and the outputs before and after them."""

    observation: Observation
    history: History
    # By step, as they were before the model saw them.
    batches: Mapping[int, dict[str, Any]]
    traces: Mapping[str, list[MicroBatchTrace]]
    rule: UpdateRule
    mode: Mode
    # Where a float16 run's scale starts.
    loss_scale: float = 1.0
    # The forward before the first step, if one was recorded.
    forward: Call | None = None
    # How the logits after the last step were sketched.
    logit_sketch: LogitSketch | None = None
    # See `StepRecord`.
    is_models_loss: bool = True
    # The steps that a local replay may pass, each with that replay if other judges have made it already.
    local: Mapping[int, LocalReplay | None] = field(default_factory=dict)

    @property
    def steps(self) -> range:
        return self.history.schedule.steps

    def number(self, name: str, step: int) -> float:
        return self.observation.values[name][step - self.steps[0]]

    def is_skipped(self, step: int) -> bool:
        return self.loss_scale > 1 and not math.isfinite(self.number(NORM, step))

    def call(self, step: int, section: str, *, training: bool = True, **actual: Any) -> Call:
        mode = dataclasses.replace(self.mode, training=training)
        return Call(self.batches[step], mode, traces=self.traces.get(section, []), **actual)

    def step(self, step: int, weights: StepWeights | None) -> StepRecord:
        first = self.steps[0]
        return StepRecord(
            step,
            [self.call(step, section_of(step), loss=self.number(LOSS, step))],
            self.history.gradients(step),
            weights,
            norm=self.number(NORM, step),
            loss_scale=self.loss_scale / 2 ** sum(map(self.is_skipped, range(first, step))),
            is_skipped=self.is_skipped(step),
            forward=self.forward if step == first else None,
            is_models_loss=self.is_models_loss,
        )


class Trajectory:
    """Gives the ranks' weights after each step, and checks the updates between them.

    `norms` has the gradient norm that each step reported, and None for a step that overflowed and was skipped.
    """

    def __init__(
        self, history: History, reference: Reference, rule: UpdateRule, norms: dict[int, float | None]
    ) -> None:
        self._history, self._rule, self._norms = history, rule, norms
        self._has_room = not reference.budget.is_streamed
        # The plain model's own unless the run was resumed, which leaves no gap between the checkpoint and the ranks.
        done = history.schedule.steps[0] - 1
        self._first = history.weights(done) if done else {}
        if history.frozen or not done:
            plain = reference.model(not history.has_narrow_weights)
            if not done:
                self._first = plain.first_weights(history.dtype, but=history.frozen)
            for name in sorted(history.frozen):
                sample = sample_of(plain.frozen_weight(name), history.schedule.sample_size)
                self._first[name] = sample.to(history.dtype, copy=True).detach
        self._gradients = functools.cache(history.gradients)
        self._rebuilt = functools.lru_cache(1)(self._rebuilders)
        # For each replayed step, the parameters to which the reference gives a gradient. torch decays one whose
        # gradient is zero and not one that has none, and an engine may report either as the other.
        self.trained: dict[int, set[str]] = {}

    def after(self, step: int) -> StepWeights | None:
        """The trained weights after `step`. None for step 0, whose weights are the plain model's own."""
        return StepWeights(f"after step {step}", self._rebuilt(step) | self._history.weights(step)) if step else None

    def check_updates(self) -> UpdateVerdict:
        """Replay every update. If one is wrong, say which common mistake explains it, if any does."""
        first = dict(self._first)
        for name in filter(self._history.is_sampled, self._first):
            first[name] = sample_of(first[name](), self._history.schedule.sample_size).clone
        verdict = judge_updates(list(self._updates(first, self._rule)))
        weights = verdict.checks[0]
        if weights.passed:
            return verdict
        for words, mistake in self._rule.mistakes():
            with contextlib.suppress(Unsupported):
                other = judge_updates(list(self._updates(first, mistake)))
                if other.checks[0].passed or other.step > verdict.step:
                    weights.detail = f"the update of step {verdict.step} is wrong; {words}"
                    break
        return verdict

    def check_whole(self, step: int) -> list[Check]:
        """One of the first updates, on every element of the parameters that are larger than their samples."""
        actual = self._history.checksums(step)
        share = STEP_LIMIT + _ROUNDED_STEP_LIMIT if self._history.is_coarse else STEP_LIMIT
        checks = [
            compare_checksums(name, step, actual[name](), read(), share * max(map(self._rule.rate, range(1, step + 1))))
            for name, read in self._rebuilt(step).items()
        ]
        return [dataclasses.replace(worst_of(checks), step=step)] if checks else []

    def _updates(self, before: dict[str, Reader], rule: UpdateRule) -> Iterator[Update]:
        history = self._history
        names = list(before)
        state_before = history.optimizer(history.schedule.steps[0] - 1)
        for step, norm in self._norms.items():
            actual, after = history.update(step)
            gradients: dict[str, Reader] = {}
            if norm is not None:
                for name in before.keys() & self.trained.get(step, actual):
                    gradients[name] = functools.partial(_applied, actual.get(name), before[name], rule.clipping(norm))
            build = functools.partial(self._build, rule, step)
            yield Update(step, rule.kind, build, before, gradients, after, state_before, history.optimizer(step))
            before = {name: after[name] for name in names if name in after}
            state_before = {}

    def _build(self, rule: UpdateRule, step: int, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        trained = [parameter for name, parameter in parameters.items() if name not in self._history.frozen]
        optimizer = rule.kind([{"params": trained}], **rule.settings)
        in_group, attributes = self._history.shared_numbers(step - 1)
        optimizer.param_groups[0].update(in_group, lr=rule.rate(step))
        vars(optimizer).update(attributes)
        return optimizer

    def _rebuilders(self, step: int) -> dict[str, Reader]:
        keep: Callable = functools.cache if self._has_room else lambda read: read
        names = [name for name in self._history.checksums(step) if name in self._first]
        return {name: keep(functools.partial(self._rebuild, name, step)) for name in names}

    def _rebuild(self, name: str, last: int) -> torch.Tensor:
        """A whole weight after step `last`, of which only checksums were recorded."""
        progress.report()
        weight = self._first[name]().clone()
        optimizer = self._rule.kind([weight], **self._rule.settings)
        choose_kernel(self._rule.kind, optimizer.param_groups[0])
        for step in range(1, last + 1):
            actual, norm = self._gradients(step), self._norms[step]
            if norm is not None and name in self.trained.get(step, actual):
                gradient = actual[name]() if name in actual else torch.zeros_like(weight)
                # One of another shape has failed the check of the gradients.
                weight.grad = gradient.to(weight.dtype) if gradient.shape == weight.shape else torch.zeros_like(weight)
                weight.grad.mul_(self._rule.clipping(norm))
                optimizer.param_groups[0]["lr"] = self._rule.rate(step)
                optimizer.step()
                # It would be held beside the next step's.
                weight.grad = None
                del gradient
        return weight.detach()


def _applied(gradient: Reader | None, weight: Reader, clipping: float) -> torch.Tensor:
    return gradient() * clipping if gradient else torch.zeros_like(weight())


def judge_training(judge: Judge, run: TrainingRecord, free_run: FreeRun) -> Trajectory:
    """Add the run's checks to the judge's findings. Returns the weights after each step."""
    findings, schedule = judge.findings, run.history.schedule
    norms = {step: None if run.is_skipped(step) else run.number(NORM, step) for step in run.steps}
    trajectory = Trajectory(run.history, judge.reference, run.rule, norms)

    # A wrong update can make the next replay overflow, so that ends nothing until the updates have been judged.
    obstacle = None
    try:
        _judge_steps(judge, run, trajectory)
    except Unsupported as error:
        obstacle = error
    progress.report("replaying the updates")
    updates = trajectory.check_updates()
    if isinstance(obstacle, Diverged) and updates.step >= obstacle.step:
        raise obstacle
    # After a wrong update, the weights that were rebuilt for the next steps are not the ranks'.
    findings.comparisons = [
        check
        for check in findings.comparisons
        if check.step is None or check.step <= updates.step or check.step - 1 not in schedule.rebuilt
    ]
    for check in updates.checks:
        findings.add(check)
    findings.note_resolution("updates", STEP_LIMIT)
    # The updates were replayed with the norm that each step reported.
    for step, norm in norms.items():
        if norm is not None:
            findings.comparisons += check_own_norm(norm, run.history.norm(step), step)
    if obstacle and findings.passed:
        raise obstacle
    if not findings.coverage.replayed_steps and findings.passed:
        raise Unsupported("Every step overflowed in float16, on one device too; try dtype=bfloat16.")

    _check_other_steps(judge, run, free_run)

    if findings.has_passed("weights"):
        with findings.keeping_failures():
            _judge_evaluation(judge, run, trajectory.after(run.steps[-1]))
    return trajectory


def _judge_steps(judge: Judge, run: TrainingRecord, trajectory: Trajectory) -> None:
    """Replay the steps up to the first that is wrong."""
    findings = judge.findings
    for step in run.history.schedule.replayed:
        if (trained := _judge_step(judge, run, run.step(step, trajectory.after(step - 1)))) is not None:
            trajectory.trained[step] = trained
        if step in run.history.schedule.rebuilt and findings.passed:
            for check in trajectory.check_whole(step):
                findings.add(check)
        if not findings.passed:
            break


def _judge_step(judge: Judge, run: TrainingRecord, record: StepRecord) -> set[str] | None:
    """Returns the parameters to which the plain model gives a gradient, unless the step was skipped."""
    if record.number in run.local:
        progress.report(f"replaying step {record.number} module by module")
        replay = run.local[record.number] or replay_locally(judge.replayer, record)
        if replay and (trained := judge.pass_locally(record, replay)) is not None:
            return trained
    verdict = judge.step(record)
    if not (verdict.truth and verdict.noisy):
        return None
    if record.number in run.local and judge.findings.passed:
        parts = judge.reference.model(False, record.weights).parts
        if wrong := check_weighting(record.calls[0], parts, record.number):
            judge.findings.add(wrong)
    judge.findings.plain_steps[record.number] = verdict.noisy.calls[0].loss, verdict.noisy.norm
    return set(verdict.truth.gradients)


def _judge_evaluation(judge: Judge, run: TrainingRecord, weights: StepWeights | None) -> None:
    """An engine may compute with other weights than those it reports, and a layer may be wrong only in evaluation."""
    observation, last = run.observation, run.steps[-1]
    if TRAINED in observation:
        outputs = {"logits": observation.stored[TRAINED]}
        progress.report("replaying the evaluation")
        call = run.call(last, TRAINED, training=False, outputs=outputs, check_name=TRAINED)
        call.logit_sketch = run.logit_sketch
        for check in judge.forward(call, weights, step=last):
            # Training may leave a model too noisy for this, when its steps have been judged already.
            check.decided = True
    if (loss := observation.values.get(EVALUATION_LOSS)) is not None:
        call = run.call(last, EVALUATION_LOSS, training=False, loss=loss)
        judge.evaluation_loss(call, weights, last, 0.0 if run.is_skipped(last) else run.number(NORM, last))


def _check_other_steps(judge: Judge, run: TrainingRecord, free_run: FreeRun) -> None:
    """Steps without a replay are compared with a free run of the plain model, for as long as that is decisive."""
    schedule, decided = run.history.schedule, 0
    # One token that changes its expert, or one ReLU that flips, parts two honest runs at once.
    has_routing = run.call(run.steps[0], section_of(run.steps[0])).has_routing
    if LOSS in free_run[0] and schedule.has_gaps and not (has_routing or judge.replayer.has_relu_flips):
        decided = _compare_with_free_run(judge, run, free_run)
    if others := [step for step in run.steps if step not in schedule.replayed]:
        rest = "the loss was not compared, since even two correct runs drift too far apart"
        if decided >= others[0]:
            rest = f"the loss and the gradient norm were compared up to step {decided}"
        judge.findings.note(
            f"Of {len(run.steps)} steps, these were replayed in full: {_ranges(schedule.replayed)}. "
            f"In the others, the optimizer's update was replayed, and {rest}."
        )


def _compare_with_free_run(judge: Judge, run: TrainingRecord, free_run: FreeRun) -> int:
    """Returns the last step that could be compared."""
    truth, noisy = free_run
    noise, tolerance = judge.noise, judge.tolerance
    for step in range(1, run.steps[-1] + 1):
        noise = max(noise, *(relative_error(noisy[name][step - 1], truth[name][step - 1]) for name in (NORM, LOSS)))
        limit = _ROOM_FOR_DRIFT * tolerance.multiple * max(noise, tolerance.floor)
        if not limit <= 1e-2:
            return step - 1
        if step not in run.steps:
            continue
        for name in (NORM, LOSS):
            if not (error := relative_error(run.number(name, step), truth[name][step - 1])) <= limit:
                detail = "against a run of the unsplit model from the first step"
                judge.findings.add(step_check(name, error, limit, step, detail))
    return run.steps[-1]


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
