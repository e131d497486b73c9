"""The training loop of a fine-tuning run, as every rank runs it."""

import contextlib
import dataclasses
import math
import shutil
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from parallelx.backends.torch import TorchEngine
from parallelx.checkpoint.background import PendingSave, finish_pending
from parallelx.data.batch import Batch, batch_rows
from parallelx.data.stream import Drawn
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.finetune import judging
from parallelx.jobs.finetune.first_rank import ORDERLY, Sidecars, StopRequested, from_first_rank
from parallelx.jobs.finetune.folder import JOURNAL, Checkpoints
from parallelx.jobs.finetune.journal import Outcome, Start
from parallelx.jobs.finetune.window import Window, WindowRecorder
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases import rank as phase
from parallelx.jobs.verdict.saved import checksums_of
from parallelx.measure import memory
from parallelx.measure.timing import Timing, starved_seconds, was_disturbed
from parallelx.parallel.expert import imbalance
from parallelx.parallel.mesh import Mesh
from parallelx.ranks.context import Rank
from parallelx.result import Stepped, TrainStep, Verification
from parallelx.tasks.finetune import FIRST_STEPS
from parallelx.training.optimizer import learning_rates
from parallelx.utils import progress, stopping

T = TypeVar("T")


# The keys that a resumed run may change, and that decide how the ranks compute.
_SETUP = {"parallel", "patch", "tf32"}


class _Ended(Exception):
    """The run must not go on, nor be saved: a check has failed, or the loss is not finite."""


def run_rank(rank: Rank, trial: Trial, referenced: Referenced | None, start: Start) -> Outcome | None:
    """One rank's part in a fine-tuning run. Rank 0 returns the outcome."""
    sidecars = Sidecars(trial, referenced, start) if rank.rank == 0 else None
    job: Job = trial.job.open()
    engine, mesh = phase.start(rank, job)
    assert isinstance(engine, TorchEngine)
    outcome = Loop(job, engine, mesh, sidecars, start, shares_a_disk=rank.local_world_size == rank.world_size).run()
    usage = phase.usage_of(engine, mesh, memory.peak_bytes(mesh.device))
    outcome.ranks = mesh.world.gather_objects(usage)
    outcome.has_own_hardware = phase.has_own_hardware(rank, mesh)
    timing = Timing(repeats=outcome.journal.seconds, starved_seconds=outcome.journal.starved_seconds)
    outcome.was_disturbed = any(mesh.world.gather_objects(was_disturbed(timing)))
    if load := engine.parallel.expert_load():
        outcome.expert_load, outcome.expert_imbalance = load, imbalance(load)
    outcome.kernels = phase.kernels_of(mesh)
    phase.stop(mesh)
    return outcome if rank.rank == 0 else None


