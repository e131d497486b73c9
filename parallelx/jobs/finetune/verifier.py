"""Decides which steps of a run are recorded, has them judged, and ends the run where they prove too little."""

import contextlib
import dataclasses
import math
import shutil
import time
from typing import cast

from parallelx.backends.base import ResumableEngine
from parallelx.data.batch import ModelInputs
from parallelx.jobs.finetune.first_rank import ORDERLY, FirstRank, judge_window
from parallelx.jobs.finetune.journal import Journal, is_due
from parallelx.jobs.phases.rank import Measurement, RankReport, RankWorker
from parallelx.result import Check, Stepped, Verdict, Verification
from parallelx.tasks.finetune import FIRST_STEPS
from parallelx.tasks.steps import RecordedSteps, StepRecorder, StepResult, update_rule
from parallelx.utils import progress
from parallelx.verdict.compare.replicas import recording_blocks
from parallelx.verdict.findings import Findings
from parallelx.verdict.record.history import ReplaySchedule
from parallelx.verdict.record.step import EVALUATION_LOSS, copy_inputs

# The keys that a resumed run may change, and that decide how the ranks compute.
_SETUP = {"parallel", "patch", "tf32"}


@dataclasses.dataclass
class RunEnded(Exception):
    """The run must neither continue nor be saved: a check has failed, or the loss is not finite."""

    # A failed check overrules both, and needs no reason.
    reason: str | None = None
    verdict: Verdict = "error"


class Window:
    """Takes and records a few consecutive steps on one rank. All ranks do so together, with dropout off."""

    def __init__(self, worker: RankWorker, steps: range, restored: Check | None, *, is_new_setup: bool) -> None:
        job, engine = worker.job, cast(ResumableEngine, worker.engine)
        self._worker, self._job, self._engine = worker, job, engine
        self.folder, self.opened = job.scratch / "window", time.perf_counter()
        rule = update_rule(job)
        # A setup's first updates are checked on all elements. For Adam's very first, checksums do that.
        may_sample = rule.is_elementwise and (not is_new_setup or (rule.is_adam and steps[0] == 1))
        schedule = ReplaySchedule(steps, tuple(steps), may_rebuild=rule.is_adam, may_sample=may_sample)
        self.recorded = RecordedSteps(schedule, engine.loss_scale, restored)
        self._run = worker.new_run(self.folder)
        self._run.traced_steps = steps
        self._run.recorder = worker.recorder(self.folder)
        self._recorder = StepRecorder(self._run, self.recorded)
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
        """End the window at the step that it has come to. Rank 0 gets every rank's record."""
        steps = range(self.steps[0], max(self.recorded.batches) + 1)
        self.recorded.schedule = dataclasses.replace(self.recorded.schedule, steps=steps, replayed=tuple(steps))
        self._recorder.finish()
        # Evaluation mode matters to the evaluation losses, and to the user of the saved model.
        has_evaluation = self._job.config.data.has_evaluation
        if has_evaluation or steps[-1] >= self._job.workload.total_steps:
            self._recorder.record_evaluation()
        if has_evaluation:
            batch = copy_inputs(self.recorded.batches[steps[-1]])
            with self._run.watching(EVALUATION_LOSS):
                self._run.observation.values[EVALUATION_LOSS] = self._engine.loss(batch)
        own = self._worker.report(self._run, self._rows, Measurement())
        # Rank 0's record is large, and it alone needs that.
        return [own, *self._worker.mesh.world.gather_objects(own if own.usage.rank else None)[1:]]

    def _record_dropout(self, batch: ModelInputs) -> None:
        """Record each block's output with dropout and without, to show that the tensor ranks draw the same masks."""
        engine = self._engine
        if self._worker.mesh.tensor.size == 1 or not (self._job.config.task.dropout and engine.has_dropout):
            return
        for is_on in (True, False):
            engine.switch_dropout(on=is_on)
            with recording_blocks(engine.model, self._run.observation, with_dropout=is_on):
                engine.forward(copy_inputs(batch), gather=False)


