"""The training loop of a fine-tuning run, as every rank runs it."""

import contextlib
import dataclasses
import math
import time
import zlib
from typing import Any, cast

import torch

from parallelx.backends.base import ResumableEngine
from parallelx.checkpoint.replacing import Draft, complete_draft
from parallelx.data.batch import ModelInputs, batch_rows, sum_of_labels
from parallelx.data.stream import Drawn
from parallelx.errors import Unsupported
from parallelx.jobs.finetune.checkpointer import Checkpointer
from parallelx.jobs.finetune.compiled import CompiledSteps
from parallelx.jobs.finetune.first_rank import ORDERLY, FirstRank, StopRequested, start_sidecars
from parallelx.jobs.finetune.journal import Outcome, Start, is_due
from parallelx.jobs.finetune.judges import judge_saved
from parallelx.jobs.finetune.preferences import Preferences, margin_and_accuracy
from parallelx.jobs.finetune.samples import Sampler
from parallelx.jobs.finetune.verifier import RunEnded, StepVerifier
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.perf.timing import Timing, starved_seconds
from parallelx.jobs.phases.judge import add_ranks
from parallelx.jobs.phases.rank import Measurement, RankWorker
from parallelx.jobs.ranks.messages import Rank
from parallelx.losses import DPO
from parallelx.result import Result, Stepped, TrainStep, Verification
from parallelx.tasks.steps import StepResult, check_checkpoint, checksums_in, timed_step, update_rule
from parallelx.utils import memory, progress, stopping
from parallelx.utils.scopes import temporarily


class _WrongExport(Exception):
    """Discards the draft of a model that has failed its check."""


def run_rank(rank: Rank, trial: Trial, referenced: Referenced | None, start: Start) -> Outcome | None:
    """One rank's part in a fine-tuning run. Rank 0 returns the outcome."""
    sidecars = start_sidecars(rank.rank, trial, referenced, start)
    worker = RankWorker(rank, trial)
    first = FirstRank(worker.mesh.world, sidecars)
    compiled = CompiledSteps(worker) if worker.job.config.compile.name != "none" else None
    is_divisible = bool(referenced and referenced.is_divisible)
    compiler = compiled.compiler if compiled else None
    verifier = StepVerifier(worker, first, start.journal, compiler, is_divisible=is_divisible)
    outcome = Trainer(worker, first, verifier, start, compiled).run()
    if compiled:
        compiled.add_to(outcome.result)

    measurement = Measurement(peak_memory_bytes=memory.peak_bytes(worker.mesh.device))
    if seconds := start.journal.seconds:
        measurement.timings["step"] = Timing(repeats=seconds, starved_seconds=start.journal.starved_seconds)
    report = worker.report(worker.new_run(), [], measurement)
    report.expert_load = worker.engine.expert_load()
    add_ranks(outcome.result, worker.mesh.world.gather_objects(report))
    worker.stop()
    return outcome if rank.rank == 0 else None


