"""A few steps in a row that the ranks record, so that they can be replayed."""

import dataclasses
import functools
from dataclasses import dataclass, field
from pathlib import Path

import torch

from parallelx.backends.torch import TorchEngine
from parallelx.data.batch import ModelInputs
from parallelx.jobs.job import Job
from parallelx.jobs.phases.rank import recorder_for
from parallelx.jobs.verdict.sharding import Holdings, counting_rows
from parallelx.parallel.mesh import Mesh
from parallelx.tasks.forward import record_forward
from parallelx.tasks.train import history_of, update_rule
from parallelx.training.elementwise import ignores_shapes
from parallelx.verify.history import History, Schedule
from parallelx.verify.observation import Observation
from parallelx.verify.outputs import FORWARD
from parallelx.verify.record import Recording
from parallelx.verify.replicas import recording_blocks
from parallelx.verify.training import LOSS, NORM, stretch_of
from parallelx.verify.updates import OptimizerState

EVALUATED_LOSS, LAST_OPTIMIZER = "loss as it is evaluated", "last optimizer state"


@dataclass
class RankRecord:
    observation: Observation
    recording: Recording
    holdings: Holdings


@dataclass
class Window:
    """What the judge gets: the steps, their batches, and each rank's record."""

    steps: range
    folder: Path
    loss_scale: float
    # The checkpoint that the ranks have just loaded, if they have.
    restored_from: Path | None = None
    batches: dict[int, ModelInputs] = field(default_factory=dict)
    ranks: list[RankRecord] = field(default_factory=list)

    def history(self, job: Job, observation: Observation) -> History:
        ways = {"may_rebuild": update_rule(job).is_adam, "may_sample": ignores_shapes(job.optimizer)}
        return history_of(job, observation, Schedule(self.steps, tuple(self.steps), **ways))


class WindowRecorder:
    """Takes a window's steps on one rank. All ranks do so together, with dropout off."""

    def __init__(self, window: Window, job: Job, engine: TorchEngine, mesh: Mesh) -> None:
        self.window, self._job, self._engine, self._mesh = window, job, engine, mesh
        self._observation = Observation(window.folder if mesh.world.rank == 0 else None, {LOSS: [], NORM: []})
        self._history = window.history(job, self._observation)
        self._recorder = recorder_for(job, engine, mesh, None, window.folder / f"rank{mesh.world.rank}")
        self._rows = [0]

    def step(self, step: int, batch: ModelInputs) -> tuple[float, float]:
        """Returns the loss and the gradient norm."""
        engine, observation, is_first = self._engine, self._observation, step == self.window.steps[0]
        self.window.batches[step] = batch
        if is_first and step > 1:
            self._history.record_weights(step - 1, engine.weights())
            self._history.record_optimizer(self._optimizer_state())
        if is_first:
            with self._recorder.watching(FORWARD, modules=False):
                record_forward(engine, observation, batch)
            if self._job.config.data.has_evaluation:
                observation.values[EVALUATED_LOSS] = engine.loss(batch)
            self._record_dropout(batch)
        counting = counting_rows(engine.model, self._rows)
        with counting, self._recorder.watching(stretch_of(step), modules=is_first, gradients=True):
            numbers = engine.train_step(batch, functools.partial(self._history.record_gradients, step))
        self._history.record_weights(step, engine.weights())
        for name, number in zip((LOSS, NORM), numbers, strict=True):
            observation.values[name].append(number)
        return numbers

    def finish(self, *, shares_a_disk: bool) -> Window:
        """The window as far as it has come, with every rank's record."""
        observation, recording, engine = self._observation, self._recorder.recording, self._engine
        observation.values[LAST_OPTIMIZER] = self._optimizer_state()
        for name in (LOSS, NORM):
            observation.record(name, torch.tensor(observation.values[name]), store=False)
        if self._mesh.world.rank and not shares_a_disk:
            recording.file.take_along()
        weights, moments = (sum(map(torch.numel, held)) for held in (engine.held_parameters(), engine.held_moments()))
        own = RankRecord(observation, recording, Holdings(weights, moments, max(self._rows)))
        # Rank 0's samples are large, and it alone needs them.
        others = self._mesh.world.gather_objects(own if self._mesh.world.rank else None)[1:]
        return dataclasses.replace(self.window, ranks=[own, *others])

    def _record_dropout(self, batch: ModelInputs) -> None:
        """Record each block's output with dropout and without, to show that the tensor ranks draw the same masks."""
        engine = self._engine
        if self._mesh.tensor.size == 1 or not (self._job.config.task.dropout and engine.has_dropout):
            return
        for is_on in (True, False):
            engine.switch_dropout(on=is_on)
            with recording_blocks(engine.model, self._observation, with_dropout=is_on):
                engine.forward(batch, gather=False)

    def _optimizer_state(self) -> OptimizerState:
        saved = self._engine.saved_optimizer()
        state = self._history.sampled_optimizer(saved.whole_moments(), saved.description["counters"])
        return state if self._observation.folder else OptimizerState()
