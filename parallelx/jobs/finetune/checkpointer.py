"""Saves a run's checkpoints in the background, and keeps only those that are wanted and can be trusted."""

import contextlib
from collections.abc import Iterator

from parallelx.backends.base import ResumableEngine
from parallelx.checkpoint.background import PendingSave, finish_pending
from parallelx.errors import UserError
from parallelx.jobs.finetune.first_rank import FirstRank
from parallelx.jobs.finetune.folder import JOURNAL, Checkpoints
from parallelx.jobs.finetune.journal import Journal, is_due
from parallelx.jobs.job import Job
from parallelx.parallel.comm.group import Group
from parallelx.utils import progress


class Checkpointer:
    """All ranks call each method together, except `is_saving`."""

    def __init__(self, job: Job, engine: ResumableEngine, world: Group, first: FirstRank, journal: Journal) -> None:
        self._config, self._engine, self._world, self._first, self._journal = job.config, engine, world, first, journal
        self._checkpoints = Checkpoints(job.folder)
        self._first_step = self._saved_step = journal.step
        self._pending: PendingSave | None = None
        self._is_paused = False
        # The best step up to the last save. A later one has no checkpoint yet to take its place.
        self._saved_best = journal.best_step

    @property
    def is_saving(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block that leaves nothing worth saving if it raises."""
        self._is_paused = True
        yield
        self._is_paused = False

    def save_if_due(self) -> None:
        step, interval = self._journal.step, self._config.task.save_every
        is_best = self._journal.steps[-1].eval_loss is not None and step == self._journal.best_step
        if interval and (step == self._journal.total_steps or is_best or is_due(step, interval)):
            self._save()

    def wait(self) -> None:
        """Finish the save that is under way, and then remove the checkpoints that it replaces."""
        if self._pending:
            self._pending = None
            finish_pending(self._world)
            keep, verified = self._config.task.keep, self._journal.last_verified
            self._first.call(lambda: self._checkpoints.prune(keep, verified, self._saved_best))

    def save_before_stopping(self) -> None:
        """Save the latest step, unless the run's first steps have not been verified yet."""
        journal = self._journal
        is_trusted = journal.last_verified or self._first_step or not self._config.verify
        try:
            if journal.step > self._saved_step and is_trusted and not self._is_paused:
                progress.report(f"saving step {journal.step}")
                self._save()
            self.wait()
        except UserError as failure:
            journal.note(str(failure))

    def set_aside_suspects(self) -> None:
        """If the last verification failed, mark the checkpoints that no passed one has followed."""
        journal = self._journal
        with contextlib.suppress(UserError):
            self.wait()
        if journal.verifications and not journal.verifications[-1].passed:
            journal.note(*self._first.call(lambda: self._checkpoints.set_aside_unverified(journal.last_verified)))

    def _save(self) -> None:
        self.wait()
        self._saved_step = step = self._journal.step
        self._saved_best = self._journal.best_step
        # Each rank has its own timings.
        journal = self._first.call(self._journal.to_json)
        self._pending = self._engine.start_save(self._checkpoints.path(step), {JOURNAL: journal})