class Trainer:
    """Loads the start; then for each step trains, verifies, evaluates and saves; and last exports the model."""

    def __init__(
        self, worker: RankWorker, first: FirstRank, verifier: StepVerifier, start: Start, compiled: CompiledSteps | None
    ) -> None:
        job, engine = worker.job, cast(ResumableEngine, worker.engine)
        self.job, self.engine, self.world, self.first = job, engine, worker.mesh.world, first
        self.journal, self.start, self.compiled = start.journal, start, compiled
        self.learning_rate = update_rule(job).rate
        self.has_dropout = job.config.task.dropout and engine.has_dropout
        self.verifier, self.sampler = verifier, Sampler(job, engine)
        self.preferences: Preferences | None = None
        if isinstance(loss := job.loss_fn, DPO):
            self.preferences = Preferences(engine, loss, scores_in_advance=start.scores_in_advance)
        self.checkpointer = Checkpointer(job, engine, self.world, first, self.journal)

    def run(self) -> Outcome:
        result = Result("error")
        outcome = Outcome(self.journal, result)
        try:
            self.load()
            self.train()
            self.add_samples(result)
            self.export(result)
            result.succeed(verified=self.verifier.is_enabled)
        except RunEnded as end:
            result.verdict, result.reason = end.verdict, end.reason
            self.checkpointer.set_aside_suspects()
        except ORDERLY as error:
            result.end_with(error)
            outcome.was_interrupted = isinstance(error, StopRequested)
            self.checkpointer.save_before_stopping()
        result.layers = self.verifier.findings.layers
        return outcome

    def load(self) -> None:
        journal = self.journal
        self.engine.enable_dropout()
        self.engine.skips_non_finite_steps = True
        if self.preferences and self.start.scores_in_advance:
            self.preferences.score_in_advance(lambda: self.receive("all"))
        if checkpoint := self.start.checkpoint:
            self.engine.resume(checkpoint)
            if self.verifier.is_enabled:
                self.verifier.restored = check_checkpoint(self.engine, checkpoint)
            if self.verifier.is_new_setup and 0 < journal.last_verified < journal.step:
                steps = f"Steps {journal.last_verified + 1} to {journal.step}"
                journal.note(f"{steps} ran under another layout, patch or device, and were not verified under it.")
            was_cut_short = 0 < journal.step < journal.total_steps and journal.steps[-1].eval_loss is None
            if was_cut_short and self.should_evaluate(journal.step):
                self.evaluate(journal.steps[-1])
        elif self.should_evaluate(0):
            self.evaluate(evaluated := TrainStep(0, None, None))
            journal.first_samples = self.samples()
            self.report(Stepped(evaluated, journal.total_steps))
        if journal.step == journal.total_steps:
            self.repeat_last_checks()
        elif not self.verifier.is_enabled:
            first, layout = journal.step + 1, self.job.config.parallel.name
            journal.note(f"At step {first} the run started under {layout} with verify=false, which checks no step.")

    def train(self) -> None:
        journal, total = self.journal, self.journal.total_steps
        for step in range(journal.step + 1, total + 1):
            drawn: Drawn = self.next_batch("training")
            if drawn.note:
                journal.note(drawn.note)
            with self.checkpointer.paused():
                report = self.train_step(step, drawn)
            try:
                with contextlib.ExitStack() as last:
                    if step == total:
                        # Its checkpoint is ready for export, so a stop waits for its verdict and only then saves.
                        last.enter_context(self.checkpointer.paused())
                        last.enter_context(temporarily(self.first, stops_verifying=False))
                    self.stop_unless_finite(report, drawn.batch)
                    self.verifier.after_step(report)
                if self.should_evaluate(step):
                    self.evaluate(report.step)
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
        if verifier.is_enabled and not verifier.window and (verifier.is_due(step) or verifier.restored):
            verifier.open_window(step)
        starved_before = starved_seconds()
        report.step.loss, report.step.grad_norm, seconds = self.forward_backward_update(step, drawn.batch)
        if self.preferences:
            margins = self.preferences.margins(drawn.batch)
            report.step.reward_margin, report.step.reward_accuracy = margin_and_accuracy(margins)
        if not verifier.window:
            report.seconds, report.tokens = seconds, drawn.tokens
            report.rows = batch_rows(drawn.batch) // self.job.config.data.rows_together
            report.step.tokens_per_second = drawn.tokens / seconds or None
            journal.starved_seconds += starved_seconds() - starved_before
        journal.position, journal.checksums = dataclasses.asdict(drawn.position), {}
        return report

    def forward_backward_update(self, step: int, batch: ModelInputs) -> StepResult:
        engine, window = self.engine, self.verifier.window
        engine.begin_step(step, self.learning_rate(step))
        engine.switch_dropout(on=self.has_dropout and not window)
        engine.set_training(True)
        with self.compiled.step(is_recorded=bool(window)) if self.compiled else contextlib.nullcontext():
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
        if verifier.is_enabled and not journal.checksums:
            # The checkpoint has none from a verification, so its own weights stand for the last step's.
            journal.checksums = checksums_in(self.engine)
        if verifier.is_enabled and journal.last_verified and (journal.last_verified < step or verifier.is_new_setup):
            journal.verifications.append(self.verify_and_undo(step + 1, drawn.batch))
            journal.note(f"Step {step + 1} was verified in place of step {step}, and then undone.")
        if self.should_evaluate(step):
            self.evaluate(journal.steps[-1])

    def should_evaluate(self, step: int) -> bool:
        is_wanted = step in (0, self.journal.total_steps) or is_due(step, self.job.config.task.eval_every)
        return self.job.config.data.has_evaluation and is_wanted

    def evaluate(self, step: TrainStep) -> None:
        """Add the mean loss over all of the evaluation data, whose last batch is followed by its position."""
        progress.report("evaluating")
        # As in a verification, which therefore speaks for this too.
        self.engine.switch_dropout(on=False)
        self.engine.set_training(False)
        total, count, label_sum, margins = 0.0, 0.0, 0, []
        while isinstance(drawn := self.next_batch("evaluation"), Drawn):
            loss, terms = self.engine.loss(drawn.batch)
            total, count = total + loss * terms, count + terms
            label_sum += sum_of_labels(drawn.batch)
            if self.preferences:
                margins.append(self.preferences.margins(drawn.batch))
            self.sampler.take_prompts(drawn.batch)
            progress.report()
        step.eval_loss = total / count
        if margins:
            step.eval_reward_margin, step.eval_reward_accuracy = margin_and_accuracy(torch.cat(margins))
        position = dataclasses.asdict(drawn)
        if any(self.journal.eval_position.get(key, now) != now for key, now in position.items() if "checksum" in key):
            self.journal.note("The evaluation rows changed during the run, so earlier losses are not comparable.")
            self.journal.best_from = step.step
        self.journal.eval_position = position
        basis = [drawn.checksum, drawn.files_checksum, count, label_sum]
        if self.job.config.loss.is_custom:
            # A loss of the user's own may depend on which rows share a batch.
            basis += [self.job.config.task.batch_size, self.job.config.task.accumulate]
        self.journal.eval_checksum = zlib.crc32(repr(basis).encode())

    def samples(self) -> dict[str, str]:
        """A model that cannot generate under this layout trains all the same."""
        try:
            return self.sampler.write()
        except Unsupported as refusal:
            self.journal.note(f"No samples were written. {refusal}")
            return {}

    def add_samples(self, result: Result) -> None:
        before, after = self.journal.first_samples, self.samples()
        if samples := [{"prompt": each, "before": before.get(each), "after": after[each]} for each in after]:
            result.output["samples"] = samples

    def export(self, result: Result) -> None:
        """Save the model, and add its check to `result`. One that fails leaves an earlier model as it was."""
        progress.report("saving the model")
        folder = self.job.saved_folder
        with contextlib.suppress(_WrongExport), Draft(folder, self.world).committing() as draft:
            self.engine.save(draft)
            self.first.call(lambda: self.job.save_companions(draft))
            if self.verifier.is_enabled:
                self.first.call(lambda: complete_draft(folder, draft))
                began = time.perf_counter()
                result.checks = [check := self.verifier.ask_judge(judge_saved, self.journal.checksums, draft)]
                self.journal.reference_seconds += time.perf_counter() - began
                if not check.passed:
                    raise _WrongExport

    def next_batch(self, data: str) -> Any:
        drawn = self.receive(data)
        if self.preferences and isinstance(drawn, Drawn):
            drawn.batch = self.preferences.with_reference_scores(drawn.batch)
        return drawn

    def receive(self, data: str) -> Any:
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
