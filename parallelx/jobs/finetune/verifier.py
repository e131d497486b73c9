"""Decides which steps of a run are recorded, has them judged, and ends the run where they prove too little."""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import shutil
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from parallelx.backends.base import ResumableEngine
from parallelx.backends.compiling.compiler import Compiler
from parallelx.data.batch import batch_rows
from parallelx.jobs.finetune.first_rank import ORDERLY, FirstRank
from parallelx.jobs.finetune.frozen import FrozenWeights
from parallelx.jobs.finetune.journal import Journal, is_due
from parallelx.jobs.finetune.judges import Request, judge_window, replay_share
from parallelx.jobs.finetune.window import Window, ranks_near_the_first
from parallelx.jobs.phases.rank import RankReport, RankWorker
from parallelx.result import Check, Stepped, Verdict, Verification, why_undecided
from parallelx.tasks.finetune import FIRST_STEPS, window_schedule
from parallelx.tasks.steps import STEPS, RecordedSteps
from parallelx.utils import memory, progress
from parallelx.verdict.compare.updates import WEIGHTS
from parallelx.verdict.findings import Findings

T = TypeVar("T")

# The keys that a resumed run may change, and that decide how the ranks compute.
_SETUP = {"parallel", "patch", "tf32"}


@dataclasses.dataclass
class RunEnded(Exception):
    """The run must neither continue nor be saved: a check has failed, or the loss is not finite."""

    # A failed check overrules both, and needs no reason.
    reason: str | None = None
    verdict: Verdict = "error"


