"""The training loop of a fine-tuning run, as every rank runs it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, cast

import torch

from parallelx.backends.base import ResumableEngine
from parallelx.data.batch import Batch, ModelInputs, batch_rows
from parallelx.data.position import DataPosition
from parallelx.data.stream import Drawn
from parallelx.errors import Unsupported
from parallelx.jobs.finetune.checkpointer import Checkpointer
from parallelx.jobs.finetune.first_rank import ORDERLY, FirstRank, StopRequested, start_sidecars
from parallelx.jobs.finetune.journal import Journal, Outcome, Start, is_due
from parallelx.jobs.finetune.verifier import RunEnded, StepVerifier
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.perf.timing import Timing, starved_seconds
from parallelx.jobs.phases import rank as phase
from parallelx.jobs.phases.judge import add_ranks
from parallelx.jobs.phases.rank import Measurement
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.messages import Rank
from parallelx.parallel.mesh import Mesh
from parallelx.result import Result, Stepped, TrainStep, Verification
from parallelx.tasks.base import Run
from parallelx.tasks.steps import StepResult, timed_step, update_rule
from parallelx.utils import memory, progress, stopping
from parallelx.verdict.record.observation import Observation


class Evaluator:
    """`next_batch` gives every evaluation batch and then the position at their end, again and again."""

    def __init__(
        self, job: Job, engine: ResumableEngine, journal: Journal, next_batch: Callable[[], Drawn | DataPosition]
    ) -> None:
        self._config, self._engine, self._journal, self._next_batch = job.config, engine, journal, next_batch

    def should_evaluate(self, step: int) -> bool:
        is_wanted = step in (0, self._journal.total_steps) or is_due(step, self._config.task.eval_every)
        return self._config.data.has_evaluation and is_wanted

    def evaluate(self) -> float:
        """The mean loss over all targets."""
        progress.report("evaluating")
        self._engine.set_training(False)
        total, count = 0.0, 0
        while isinstance(drawn := self._next_batch(), Drawn):
            targets = Batch(drawn.batch).count("labels")
            total += self._engine.loss(drawn.batch) * targets
            count += targets
            progress.report()
        self._note_position(dataclasses.asdict(drawn))
        return total / count

    def _note_position(self, position: dict[str, int]) -> None:
        earlier = self._journal.eval_position
        self._journal.eval_position = position
        if any(earlier.get(name, now) != now for name, now in position.items() if "checksum" in name):
            self._journal.note("The evaluation rows changed during the run, so its evaluation losses are of two sets.")


def run_rank(rank: Rank, trial: Trial, referenced: Referenced | None, start: Start) -> Outcome | None:
    """One rank's part in a fine-tuning run. Rank 0 returns the outcome."""
    sidecars = start_sidecars(trial, referenced, start) if rank.rank == 0 else {}
    job: Job = trial.job.open()
    engine, mesh = phase.start(rank, job)
    outcome = Trainer(job, rank, cast(ResumableEngine, engine), mesh, FirstRank(mesh.world, sidecars), start).run()

    measurement = Measurement(peak_memory_bytes=memory.peak_bytes(mesh.device))
    if seconds := start.journal.seconds:
        measurement.timings["step"] = Timing(repeats=seconds, starved_seconds=start.journal.starved_seconds)
    report = phase.report_of(rank, Run(job, engine, Observation(None), is_reference=False), mesh, [], measurement)
    report.expert_load = engine.expert_load()
    add_ranks(outcome.result, mesh.world.gather_objects(report))
    phase.stop(mesh)
    return outcome if rank.rank == 0 else None