class StepVerifier:
    """With `verify=false` it opens no window, and only ends a run whose loss is not finite."""

    def __init__(self, worker: RankWorker, first: FirstRank, journal: Journal) -> None:
        job = worker.job
        self._worker, self._job, self._first, self._journal = worker, job, first, journal
        self._setup = job.config.model_dump(mode="json", include=_SETUP) | {"device": job.device_type}
        self.is_enabled = job.config.verify
        self.window: Window | None = None
        # Those of the last window.
        self.findings = Findings()
        # The check of the checkpoint that was loaded, until a step from it has been verified.
        self.restored: Check | None = None
        # The last window's step overflowed in float16 and was skipped, so the next is verified in its place.
        self._is_overdue = False

    def is_due(self, step: int) -> bool:
        interval, total = self._job.config.task.verify_every, self._journal.total_steps
        return step <= FIRST_STEPS or step == total or self._is_overdue or is_due(step, interval)

    @property
    def is_new_setup(self) -> bool:
        return self._journal.proved_setup != self._setup

    def after_step(self, report: Stepped) -> None:
        """If a window ends with this step, put its verification into `report`."""
        step = report.step.step
        if not self.window or step < self.window.steps[-1]:
            return
        is_skipped = not math.isfinite(report.step.grad_norm or 0)
        self._is_overdue = is_skipped and FIRST_STEPS < step < self._journal.total_steps
        if self._is_overdue:
            self._drop_window()
        else:
            report.verification = self.close_window()
            self.stop_unless_proved(report.verification)

    def open_window(self, step: int) -> None:
        """Start recording at `step`. The first steps share one window, which ends early at a save."""
        last = step
        while last < min(FIRST_STEPS, self._journal.total_steps) and not is_due(last, self._job.config.task.save_every):
            last += 1
        self.window = Window(self._worker, range(step, last + 1), self.restored, is_new_setup=self.is_new_setup)

    def close_window(self) -> Verification:
        window, journal = self.window, self._journal
        assert window is not None
        ranks = window.finish()
        progress.report(f"verifying step {window.steps[-1]}")
        try:
            self.findings = findings = self._first.judge(judge_window, ranks)
        finally:
            self._drop_window()
        self.restored = None
        if window.steps[-1] <= journal.total_steps:
            journal.checksums = window.recorded.checksums
        if not journal.verifications:
            journal.coverage = findings.coverage
        journal.note(*findings.notes)
        checks = findings.checks
        if findings.undecided and findings.passed:
            checks = [dataclasses.replace(check, decided=False) for check in checks]
        return Verification(list(window.steps), checks, time.perf_counter() - window.opened)

    def stop_unless_proved(self, verification: Verification) -> None:
        """Stop after a failure, and unless this setup has passed a verification that was not too noisy to decide."""
        journal = self._journal
        if not verification.passed:
            raise RunEnded
        if verification.decided:
            journal.proved_setup = self._setup
            return
        noisy = next((check.name for check in verification.checks if not check.decided), "numbers")
        why = self.findings.undecided or f"The plain model's own {noisy} are too noisy at this dtype. Use a wider one."
        reason = f"Nothing could be proved of step {verification.steps[-1]}. {why}"
        if not self.is_new_setup:
            journal.note(reason)
            return
        if journal.last_verified:
            reason += " The earlier steps were proved under another layout, patch or device."
        raise RunEnded(reason, "unsupported" if self.findings.undecided else "error")

    def stop_at_non_finite_step(self, report: Stepped) -> None:
        """End the run. The judge tells a fault from a run that has diverged, if the step is in a window."""
        self.findings = Findings()
        if self.window:
            with contextlib.suppress(*ORDERLY):
                report.verification = self.close_window()
        what = "gradient" if math.isfinite(report.step.loss or 0) else "loss"
        raise RunEnded(f"The {what} of step {report.step.step} is not finite. {self.findings.undecided or ''}".strip())

    def _drop_window(self) -> None:
        assert self.window is not None
        folder, self.window = self.window.folder, None
        # No rank writes the next window's files until these are gone.
        self._worker.mesh.world.barrier()
        shutil.rmtree(folder, ignore_errors=True)
        self._worker.mesh.world.barrier()
