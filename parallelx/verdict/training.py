"""The verdict on a run of steps: each replayed step from the ranks' weights, and each update from their gradients."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from parallelx.errors import Unsupported
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.compare.updates import STEP_LIMIT
from parallelx.verdict.findings import Diverged
from parallelx.verdict.judge import LEAST_SIZE, Judge, check_own_norm
from parallelx.verdict.record.history import History
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.step import (
    EVALUATION_LOSS,
    FORWARD,
    LOSS,
    NORM,
    TRAINED,
    Call,
    StepRecord,
    outputs_in,
    section_of,
)
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import StepWeights
from parallelx.verdict.trajectory import Trajectory, UpdateRule

# Two honest runs drift apart at a rate that varies widely, so a free run is given this much more room.
_ROOM_FOR_DRIFT = 100
# The losses and norms of the plain model as it trained by itself from the first step: the truth's, and the noise's.
FreeRun = tuple[Mapping[str, list[float]], Mapping[str, list[float]]]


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
            forward=self.call(step, FORWARD, outputs=outputs_in(self.observation)) if step == first else None,
        )


def judge_training(judge: Judge, run: TrainingRecord, free_run: FreeRun | None = None) -> Trajectory:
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
        raise Unsupported("Every step overflowed in float16, in the plain model too; try dtype=bfloat16.")

    _check_other_steps(judge, run, free_run)

    if findings.has_passed("weights"):
        with findings.keeping_failures():
            _judge_evaluation(judge, run, trajectory.after(run.steps[-1]))
    return trajectory


def _judge_steps(judge: Judge, run: TrainingRecord, trajectory: Trajectory) -> None:
    """Replay the steps up to the first that is wrong."""
    findings = judge.findings
    for step in run.history.schedule.replayed:
        if truth := judge.step(run.step(step, trajectory.after(step - 1))).truth:
            trajectory.trained[step] = set(truth.gradients)
        if step in run.history.schedule.rebuilt and findings.passed:
            for check in trajectory.check_whole(step):
                findings.add(check)
        if not findings.passed:
            break


def _judge_evaluation(judge: Judge, run: TrainingRecord, weights: StepWeights | None) -> None:
    """An engine may compute with other weights than those it reports, and a layer may be wrong only in evaluation."""
    observation, last = run.observation, run.steps[-1]
    if TRAINED in observation:
        outputs = {"logits": observation.reader(TRAINED)}
        call = run.call(last, TRAINED, training=False, outputs=outputs, check_name=TRAINED)
        for check in judge.forward(call, weights, step=last):
            # Training may leave a model too noisy for this, when its steps have been judged already.
            check.decided = True
    if (loss := observation.values.get(EVALUATION_LOSS)) is not None:
        call = run.call(last, EVALUATION_LOSS, training=False, loss=loss)
        judge.evaluation_loss(call, weights, last, 0.0 if run.is_skipped(last) else run.number(NORM, last))


def _check_other_steps(judge: Judge, run: TrainingRecord, free_run: FreeRun | None) -> None:
    """Steps without a replay are compared with a free run of the plain model, for as long as that is decisive."""
    schedule, decided = run.history.schedule, 0
    # One token that changes its expert, or one ReLU that flips, parts two honest runs at once.
    has_routing = run.call(run.steps[0], section_of(run.steps[0])).has_routing
    if free_run and LOSS in free_run[0] and schedule.has_gaps and not (has_routing or judge.replayer.has_relu_flips):
        decided = _compare_with_free_run(judge, run, *free_run)
    if others := [step for step in run.steps if step not in schedule.replayed]:
        rest = "two honest runs differ too much for the loss to decide anything"
        if decided >= others[0]:
            rest = f"the loss and the norm were compared up to step {decided}"
        judge.findings.note(
            f"Of {len(run.steps)} steps, these were replayed: {_ranges(schedule.replayed)}. Every update was. "
            f"In the other steps {rest}."
        )


def _compare_with_free_run(
    judge: Judge, run: TrainingRecord, truth: Mapping[str, list[float]], noisy: Mapping[str, list[float]]
) -> int:
    """Returns the last step that could be compared."""
    noise, tolerance = judge.noise, judge.tolerance
    for step in range(1, run.steps[-1] + 1):
        noise = max(noise, *(_relative(noisy[name][step - 1], truth[name][step - 1]) for name in (NORM, LOSS)))
        limit = _ROOM_FOR_DRIFT * tolerance.multiple * max(noise, tolerance.floor)
        if not limit <= 1e-2:
            return step - 1
        if step not in run.steps:
            continue
        for name in (NORM, LOSS):
            check = verdict_on(name, _relative(run.number(name, step), truth[name][step - 1]), limit, f"step {step}")
            if not check.passed:
                detail = "against a run of the plain model from the first step"
                judge.findings.add(dataclasses.replace(check, detail=detail, step=step))
    return run.steps[-1]


def _relative(value: float, true: float) -> float:
    return abs(value - true) / max(abs(true), LEAST_SIZE)


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