class StepVerifier:
    """With `verify=false` it opens no window, and only ends a run whose loss is not finite."""

    def __init__(
        self, worker: RankWorker, first: FirstRank, journal: Journal, compiler: Compiler | None, *, is_divisible: bool
    ) -> None:
        job, self._is_divisible = worker.job, is_divisible
        self._worker, self._job, self._first, self._journal = worker, job, first, journal
        self._setup = job.config.model_dump(mode="json", include=_SETUP) | {"device": job.device_type}
        # Entries only where they are on, since earlier releases' setups lack them.
        if job.is_padding_free:
            self._setup["padding_free"] = True
        if compiler:
            self._setup["compile"] = job.config.compile.model_dump(include={"name", "mode"})
        self._compiler = compiler
        self.is_enabled = job.config.verify
        self.window: Window | None = None
        # Those of the last window.
        self.findings = Findings()
        # The check of the checkpoint that was loaded, until a step from it has been verified.
        self.restored: Check | None = None
        # The last window's step overflowed in float16 and was skipped, so the next is verified in its place.
        self._is_overdue = False
        # The ranks on rank 0's machine, whose judges share the later steps' rows.
        self._near = ranks_near_the_first(worker) if self.is_enabled else []
        # As they were before the first verification of these ranks; and whether one has passed.
        self._frozen: FrozenWeights | None = None
        self._has_passed = False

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
        steps = range(step, last + 1)
        # Evaluation mode matters to the evaluation losses, and to the user of the saved model.
        is_evaluated = self._job.config.data.has_evaluation or last >= self._job.workload.total_steps
        schedule = window_schedule(self._job, steps, is_new_setup=self.is_new_setup, is_evaluated=is_evaluated)
        recorded = RecordedSteps(schedule, cast(ResumableEngine, self._worker.engine).loss_scale, self.restored)
        recorded.is_later = self._has_passed
        self._frozen = self._frozen or FrozenWeights(self._worker.engine.model, self._job.frozen)
        # In a wider dtype the replay from end to end is the sharper one.
        if self._is_divisible and self._job.is_coarse:
            recorded.local = dict.fromkeys(steps if recorded.is_later else steps[1:])
            recorded.has_forward = not recorded.is_later
        self.window = Window(self._worker, recorded, self._compiler, is_near=self._worker.rank.rank in self._near)

    def close_window(self) -> Verification:
        window, journal = self.window, self._journal
        assert window is not None
        ranks = window.finish()
        progress.report(f"verifying step {window.steps[-1]}")
        try:
            self._share_replay(window, ranks)
            self.findings = findings = self.ask_judge(judge_window, ranks)
        finally:
            self._drop_window()
        self._check_frozen(window.steps[-1])
        self.restored = None
        if window.steps[-1] <= journal.total_steps:
            journal.checksums = window.recorded.checksums
        if not journal.verifications:
            journal.coverage = findings.coverage
        findings.note_sampled(journal.coverage.sampled)
        journal.coverage.sampled = findings.coverage.sampled
        journal.note(*findings.notes)
        checks = findings.checks
        if findings.undecided and findings.passed:
            checks = [dataclasses.replace(check, decided=False) for check in checks]
        return Verification(list(window.steps), checks, time.perf_counter() - window.opened)

    def ask_judge(self, function: Callable[..., T], *arguments: Any) -> T:
        """Have rank 0's judge call one of the functions in `judges`."""
        mesh = self._worker.mesh
        memory.release_cache(mesh.device)
        request = Request(function, arguments, mesh.device) if mesh.world.rank == 0 else None
        [(answer, notes)] = self._first.judge(request)
        self._journal.note(*notes)
        return answer

    def _share_replay(self, window: Window, reports: list[RankReport]) -> None:
        """Have each rank's judge replay some rows of the later steps, and add what they found to rank 0's record."""
        recorded, mesh, rank = window.recorded, self._worker.mesh, self._worker.rank.rank
        judges = self._near[: batch_rows(recorded.batches[window.steps[0]])]
        steps = [step for step in window.steps if step in recorded.local and recorded.schedule.has_whole(step - 1)]
        if len(judges) < 2 or not steps:
            return
        memory.release_cache(mesh.device)
        request, shared = None, mesh.world.broadcast_object(reports)
        if rank in judges:
            on_device = 1 if mesh.world.uses_nccl else len(judges)
            arguments = shared, steps, judges.index(rank), len(judges)
            request = Request(replay_share, arguments, mesh.device, on_device, len(judges))
        by_judge, notes = zip(*self._first.judge(request), strict=True)
        self._journal.note(*itertools.chain(*notes))
        if rank == 0:
            local = reports[0].observation.values[STEPS].local
            for step, shares in zip(steps, zip(*by_judge, strict=True), strict=True):
                if all(shares):
                    local[step] = functools.reduce(operator.add, shares)
                else:
                    del local[step]

    def _check_frozen(self, step: int) -> None:
        """The first verification compares samples of the frozen weights. No bit of them may change from then on."""
        assert self._frozen is not None
        if changed := list(itertools.chain(*self._worker.mesh.world.gather_objects(self._frozen.changed()))):
            check = Check(WEIGHTS, False, None, None, changed[0], "it is frozen, and has changed", step=step)
            self.findings.comparisons.insert(0, check)

    def stop_unless_proved(self, verification: Verification) -> None:
        """Stop after a failure, and unless this setup has passed a verification that was not too noisy to decide."""
        journal = self._journal
        if not verification.passed:
            raise RunEnded
        if verification.decided:
            journal.proved_setup, self._has_passed = self._setup, True
            return
        name = next((check.name for check in verification.checks if not check.decided), "numbers")
        reason = (
            f"Step {verification.steps[-1]} could not be verified. {self.findings.undecided or why_undecided(name)}"
        )
        if not self.is_new_setup:
            journal.note(reason)
            return
        if journal.last_verified:
            reason += " The earlier steps were verified under another layout, patch or device."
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
        window, self.window = self.window, None
        # No rank writes the next window's files until these are gone.
        self._worker.mesh.world.barrier()
        window.files.close()
        shutil.rmtree(window.folder, ignore_errors=True)
        self._worker.mesh.world.barrier()
