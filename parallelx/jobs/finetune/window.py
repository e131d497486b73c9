"""The record of the steps that one verification covers, as each rank makes it."""

import contextlib
import dataclasses
import secrets
import time
from pathlib import Path
from typing import cast

from parallelx.backends.base import ResumableEngine
from parallelx.backends.compiling.compiler import Compiler
from parallelx.data.batch import ModelInputs
from parallelx.jobs.phases.rank import Measurement, RankReport, RankWorker
from parallelx.tasks.steps import RecordedSteps, StepRecorder, StepResult
from parallelx.utils.machine import memory_file
from parallelx.verdict.compare.replicas import recording_blocks
from parallelx.verdict.record.step import EVALUATION_LOSS, copy_inputs


class Window:
    """Takes and records a few consecutive steps on one rank. All ranks do so together, with dropout off.

    The modules' outputs stay in memory. `is_near` says whether this rank and rank 0 can read each other's.
    """

    def __init__(
        self, worker: RankWorker, recorded: RecordedSteps, compiler: Compiler | None, *, is_near: bool
    ) -> None:
        self._worker, self._job, self._engine = worker, worker.job, cast(ResumableEngine, worker.engine)
        self.folder, self.opened = worker.job.scratch / "window", time.perf_counter()
        self.recorded, self._is_near = recorded, is_near
        self.files = contextlib.ExitStack()
        self._run = worker.new_run(self.folder)
        self._run.traced_steps = self.steps
        self._run.recorder = worker.recorder(self._new_file(worker.rank.rank), compiler)
        self._recorder = StepRecorder(self._run, recorded)
        self._rows: list[int] = []

    @property
    def steps(self) -> range:
        return self.recorded.schedule.steps

    def train_step(self, step: int, batch: ModelInputs) -> StepResult:
        if step == self.steps[0]:
            self._record_dropout(batch)
        with self._worker.counting_rows(self._rows):
            return self._recorder.train_step(step, batch)

    def finish(self) -> list[RankReport]:
        """End the window at the step that it has come to. Returns every rank's record, on rank 0 alone."""
        steps = range(self.steps[0], max(self.recorded.batches) + 1)
        self.recorded.schedule = dataclasses.replace(self.recorded.schedule, steps=steps, replayed=tuple(steps))
        is_last = steps[-1] >= self._job.workload.total_steps
        self._recorder.finish(is_saved=is_last)
        if self._job.config.data.has_evaluation or is_last:
            self._recorder.record_evaluation()
        if self._job.config.data.has_evaluation:
            batch = copy_inputs(self.recorded.batches[steps[-1]])
            with self._run.watching(EVALUATION_LOSS):
                self._run.observation.values[EVALUATION_LOSS] = self._engine.loss(batch)[0]
        own = self._worker.report(self._run, self._rows, Measurement())
        if own.recording and not self._is_near:
            own.recording.take_along()
        reports: list[RankReport] = self._worker.mesh.world.gather_to_first(own)
        for rank, recording in enumerate(report.recording for report in reports):
            if recording and recording.has_travelled:
                recording.file.put_down(self._new_file(rank))
        return reports

    def _new_file(self, rank: int) -> Path:
        return memory_file(self.files, self.folder / f"rank{rank}")

    def _record_dropout(self, batch: ModelInputs) -> None:
        """Record each block's output with dropout and without, to show that the tensor ranks draw the same masks."""
        engine = self._engine
        if self._worker.mesh.tensor.size == 1 or not (self._job.config.task.dropout and engine.has_dropout):
            return
        for is_on in (True, False):
            engine.switch_dropout(on=is_on)
            with recording_blocks(engine.model, self._run.observation, with_dropout=is_on):
                engine.forward(copy_inputs(batch), gather=False)


def ranks_near_the_first(worker: RankWorker) -> list[int]:
    """The ranks that can read a file in rank 0's memory. On another machine its path is another file, or none."""
    world = worker.mesh.world
    with contextlib.ExitStack() as files:
        offer = None
        if world.rank == 0:
            offer = memory_file(files, worker.job.scratch / "token"), secrets.token_bytes()
            offer[0].write_bytes(offer[1])
        path, token = world.broadcast_object(offer)
        is_near = False
        with contextlib.suppress(OSError):
            is_near = path.is_file() and path.stat().st_size == len(token) and path.read_bytes() == token
        return [rank for rank, each in enumerate(world.gather_objects(is_near)) if each]