class Loop:
    """Takes the steps, and verifies, evaluates and saves between them. Only rank 0 has `sidecars`."""

    def __init__(
        self, job: Job, engine: TorchEngine, mesh: Mesh, sidecars: Any, start: Start, *, shares_a_disk: bool
    ) -> None:
        self._job, self._engine, self._mesh, self._shares_a_disk = job, engine, mesh, shares_a_disk
        self._task, self._verifies = job.config.task, job.config.verify
        self._setup = job.config.model_dump(mode="json", include=_SETUP) | {"device": job.device_type}
        self._sidecars: Sidecars = sidecars
        self._journal, self._total = start.journal, job.workload.total_steps
        self._rate = learning_rates(self._task, job.optimizer.keywords["lr"], self._total)
        self._checkpoints, self._outcome = Checkpoints(job.folder), Outcome(start.journal)
        self._first_step = self._saved_step = start.journal.step
        # The checkpoint that was loaded, until a step from it has been verified.
        self._restored_from = start.checkpoint
        self._recorder: WindowRecorder | None = None
        self._opened = 0.0
        # Why the last verification could not be completed, if it could not.
        self._trouble: str | None = None
        self._pending: PendingSave | None = None
        # A verification has to be made up for, since its step overflowed in float16 and was skipped.
        self._is_overdue = False
        # False while the weights have taken a step that the journal lacks, and until the last step has its verdict.
        self._may_save = True
        self._has_dropout = self._task.dropout and engine.has_dropout

    def run(self) -> Outcome:
        outcome = self._outcome
        try:
            self._train()
            self._finish_saving()
            self._export()
        except _Ended as end:
            outcome.reason = str(end) or None
            self._keep_only_good_checkpoints()
        except ORDERLY as error:
            outcome.reason, outcome.traceback = str(error), getattr(error, "traceback", None)
            outcome.was_interrupted = isinstance(error, StopRequested)
            outcome.is_unsupported = isinstance(error, Unsupported)
            self._save_before_stopping(error)
        return outcome

    def _train(self) -> None:
        engine, journal = self._engine, self._journal
        engine.enable_dropout()
        engine.skips_non_finite_steps = True
        if self._restored_from:
            engine.resume(self._restored_from)
        elif self._job.config.data.has_evaluation:
            self._tell(Stepped(TrainStep(0, None, None, eval_loss=self._evaluate()), self._total))
        if journal.step == self._total:
            self._conclude_earlier_run()
        elif not self._verifies:
            first, layout = journal.step + 1, self._job.config.parallel.name
            journal.note(f"The start at step {first} had verify=false, so its steps under {layout} were not checked.")
        while (step := journal.step + 1) <= self._total:
            drawn = self._next(lambda: self._sidecars.training_batch())
            journal.note(*filter(None, [drawn.note]))
            news = self._take_step(step, drawn)
            journal.position = dataclasses.asdict(drawn.position)
            try:
                self._conclude_step(news, drawn)
            finally:
                self._tell(news)
            self._may_save = True
            if self._is_multiple(step, self._task.save_every):
                self._save()

    def _conclude_earlier_run(self) -> None:
        """Finish a run that was resumed after its last step.

        The data must still be the same. If that step was not verified under this setup, one more is verified in its
        place and undone.
        """
        journal, step = self._journal, self._total
        drawn = self._next(lambda: self._sidecars.training_batch())
        is_proved = journal.last_verified >= step and journal.proved_setup == self._setup
        if self._verifies and journal.last_verified and not is_proved:
            verification = self._rehearse(step + 1, drawn)
            journal.verifications += [verification] if verification else []
            journal.note(f"Step {step + 1} was verified in place of step {step}, and then undone.")
            self._heed(verification)
        if self._job.config.data.has_evaluation:
            journal.steps[-1].eval_loss = self._evaluate()

    def _take_step(self, step: int, drawn: Drawn) -> Stepped:
        self._may_save = False
        news = Stepped(TrainStep(step, None, None, learning_rate=self._rate(step)), self._total)
        if self._verifies and self._restored_from and self._has_dropout and not self._is_due(step):
            news.verification = self._rehearse(step, drawn)
        if self._verifies and not self._recorder and (self._is_due(step) or self._restored_from):
            self._open_window(step)
        began, starved_before = time.perf_counter(), starved_seconds()
        news.step.loss, news.step.grad_norm = self._step(step, drawn)
        if not self._recorder:
            news.seconds, news.tokens, news.rows = time.perf_counter() - began, drawn.tokens, batch_rows(drawn.batch)
            news.step.tokens_per_second = drawn.tokens / news.seconds or None
            self._journal.starved_seconds += starved_seconds() - starved_before
        self._may_save = step < self._total
        return news

    def _conclude_step(self, news: Stepped, drawn: Drawn) -> None:
        """Verify and evaluate, where either is due. It all goes into `news`."""
        step, loss, norm = news.step.step, news.step.loss, news.step.grad_norm
        assert loss is not None and norm is not None
        # In float16 a gradient may overflow now and then, and its step is skipped.
        is_skipped = not math.isfinite(norm) and self._engine.loss_scale > 1
        if not math.isfinite(loss) or not (math.isfinite(norm) or is_skipped):
            self._stop_at_lost_step(news, drawn)
        if self._recorder and step == self._recorder.window.steps[-1]:
            self._is_overdue = is_skipped and step > FIRST_STEPS and step < self._total
            news.verification = self._close_window(judges=not self._is_overdue)
            self._heed(news.verification)
        if self._job.config.data.has_evaluation and self._is_multiple(step, self._task.eval_every, or_last=True):
            news.step.eval_loss = self._evaluate()

    def _step(self, step: int, drawn: Drawn) -> tuple[float, float]:
        engine = self._engine
        engine.set_optimizer(lr=self._rate(step))
        # Dropout's masks depend on the step alone, however many other calls of the model there have been.
        engine.parallel.streams.calls = step
        engine.switch_dropout(on=self._has_dropout and not self._recorder)
        engine.set_training(True)
        return self._recorder.step(step, drawn.batch) if self._recorder else engine.train_step(drawn.batch)

    def _evaluate(self) -> float:
        """The mean loss over all targets of the evaluation data."""
        progress.report("evaluating")
        self._engine.set_training(False)
        total, count = 0.0, 0
        while isinstance(drawn := self._next(lambda: self._sidecars.evaluation_batch()), Drawn):
            targets = Batch(drawn.batch).count("labels")
            total, count = total + self._engine.loss(drawn.batch) * targets, count + targets
            progress.report()
        earlier, self._journal.eval_position = self._journal.eval_position, dataclasses.asdict(drawn)
        if any(
            earlier.get(name, now) != now for name, now in self._journal.eval_position.items() if "checksum" in name
        ):
            self._journal.note("The evaluation rows changed during the run, so its evaluation losses are of two sets.")
        return total / count

    def _next(self, read: Callable[[], T]) -> T:
        """Rank 0's next batch. This is where all ranks learn of a signal to any, and of a save that has ended."""
        flags = torch.tensor([stopping.is_requested(), self._pending is not None and not self._pending.done()])
        is_stopping, is_saving = self._mesh.world.host.all_reduce(flags.int()).tolist()
        if is_stopping:
            raise StopRequested
        if not is_saving:
            self._finish_saving()
        return self._from_first(read)

    def _tell(self, news: Stepped) -> None:
        self._journal.add(news)
        if self._mesh.world.rank == 0:
            progress.tell(news)

    def _is_multiple(self, step: int, interval: int | None, *, or_last: bool = False) -> bool:
        return (step == self._total and (or_last or bool(interval))) or bool(interval and step % interval == 0)

    def _from_first(self, work: Callable[[], T]) -> T:
        return from_first_rank(self._mesh.world, work)

    # Verifying

    def _is_due(self, step: int) -> bool:
        return step <= FIRST_STEPS or self._is_overdue or self._is_multiple(step, self._task.verify_every, or_last=True)

    def _open_window(self, step: int) -> None:
        """Start recording at `step`. The first steps share one window, which ends early at a save."""
        last = step
        while last < min(FIRST_STEPS, self._total) and not self._is_multiple(last, self._task.save_every):
            last += 1
        folder = self._job.scratch / "window"
        window = Window(range(step, last + 1), folder, self._engine.loss_scale, self._restored_from)
        self._recorder, self._opened = WindowRecorder(window, self._job, self._engine, self._mesh), time.perf_counter()

    def _close_window(self, *, judges: bool = True) -> Verification | None:
        assert self._recorder is not None
        window = self._recorder.finish(shares_a_disk=self._shares_a_disk)
        window.steps = range(window.steps[0], max(window.batches) + 1)
        self._recorder = None
        try:
            if not judges:
                return None
            progress.report(f"verifying step {window.steps[-1]}")
            findings = self._from_first(lambda: self._sidecars.judge(judging.judge_window, window))
        finally:
            # No rank writes the next window's files until these are gone.
            self._mesh.world.barrier()
            shutil.rmtree(window.folder, ignore_errors=True)
            self._mesh.world.barrier()
        self._restored_from, self._trouble, self._outcome.layers = None, findings.trouble, findings.layers
        if not self._journal.verifications:
            self._journal.coverage = findings.coverage
        self._journal.note(*findings.notes)
        checks = findings.checks
        if findings.trouble and all(check.passed for check in checks):
            checks = [dataclasses.replace(check, decided=False) for check in checks]
        return Verification(list(window.steps), checks, time.perf_counter() - self._opened)

    def _rehearse(self, step: int, drawn: Drawn) -> Verification | None:
        """Verify the first step after a checkpoint and load that again, so that the step can be taken with dropout."""
        checkpoint = self._restored_from
        assert checkpoint is not None
        self._open_window(step)
        self._step(step, drawn)
        verification = self._close_window()
        if verification and not verification.passed:
            self._journal.verifications.append(verification)
            raise _Ended
        self._engine.resume(checkpoint)
        return verification

    def _heed(self, verification: Verification | None) -> None:
        """Stop after a failure. Noise may hide a later step, but no setup runs without one decided verification."""
        if verification is None:
            return
        if not verification.passed:
            raise _Ended
        if verification.decided:
            self._journal.proved_setup = self._setup
            return
        noisy = next((check.name for check in verification.checks if not check.decided), "numbers")
        why = self._trouble or f"The plain model's own {noisy} are too noisy at this dtype. Use a wider one."
        reason = f"Nothing could be proved of step {verification.steps[-1]}. {why}"
        if self._journal.proved_setup != self._setup:
            elsewhere = " The earlier steps were proved under another layout, patch or device."
            raise _Ended(reason + elsewhere * bool(self._journal.last_verified))
        self._journal.note(reason)

    def _stop_at_lost_step(self, news: Stepped, drawn: Drawn) -> None:
        """End the run at a step whose loss or gradient is not finite.

        That step has left the weights as they were, so a replay can tell a fault from a run that has diverged.
        """
        step, self._trouble = news.step.step, None
        if self._verifies and not self._recorder:
            self._open_window(step)
            self._step(step, drawn)
        with contextlib.suppress(*ORDERLY):
            news.verification = self._close_window() if self._verifies else None
        what = "gradient" if math.isfinite(news.step.loss or 0) else "loss"
        raise _Ended(f"The {what} of step {step} is not finite. {self._trouble or ''}".strip())

    # Saving

    def _save(self) -> None:
        self._finish_saving()
        self._saved_step = step = self._journal.step
        # Each rank has its own timings.
        journal = self._from_first(self._journal.to_json)
        self._pending = self._engine.start_save(self._checkpoints.path(step), {JOURNAL: journal})

    def _finish_saving(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            finish_pending(self._mesh.world)
            self._from_first(lambda: self._checkpoints.prune(self._task.keep, self._journal.last_verified))

    def _save_before_stopping(self, error: Exception) -> None:
        """Save the latest step, unless the run's first steps have not been verified yet."""
        journal = self._journal
        is_proved = bool(journal.last_verified or self._first_step) or not self._verifies
        try:
            if journal.step > self._saved_step and is_proved and self._may_save:
                progress.report(f"saving step {journal.step}")
                self._save()
            self._finish_saving()
        except UserError as failure:
            journal.note(str(failure))

    def _keep_only_good_checkpoints(self) -> None:
        with contextlib.suppress(UserError):
            self._finish_saving()
        if all(each.passed for each in self._journal.verifications[-1:]):
            return
        journal = self._journal
        journal.note(*self._from_first(lambda: self._checkpoints.set_aside_unverified(journal.last_verified)))

    def _export(self) -> None:
        job, engine = self._job, self._engine
        progress.report("saving the model")
        engine.save(job.saved_folder)
        self._from_first(lambda: job.save_companions(job.saved_folder))
        if self._verifies:
            weights = checksums_of(engine.weights()) | checksums_of(engine.buffers())
            self._outcome.checks = self._from_first(lambda: self._sidecars.judge(judging.judge_saved, weights)).checks
