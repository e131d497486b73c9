"""The verified steps of `train` and `finetune`: how the ranks take and record them, and how the judge gets them."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import torch

from parallelx.backends.base import Engine, ResumableEngine
from parallelx.checkpoint.reader import check_restored
from parallelx.data.batch import REFERENCE_SCORES, ModelInputs
from parallelx.jobs.job import Job, Runner
from parallelx.parallel.training.optimizer import learning_rates
from parallelx.result import Check
from parallelx.tasks.base import Run
from parallelx.tasks.forward import record_forward
from parallelx.tasks.reference_scores import check_reference_scores
from parallelx.tasks.saved import Checksums, checksums_of
from parallelx.utils.trees import NamedTensors
from parallelx.verdict.compare.outputs import unpadded
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.local import LocalReplay
from parallelx.verdict.record.history import History, ReplaySchedule
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.sampling import LogitSketch, sketching_logits
from parallelx.verdict.record.step import FORWARD, LOSS, NORM, TRAINED, Call, copy_inputs, section_of
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import StepWeights
from parallelx.verdict.training import TrainingRecord, UpdateRule, judge_training

STEPS = "recorded steps"


class StepResult(NamedTuple):
    loss: float
    grad_norm: float
    # Without the time that it took to record the gradients.
    seconds: float


@dataclass
class RecordedSteps:
    """What the judge needs beside the tensors. It is the value `STEPS` of rank 0's observation."""

    schedule: ReplaySchedule
    loss_scale: float
    # The check of the checkpoint that the ranks have just loaded, if they have.
    restored: Check | None = None
    # Those of the replayed steps, which no model has seen.
    batches: dict[int, ModelInputs] = field(default_factory=dict)
    # Those of the weights and buffers after the last step, which a saved model must have.
    checksums: Checksums = field(default_factory=dict)
    # The same ranks have passed a verification already, and with it their frozen weights.
    is_later: bool = False
    # The steps that a local replay may pass, each with that replay if other judges have made it already.
    local: dict[int, LocalReplay | None] = field(default_factory=dict)
    # Whether a forward without gradients comes before the first step, for its logits.
    has_forward: bool = True


class StepRecorder:
    """Takes consecutive steps on one rank, and records them in the run's observation. All ranks do so together."""

    def __init__(self, run: Run, steps: RecordedSteps) -> None:
        self._run, self._engine, self._observation = run, cast(Engine, run.runner), run.observation
        self._history = history_of(run.job, run.observation, steps)
        self._results: list[StepResult] = []
        self.steps = steps
        if run.observation.folder:
            run.observation.values[STEPS] = steps

    def train_step(self, step: int, batch: ModelInputs) -> StepResult:
        """The model may write into its inputs, so each of its calls gets a copy of `batch`."""
        engine, schedule = self._engine, self.steps.schedule
        is_first = step == schedule.steps[0]
        if is_first:
            if step > 1:
                self._record_state(step - 1)
            if self.steps.has_forward:
                with self._run.watching(FORWARD):
                    self._record_forward(batch)
        with contextlib.ExitStack() as watching:
            if step in schedule.replayed:
                self.steps.batches[step] = batch
                is_traced = step in (self._run.traced_steps or schedule.steps[:1])
                watching.enter_context(self._run.watching(section_of(step), modules=is_traced, gradients=True))
            result = timed_step(engine, batch, functools.partial(self._history.record_gradients, step))
        self._record_state(step)
        self._results.append(result)
        return result

    def finish(self, *, is_saved: bool) -> None:
        """End the record. If the model `is_saved` as it is now, tie the record to its weights."""
        record_results(self._observation, self._results)
        if is_saved:
            self.steps.checksums = checksums_in(self._engine)

    def record_evaluation(self) -> None:
        """Run the last batch in evaluation mode. An engine may compute with other weights than those it reports."""
        step = max(self.steps.batches)
        self._engine.set_training(False)
        with self._run.watching(TRAINED, modules=step in self._run.traced_steps):
            self._record_forward(self.steps.batches[step], TRAINED)

    def _record_forward(self, batch: ModelInputs, logits_as: str | None = None) -> None:
        job, engine = self._run.job, self._engine
        sketch = logit_sketch(job, batch)
        # A hook would change the graph of a model that is compiled whole.
        with sketching_logits(engine.model, None if job.config.compile.whole else sketch):
            record_forward(engine, self._observation, copy_inputs(batch), logits_as, sketch)

    def _record_state(self, step: int) -> None:
        engine = self._engine
        weights = cast(ResumableEngine, engine).trained_weights() if self.steps.is_later else engine.weights()
        self._history.record_weights(step, weights)
        if optimizer := self._engine.saved_optimizer():
            self._history.record_optimizer(step, optimizer)


