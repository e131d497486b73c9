"""Real AdamW steps, perhaps saved at the end or resumed from a save."""

import dataclasses
import functools
import math
import zlib
from pathlib import Path
from typing import Any, cast

import torch

from parallelx.backends.base import Engine
from parallelx.checkpoint.files import read_training_state
from parallelx.data.batch import ModelInputs, batch_rows, batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job, Workload
from parallelx.models.structure import lookup, stored_buffers
from parallelx.parallel.training.optimizer import LossScaler
from parallelx.result import Check
from parallelx.tasks import steps
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.forward import record_forward
from parallelx.tasks.identity import RunIdentity
from parallelx.tasks.input_fingerprints import fingerprints
from parallelx.tasks.saved import check_saved, checksums_of
from parallelx.utils import progress
from parallelx.verdict.compare.replicas import recording_blocks
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.record.history import ReplaySchedule
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.sampling import LogitSketch
from parallelx.verdict.record.step import LOSS
from parallelx.verdict.reference.reference import StepWeights

_FIRST_BATCH, _ALL_BATCHES = "data with checksum", "checksum of all data"
_LARGE_MODEL = 2**24
# A dry run only counts the later batches, which in a long run would fill the memory.
_DRY_RUN_BATCHES = 8


class Train(Task):
    """The ranks keep a history of their steps, from which the verdict replays them."""

    trains = True

    def workload(self, inputs: Inputs) -> Workload:
        rows, length = self.shape(inputs)
        done = self._saved_progress()["steps"] if self.settings.resume else 0
        count = self.settings.steps or 1
        drawn = min(count, _DRY_RUN_BATCHES) if self.config.dry_run else count
        batches = [inputs.batch(rows, length, labels=True) for _ in range(done + drawn)]
        if drawn < count:
            # A dry run only counts the later steps.
            batches += [batches[-1]] * (count - drawn)
        if done and self.config.verify:
            self._refuse_other_run(batches[:done])
        return Workload(batches, steps_done=done)

    def observe(self, run: Run) -> None:
        run.runner.set_training(True)
        if run.is_reference:
            self._observe_reference(run)
            return
        if self.settings.resume:
            cast(Engine, run.runner).resume(Path(self.settings.resume))
        if run.recorder:
            self._train_verified(run)
        else:
            self._train_unverified(run, run.job.workload.steps_done, keeps_tensors=self.config.save_tensors)
        if self.settings.save:
            self._save(run)

    def _train_verified(self, run: Run) -> None:
        job, engine = run.job, cast(Engine, run.runner)
        recorded = steps.RecordedSteps(self.schedule(job), LossScaler.for_autocast(job.autocast).scale)
        if self.settings.resume:
            recorded.restored = steps.check_checkpoint(engine, Path(self.settings.resume))
        recorder = steps.StepRecorder(run, recorded)
        for step in recorded.schedule.steps:
            progress.report(f"training step {step} of {len(job.workload.batches)}")
            recorder.train_step(step, job.workload.batches[step - 1])
        recorder.finish(is_saved=self.config.saves_model)
        recorder.record_evaluation()
        engine.set_training(True)

    def _train_unverified(self, run: Run, done: int, *, keeps_tensors: bool) -> None:
        """Take the steps after `done`. `keeps_tensors` records the outputs and gradients of the job's first."""
        workload, results = run.job.workload, []
        for step, batch in enumerate(workload.batches[done:], done + 1):
            progress.report(None if run.is_reference else f"training step {step} of {len(workload.batches)}")
            inspect = None
            if keeps_tensors and step == workload.steps_done + 1:
                record_forward(run.runner, run.observation, batch)
                inspect = functools.partial(run.observation.record_all, "grad")
            results.append(steps.timed_step(run.runner, batch, inspect))
        steps.record_results(run.observation, results)

    def _save(self, run: Run) -> None:
        batches = run.job.workload.batches
        identity = self._identity(batches)
        run.save_model({"steps": len(batches), "run": identity.settings, "inputs": identity.inputs})
        if run.recorder:
            run.observation.values["saved state"] = steps.check_checkpoint(
                cast(Engine, run.runner), run.job.saved_folder
            )

    def _observe_reference(self, run: Run) -> None:
        """Let the plain model train by itself where that is needed, and record its first outputs.

        At the job's dtype, its steps are shown beside the ranks'; a large model's replayed steps do for that. A wider
        dtype trains only to judge steps that are not replayed.
        """
        job, model, is_plain = run.job, run.runner.model, run.reference_values is None
        is_close = bool(self.config.compile.closeness)
        buffers = {name: value.clone() for name, value in stored_buffers(model).items()}
        if not is_close:
            self._record_first_forward(run)
        has_gaps = self.schedule(job).has_gaps
        is_shown = is_plain and (has_gaps or job.parameters < _LARGE_MODEL)
        if (is_shown or is_close or (has_gaps and not job.is_coarse)) and run.runner.takes_steps:
            self._train_unverified(run, 0, keeps_tensors=is_close)
        # A save must have those buffers that training leaves alone.
        unchanged = ((name, value) for name, value in buffers.items() if value.equal(lookup(model, name)))
        run.observation.values["checksums"] = checksums_of(unchanged)

    def _record_first_forward(self, run: Run) -> None:
        """Jobs share the reference whether or not they save their tensors, so it keeps only a sketch of the logits."""
        batch = run.job.workload.batches[run.job.workload.steps_done]
        record_forward(run.runner, run.observation, batch, sketch=LogitSketch.for_batch(batch, run.job.model.config))

    def schedule(self, job: Job) -> ReplaySchedule:
        numbers = range(job.workload.steps_done + 1, len(job.workload.batches) + 1)
        return ReplaySchedule.of(numbers, job.parameters, self.config.seed)

    def can_stream(self) -> bool:
        return not self.config.compile.closeness

    def temporary_bytes(self, job: Job) -> int:
        return self._stored_bytes(job, self.schedule(job))

    def _stored_bytes(self, job: Job, schedule: ReplaySchedule) -> int:
        """The history, and the logits before and after it."""
        history = steps.history_of(job, Observation(None), steps.RecordedSteps(schedule, 1.0))
        sketch = steps.logit_sketch(job, job.workload.example)
        return history.stored_bytes(job.sizes) + 2 * super().temporary_bytes(job) // (sketch.terms if sketch else 1)

    def finish(self, run: Run) -> None:
        """Take two steps with dropout. They match no reference, but must be finite and keep the replicas equal."""
        if not self.settings.dropout:
            return
        run.runner.set_training(True)
        self._record_blocks(run, with_dropout=False)
        run.runner.enable_dropout()
        self._record_blocks(run, with_dropout=True)
        results = [steps.timed_step(run.runner, batch) for batch in run.job.workload.batches[:2]]
        numbers = [result.loss for result in results]
        # A float16 step's gradient may overflow, and the step is then skipped.
        if run.job.autocast != torch.float16:
            numbers += [result.grad_norm for result in results]
        run.observation.values["finite with dropout"] = all(map(math.isfinite, numbers))
        if self.config.verify:
            run.observation.record_all("weights after dropout", run.runner.weights(), store=False)

    def _record_blocks(self, run: Run, *, with_dropout: bool) -> None:
        # A hook would change the graph of a model that is compiled whole.
        if self.config.parallel.tensor > 1 and run.recorder and not self.config.compile.whole:
            with recording_blocks(run.runner.model, run.observation, with_dropout=with_dropout):
                run.runner.forward(run.job.workload.batches[0], gather=False)

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        self.judge(job, evidence)
        return evidence.judge.findings.checks

    def judge(self, job: Job, evidence: Evidence) -> StepWeights | None:
        """Add the checks to the judge's findings. Returns the last weights, if the updates to them were right."""
        values, findings = evidence.actual.values, evidence.judge.findings
        weights = steps.judge_steps(job, evidence)
        if self.settings.dropout:
            is_finite = values["finite with dropout"]
            detail = "the loss and its gradient are finite" if is_finite else "the loss or its gradient is not finite"
            findings.add(Check("dropout", is_finite, None, None, None if is_finite else "a step with dropout", detail))
        if self.settings.save:
            verified = values[steps.STEPS].checksums | evidence.plain.values["checksums"]
            saved, state = check_saved(job, verified, values["files not rewritten"]), values["saved state"]
            if saved.passed and state and not state.passed:
                saved = dataclasses.replace(state, name=saved.name)
            findings.add(saved)
        return weights

    def timed(self, run: Run) -> dict[str, Timed]:
        batch = run.job.workload.batches[0]
        run.runner.set_training(True)
        examples = batch_rows(batch) // self.config.data.rows_together
        return {"step": Timed(lambda: run.runner.train_step(batch), batch_tokens(batch), examples)}

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        return {"losses": observation.values[LOSS]}

    def _identity(self, batches: list[ModelInputs]) -> RunIdentity:
        """That of a run which has trained on `batches`."""
        identity = RunIdentity.of(self.config, {} if self.config.dry_run else fingerprints(self.config))
        settings = identity.settings
        # Each part of a run resumes from the one before, and the steps with dropout are never saved.
        del settings["task.resume"], settings["task.dropout"]
        settings["task.batch_size"], settings["task.seq_len"] = self.shape()
        settings |= {_FIRST_BATCH: _checksum(batches[:1]), _ALL_BATCHES: _checksum(batches)}
        return identity

    def _saved_progress(self) -> dict[str, Any]:
        saved = read_training_state(Path(str(self.settings.resume)), "extra", "counters")["extra"]
        if not (isinstance(saved.get("steps"), int) and isinstance(saved.get("run"), dict)):
            raise ConfigError([f"{self.settings.resume} was not saved by task=train. Load it with model.name_or_path."])
        return saved

    def _refuse_other_run(self, trained_on: list[ModelInputs]) -> None:
        extra, identity = self._saved_progress(), self._identity(trained_on)
        # Released versions saved the adapter's settings under one key.
        adapter = {f"adapter.{key}": value for key, value in extra["run"].get("adapter", {}).items()}
        saved = RunIdentity(extra["run"] | adapter, extra.get("inputs", {}))
        changed = identity.changed_settings(saved)
        problems = [
            f"The saved run had other settings: {identity.describe([key], saved)}. Set it back, or set verify=false."
            for key in changed
            if key not in (_FIRST_BATCH, _ALL_BATCHES)
        ]
        problems += [
            f"Since the saved run, there was a change to {name}. Undo it, or set verify=false."
            for name in identity.changed_inputs(saved)
        ]
        if changed and not problems:
            problems.append(
                f"The data of the saved run's {len(trained_on)} steps has changed since "
                f"({self.config.data.path or self.config.data.name}). Put it back, or set verify=false."
            )
        if problems:
            raise ConfigError(problems)


def _checksum(batches: list[ModelInputs]) -> int:
    return zlib.crc32(b"".join(value.numpy().tobytes() for batch in batches for value in batch.values()))