class Trainer:
    """Loads the start; then for each step trains, verifies, evaluates and saves; and last exports the model."""

    def __init__(
        self, job: Job, rank: Rank, engine: ResumableEngine, mesh: Mesh, first: FirstRank, start: Start
    ) -> None:
        self.job, self.engine, self.world, self.first = job, engine, mesh.world, first
        self.journal, self.start = start.journal, start
        self.learning_rate = update_rule(job).rate
        self.has_dropout = job.config.task.dropout and engine.has_dropout
        self.verifier = StepVerifier(job, rank, engine, mesh, first, self.journal)
        self.evaluator = Evaluator(job, engine, self.journal, lambda: self.next_batch("evaluation"))
        self.checkpointer = Checkpointer(job, engine, mesh.world, first, self.journal)

    def run(self) -> Outcome:
        result = Result("error")
        outcome = Outcome(self.journal, result)
        try:
            self.load()
            self.train()
            self.export()
            result.checks = self.verifier.check_export()
            result.succeed(verified=self.verifier.is_enabled)
        except RunEnded as end:
            result.verdict, result.reason = end.verdict, end.reason
            self.checkpointer.set_aside_suspects()
        except ORDERLY as error:
            result.verdict = "unsupported" if isinstance(error, Unsupported) else "error"
            result.reason = str(error)
            result.traceback = error.traceback if isinstance(error, WorkerFailed) else None
            outcome.was_interrupted = isinstance(error, StopRequested)
            self.checkpointer.save_before_stopping()
        result.layers = self.verifier.findings.layers
        return outcome

    def load(self) -> None:
        journal = self.journal
        self.engine.enable_dropout()
        self.engine.skips_non_finite_steps = True
        if checkpoint := self.start.checkpoint:
            self.engine.resume(checkpoint)
            self.verifier.check_resumed(checkpoint)
        elif self.evaluator.should_evaluate(0):
            evaluated = TrainStep(0, None, None, eval_loss=self.evaluator.evaluate())
            self.report(Stepped(evaluated, journal.total_steps))
        if journal.step == journal.total_steps:
            self.repeat_last_checks()
        elif not self.verifier.is_enabled:
            first, layout = journal.step + 1, self.job.config.parallel.name
            journal.note(f"The start at step {first} had verify=false, so its steps under {layout} were not checked.")

    def train(self) -> None:
        journal, total = self.journal, self.journal.total_steps
        for step in range(journal.step + 1, total + 1):
            drawn: Drawn = self.next_batch("training")
            if drawn.note:
                journal.note(drawn.note)
            with self.checkpointer.paused():
                report = self.train_step(step, drawn)
            # A checkpoint of the last step is ready for export, so none is saved before that step has its verdict.
            with self.checkpointer.paused() if step == total else contextlib.nullcontext():
                try:
                    self.stop_unless_finite(report, drawn.batch)
                    self.verifier.after_step(report)
                    if self.evaluator.should_evaluate(step):
                        report.step.eval_loss = self.evaluator.evaluate()
                finally:
                    self.report(report)
            self.checkpointer.save_if_due()
        self.checkpointer.wait()

    def train_step(self, step: int, drawn: Drawn) -> Stepped:
        journal, verifier = self.journal, self.verifier
        report = Stepped(TrainStep(step, None, None, learning_rate=self.learning_rate(step)), journal.total_steps)
        if verifier.restored and self.has_dropout and not verifier.is_due(step):
            # An unbroken run would take this step with dropout, and a stop must change no loss.
            report.verification = self.verify_and_undo(step, drawn.batch)
        verifier.before_step(step)
        starved_before = starved_seconds()
        report.step.loss, report.step.grad_norm, seconds = self.forward_backward_update(step, drawn.batch)
        if not verifier.window:
            report.seconds, report.tokens, report.rows = seconds, drawn.tokens, batch_rows(drawn.batch)
            report.step.tokens_per_second = drawn.tokens / seconds or None
            journal.starved_seconds += starved_seconds() - starved_before
        journal.position, journal.checksums = dataclasses.asdict(drawn.position), {}
        return report

    def forward_backward_update(self, step: int, batch: ModelInputs) -> StepResult:
        engine, window = self.engine, self.verifier.window
        engine.begin_step(step, self.learning_rate(step))
        engine.switch_dropout(on=self.has_dropout and not window)
        engine.set_training(True)
        return window.train_step(step, batch) if window else timed_step(engine, batch)

    def stop_unless_finite(self, report: Stepped, batch: ModelInputs) -> None:
        """A step that is not finite has left the weights as they were, so it can be taken again and recorded."""
        step, loss, grad_norm = report.step.step, report.step.loss, report.step.grad_norm
        assert loss is not None and grad_norm is not None
        # In float16 a gradient may overflow now and then, and its step is skipped.
        if math.isfinite(loss) and (math.isfinite(grad_norm) or self.engine.loss_scale > 1):
            return
        if self.verifier.is_enabled and not self.verifier.window:
            self.verifier.open_window(step)
            self.forward_backward_update(step, batch)
        self.verifier.stop_at_non_finite_step(report)

    def verify_and_undo(self, step: int, batch: ModelInputs) -> Verification:
        """Verify the first step after the start's checkpoint, and load that again."""
        assert self.start.checkpoint is not None
        self.verifier.open_window(step)
        self.forward_backward_update(step, batch)
        verification = self.verifier.close_window()
        try:
            self.verifier.stop_unless_proved(verification)
        except RunEnded:
            self.journal.verifications.append(verification)
            raise
        self.engine.resume(self.start.checkpoint)
        return verification

    def repeat_last_checks(self) -> None:
        """Finish a run that resumes after its last step.

        The data must still be the same. If that step was not verified under this setup, one more is, and undone.
        """
        journal, verifier, step = self.journal, self.verifier, self.journal.step
        drawn: Drawn = self.next_batch("training")
        verifier.note_checksums()
        if verifier.is_enabled and journal.last_verified and not verifier.has_proved_the_end:
            journal.verifications.append(self.verify_and_undo(step + 1, drawn.batch))
            journal.note(f"Step {step + 1} was verified in place of step {step}, and then undone.")
        if self.evaluator.should_evaluate(step):
            journal.steps[-1].eval_loss = self.evaluator.evaluate()

    def export(self) -> None:
        progress.report("saving the model")
        self.engine.save(self.job.saved_folder)
        self.first.call(lambda: self.job.save_companions(self.job.saved_folder))

    def next_batch(self, data: str) -> Any:
        """Rank 0's next batch. This is where all ranks learn of a signal to any, and of a save that has ended."""
        flags = torch.tensor([stopping.is_requested(), self.checkpointer.is_saving])
        is_stopping, is_saving = self.world.host.all_reduce(flags.int()).tolist()
        if is_stopping:
            raise StopRequested
        if not is_saving:
            self.checkpointer.wait()
        return self.first.receive(data)

    def report(self, report: Stepped) -> None:
        self.journal.add(report)
        if self.world.rank == 0:
            progress.tell(report)
