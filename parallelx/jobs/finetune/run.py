"""A fine-tuning run as the parent sees it: what its result says however it ends."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from parallelx.config.schema import Config
from parallelx.data.position import Position
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.finetune.folder import Checkpoints
from parallelx.jobs.finetune.journal import Outcome, Start
from parallelx.result import DISTURBED, Result


class FinetuneRun:
    """Looks after a run's checkpoints before and after its ranks, and writes its result.

    `config` is as the user gave it. `journal` follows the ranks' own, so that it outlasts them.
    """

    def __init__(self, config: Config, folder: Path, start: Start, total_steps: int, result: Result) -> None:
        self._config, self._checkpoints, self._result = config, Checkpoints(folder), result
        self._start = start
        self.journal = journal = self._start.journal
        if journal.step > total_steps:
            raise UserError(
                f"{self._start.checkpoint} is past the last of this run's {total_steps} steps. Raise task.steps, or "
                "choose another hydra.run.dir."
            )
        if journal.step and total_steps != journal.total_steps and config.task.lr_schedule in ("linear", "cosine"):
            journal.note(f"After step {journal.step}, the learning rate follows a schedule for {total_steps} steps.")
        if journal.step and config.verify and not journal.last_verified:
            journal.note(f"The first {journal.step} steps were taken with verify=false, so nothing is known of them.")
        journal.total_steps = total_steps
        if journal.step:
            result.notes.append(f"The run went on from step {journal.step}.")

    @contextlib.contextmanager
    def running(self) -> Iterator[Start]:
        """A context around the ranks' work, which writes the journal into the result however that ends."""
        self._checkpoints.clear_leftovers()
        for checkpoint in self._start.damaged:
            self._checkpoints.set_aside(checkpoint, "damaged")
        try:
            yield self._start
        finally:
            self._write_result()

    def fail_early(self) -> None:
        """A check has failed before the first step of this start."""
        self._result.notes += self._checkpoints.set_aside_unverified(self.journal.last_verified)

    def conclude(self, outcome: Outcome) -> None:
        """Put the ranks' outcome into the result. Raises what ended the run, unless that was a failed check."""
        result, self.journal = self._result, outcome.journal
        result.ranks, result.layers, result.traceback = outcome.ranks, outcome.layers, outcome.traceback
        result.checks += outcome.checks
        result.kernels = outcome.kernels
        result.metrics["peak_memory_bytes"] = max(usage.peak_memory_bytes for usage in outcome.ranks)
        is_timed = outcome.has_own_hardware and bool(self.journal.seconds)
        result.metrics["timing_valid"] = is_timed and not outcome.was_disturbed
        if is_timed and outcome.was_disturbed:
            result.notes.append(f"{DISTURBED}, so the timing is not valid.")
        if outcome.expert_imbalance:
            result.output["expert_load"] = outcome.expert_load
            result.metrics["expert_imbalance"] = outcome.expert_imbalance
        if outcome.was_interrupted:
            result.reason = f"The run was stopped after step {self.journal.step} of {self.journal.total_steps}."
            raise KeyboardInterrupt
        if outcome.reason:
            raise (Unsupported if outcome.is_unsupported else UserError)(outcome.reason)
        result.succeed(verified=self._config.verify)
        if self._config.verify and not self.journal.verifications:
            result.verdict, result.reason = "unverified", "All steps were taken with verify=false."

    def _write_result(self) -> None:
        result, journal = self._result, self.journal
        journal.write_into(result)
        result.checks[:0] = journal.worst_checks()
        result.notes += journal.notes + self._data_notes() + journal.coverage.notes()
        if steps := result.coverage.replayed_steps:
            result.notes.append(f"{len(steps)} of {journal.step} steps were replayed, the last being step {steps[-1]}.")
        is_over = result.succeeded and all(check.passed for check in result.checks)
        if not is_over and (steps := self._checkpoints.steps()):
            result.notes.append(f"The same command goes on from checkpoints/step-{steps[-1]}.")

    def _data_notes(self) -> list[str]:
        journal, task = self.journal, self._config.task
        length = self._result.config["task"].get("seq_len") or "task.seq_len"
        notes = Position(**journal.position).notes(length)
        notes += Position(**journal.eval_position).notes(length, "evaluation rows")
        if task.steps is None and (epoch := journal.position.get("epoch", 0)) >= (task.epochs or 1):
            notes.append(f"The epochs had fewer batches than were counted, so the run went on into epoch {epoch + 1}.")
        return notes
