"""A fine-tuning run as the parent sees it: its phases, and what its result says however it ends."""

import time

from parallelx.data.position import DataPosition
from parallelx.errors import UserError
from parallelx.jobs.comparing import add_part, run_trials
from parallelx.jobs.finetune.folder import Checkpoints
from parallelx.jobs.finetune.journal import Outcome, Start
from parallelx.jobs.folder import JobFolder, save_unfinished
from parallelx.jobs.handoff import Prepared, Referenced
from parallelx.jobs.launching import Phases
from parallelx.result import Stepped, worst_of_each_name

_SECONDS_BETWEEN_SAVES = 30.0


class FinetuneRun:
    """Looks after a run's checkpoints before and after its ranks, and writes its result.

    `journal` follows the ranks' own, so that it outlasts them.
    """

    def __init__(self, phases: Phases, prepared: Prepared, folder: JobFolder) -> None:
        self._phases, self._config, self._result, self._folder = phases, phases.config, prepared.result, folder
        self._checkpoints = Checkpoints(folder.path)
        self._trial, *self._wider_trials = prepared.trials
        self._start: Start = phases.call("starting", self._trial, self._config)
        self.journal = self._start.journal
        self._set_length(prepared.total_steps)
        self._has_begun = False
        self._saved_at = time.monotonic()

    def run(self) -> None:
        # A finished run's record stays until there is a step to add to it.
        if self._folder.finished_steps is None:
            self._begin()
        referenced = None
        if self._config.verify:
            began = time.monotonic()
            referenced = self._phases.reference(self._trial, self._result.notes)
            self._result.notes += referenced.notes
            if not self._pass_wider_trials(referenced):
                return
            self.journal.reference_seconds += time.monotonic() - began
        self._checkpoints.clear_leftovers()
        for checkpoint in self._start.damaged:
            self._checkpoints.set_aside(checkpoint, "damaged")
        arguments = "finetune.loop:run_rank", self._trial, referenced, self._start
        try:
            self._conclude(self._phases.run_ranks(*arguments, on_progress=self._follow, stops_itself=True)[0])
        finally:
            self._write_result()

    def _set_length(self, total_steps: int) -> None:
        journal, config, folder = self.journal, self._config, self._folder
        if journal.step > total_steps:
            raise UserError(
                f"{self._start.checkpoint} is past the last of this run's {total_steps} steps. Raise task.steps, or "
                "choose another hydra.run.dir."
            )
        if total_steps < (folder.finished_steps or 0):
            raise UserError(
                f"The model in {folder.path} has taken {folder.finished_steps} steps, and one with fewer would "
                "replace it. Raise task.steps, or choose another hydra.run.dir."
            )
        if journal.step and total_steps != journal.total_steps and config.task.lr_schedule in ("linear", "cosine"):
            journal.note(f"After step {journal.step}, the learning rate follows a schedule for {total_steps} steps.")
        if journal.step and config.verify and not journal.last_verified:
            journal.note(f"The first {journal.step} steps were taken with verify=false, so they were not checked.")
        journal.total_steps = total_steps
        if journal.step:
            self._result.notes.append(f"The run resumed from step {journal.step}.")

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._folder.begin()
            self._checkpoints.begin(self._config)

    def _pass_wider_trials(self, referenced: Referenced) -> bool:
        """Where rounding could hide a fault, check a few steps in wider dtypes. False if that ends the run."""
        result, journal = self._result, self.journal
        if not (self._wider_trials and (self._trial.is_coarse or referenced.has_relu_flips)):
            return True
        if journal.proved_logic and journal.proved_logic == self._start.logic:
            result.checks += journal.wider_checks
            result.notes.append(
                "The checks in a wider dtype are reused from before the resume, as the setup is the same."
            )
            return True
        run_trials(self._phases, self._wider_trials, result, verifies=True)
        if not all(check.passed for check in result.checks):
            result.notes += self._checkpoints.set_aside_unverified(self.journal.last_verified)
        elif result.verdict == "pass":
            # The run has passed only once it has ended.
            result.verdict = "error"
            journal.wider_checks, journal.proved_logic = list(result.checks), self._start.logic
            return True
        return False

    def _follow(self, news: object) -> None:
        """Keep up with the ranks' steps, and now and then save them in case this process is killed."""
        if isinstance(news, Stepped):
            self._begin()
            self.journal.add(news)
        if self._folder.has_begun and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.journal.write_into(self._result)
            save_unfinished(self._result, self._folder.path)
            self._saved_at = time.monotonic()
        self._phases.on_progress(news)

    def _conclude(self, outcome: Outcome) -> None:
        result, ended = self._result, outcome.result
        self.journal = outcome.journal
        add_part(result, ended)
        result.verdict, result.reason, result.traceback = ended.verdict, ended.reason, ended.traceback
        if outcome.was_interrupted:
            result.reason = f"The run was stopped after step {self.journal.step} of {self.journal.total_steps}."
            if self._config.verify and not self.journal.last_verified and not self._checkpoints.steps():
                result.notes.append("No step was verified yet, so none was saved. The same command starts again.")
            raise KeyboardInterrupt
        if result.verdict == "pass" and not self.journal.verifications:
            result.verdict, result.reason = "unverified", "All steps were taken with verify=false."

    def _write_result(self) -> None:
        result, journal = self._result, self.journal
        journal.write_into(result)
        result.checks[:0] = worst_of_each_name([check for each in journal.verifications for check in each.checks])
        result.notes += journal.notes + self._data_notes() + journal.coverage.notes()
        if steps := result.coverage.replayed_steps:
            result.notes.append(f"{len(steps)} of {journal.step} steps were replayed, the last being step {steps[-1]}.")
        if (best := journal.best_step) != journal.step and best in self._checkpoints.steps():
            result.notes.append(
                f"The evaluation loss was lowest after step {best}. To export that model, add these to the command: "
                f"task.resume=THIS_FOLDER/checkpoints/step-{best} task.steps={best} task.epochs=null "
                "hydra.run.dir=NEW_FOLDER"
            )
        is_over = result.succeeded and all(check.passed for check in result.checks)
        if not is_over and (steps := self._checkpoints.steps()):
            result.notes.append(f"The same command resumes from checkpoints/step-{steps[-1]}.")

    def _data_notes(self) -> list[str]:
        journal, task = self.journal, self._config.task
        length = self._result.config["task"].get("seq_len") or "task.seq_len"
        notes = DataPosition(**journal.position).notes(length)
        notes += DataPosition(**journal.eval_position).notes(length, "evaluation rows")
        if task.steps is None and (epoch := journal.position.get("epoch", 0)) >= (task.epochs or 1):
            notes.append(f"The epochs had fewer batches than were counted, so the run ended in epoch {epoch + 1}.")
        return notes