def judge_steps(job: Job, evidence: Evidence) -> StepWeights | None:
    """Judge what rank 0's `StepRecorder` recorded. Returns the last weights, if the updates to them were right."""
    judge, observation = evidence.judge, evidence.actual
    steps: RecordedSteps = observation.values[STEPS]
    if steps.restored:
        judge.findings.add(steps.restored, steps.schedule.steps[0])
    record = training_record(job, observation, evidence.traces)
    if (forward := record.forward) and _has_been_run(job, forward, evidence):
        forward.expected = evidence.truth.outputs(), evidence.noise_run.outputs()
        forward.mask = unpadded(forward.inputs, job.model.config)
    if REFERENCE_SCORES in (first := steps.batches[record.steps[0]]):
        judge.findings.add(check_reference_scores(judge, first, record.mode), record.steps[0])
    trajectory = judge_training(judge, record, (evidence.truth.values, evidence.noise_run.values))
    return trajectory.after(record.steps[-1]) if judge.findings.has_passed("weights") else None


def training_record(job: Job, observation: Observation, traces: dict[str, list[MicroBatchTrace]]) -> TrainingRecord:
    steps: RecordedSteps = observation.values[STEPS]
    history, mode = history_of(job, observation, steps), Mode(autocast=job.autocast)
    record = TrainingRecord(observation, history, steps.batches, traces, update_rule(job), mode, steps.loss_scale)
    first, last = record.steps[0], record.steps[-1]
    record.local, record.logit_sketch = steps.local, logit_sketch(job, steps.batches[last])
    record.is_models_loss = not job.config.loss.is_custom
    if steps.has_forward:
        sketch = logit_sketch(job, steps.batches[first])
        record.forward = record.call(first, FORWARD, outputs=observation.outputs(), logit_sketch=sketch)
    return record


def _has_been_run(job: Job, forward: Call, evidence: Evidence) -> bool:
    """Whether the reference phase has made this very call: on the first batch, from the first weights."""
    first, inputs, steps = job.workload.batches[0], forward.inputs, evidence.actual.values[STEPS]
    is_same = first.keys() == inputs.keys() and all(value.equal(inputs[name]) for name, value in first.items())
    return is_same and steps.schedule.steps[0] == 1 and not job.config.save_tensors


def logit_sketch(job: Job, batch: ModelInputs) -> LogitSketch | None:
    is_kept_whole = job.config.save_tensors or job.config.compile.closeness
    return None if is_kept_whole else LogitSketch.for_batch(batch, job.model.config)


def timed_step(runner: Runner, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None) -> StepResult:
    """Take a step on a copy of `batch`. `inspect` gets the gradients."""
    inputs, inspecting = copy_inputs(batch), 0.0

    def inspect_untimed(gradients: NamedTensors) -> None:
        nonlocal inspecting
        assert inspect is not None
        began = time.perf_counter()
        inspect(gradients)
        inspecting = time.perf_counter() - began

    start = time.perf_counter()
    loss, grad_norm = runner.train_step(inputs, inspect_untimed if inspect else None)
    return StepResult(loss, grad_norm, time.perf_counter() - start - inspecting)


def record_results(observation: Observation, results: list[StepResult]) -> None:
    """Keep each step's numbers, and compare the losses and norms between the ranks."""
    observation.values[LOSS] = [result.loss for result in results]
    observation.values[NORM] = [result.grad_norm for result in results]
    observation.values["seconds"] = [result.seconds for result in results]
    for name in (LOSS, NORM):
        observation.record(name, torch.tensor(observation.values[name]), store=False)


def check_checkpoint(engine: Engine, checkpoint: Path) -> Check | None:
    """Whether the ranks hold what they have just loaded or saved. None if the engine saves no training state."""
    optimizer = engine.saved_optimizer()
    return check_restored(checkpoint, optimizer) if optimizer else None


def checksums_in(engine: Engine) -> Checksums:
    return checksums_of(itertools.chain(engine.weights(), engine.buffers()))


def update_rule(job: Job) -> UpdateRule:
    optimizer, task = job.optimizer, job.config.task
    rates = None
    if task.traits.configures_optimizer:
        rates = learning_rates(task, optimizer.keywords["lr"], job.workload.total_steps)
    return UpdateRule(optimizer.func, optimizer.keywords, task.clip, rates)


def history_of(job: Job, observation: Observation, steps: RecordedSteps) -> History:
    return History(
        observation,
        steps.schedule,
        job.trained_dtype,
        job.is_coarse,
        keeps_first_gradients=job.config.save_tensors or bool(job.config.compile.closeness),
        frozen=set() if steps.is_later else job.frozen,
        has_narrow_weights=job.weight_dtype != job.trained_dtype,
    )
