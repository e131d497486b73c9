"""Real AdamW steps, perhaps saved at the end or resumed from a save."""

import contextlib
import dataclasses
import functools
import math
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint.files import TRAINING, read_training_state
from parallelx.checkpoint.identity import changed_inputs, fingerprints
from parallelx.data.batch import ModelInputs, batch_rows, batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job, NamedTensors, Runner, Workload
from parallelx.jobs.verdict.saved import check_restored, check_saved, checksums_of
from parallelx.models.structure import lookup, stored_buffers
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.forward import record_forward
from parallelx.training.loss_scale import INITIAL_LOSS_SCALE
from parallelx.utils import progress
from parallelx.verify.compare import Evidence
from parallelx.verify.history import History, Schedule
from parallelx.verify.observation import Observation
from parallelx.verify.outputs import FORWARD, check_outputs, unpadded
from parallelx.verify.replay import Weights
from parallelx.verify.replicas import recording_blocks
from parallelx.verify.tolerance import keeping_failures
from parallelx.verify.training import LOSS, NORM, TrainingJudge, stretch_of
from parallelx.verify.updates import UpdateRule, check_moments

_TRAINED = "logits of the trained model"
_MODEL_KEYS = ("name_or_path", "weights", "size", "config", "architecture", "dimensions")
_ALL_DATA = "checksum of all data"


class Train(Task):
    """The ranks keep a history of their steps, from which the verdict replays them."""

    trains = True

    def workload(self, inputs: Inputs) -> Workload:
        rows, length = self.shape(inputs)
        done = self._steps_done()
        batches = [inputs.batch(rows, length, labels=True) for _ in range(done + (self.settings.steps or 1))]
        if done and self.config.verify:
            self._refuse_other_run(batches[:done])
        return Workload(batches, steps_done=done)

    def observe(self, run: Run) -> None:
        run.runner.set_training(True)
        if run.is_reference:
            self._observe_reference(run)
        else:
            self._observe_ranks(run)

    def _observe_ranks(self, run: Run) -> None:
        runner, observation, workload = run.runner, run.observation, run.job.workload
        history = self.history(run.job, observation) if self.config.verify else None
        if self.settings.resume:
            runner.resume(Path(self.settings.resume))
        if self.settings.resume and history:
            self._compare_restored(run, Path(self.settings.resume))
            if observation.folder:
                history.record_optimizer(history.optimizer_in(Path(self.settings.resume)))
            history.record_weights(workload.steps_done, runner.weights())
        self._train(run, workload.steps_done, history, records_first=self.config.verify or self.config.save_tensors)
        if history and self.settings.save:
            observation.values["checksums"] = checksums_of(runner.weights())
        if history:
            # An engine may go on computing with other weights than those it reports.
            with run.watching(_TRAINED):
                self._record_trained(runner, observation, workload.batches[-1])
        if self.settings.save:
            identity = {"run": self._identity(workload.batches), "inputs": fingerprints(self.config)}
            run.save_model({"steps": len(workload.batches), **identity})

    def _observe_reference(self, run: Run) -> None:
        """Record the plain model's first outputs, and let it train by itself where that is needed.

        At the job's dtype, its steps are shown beside ours. A wider dtype trains only to judge steps that are not
        replayed.
        """
        job, model, is_plain = run.job, run.runner.model, run.reference_values is None
        is_close = bool(self.config.compile.closeness)
        buffers = {name: value.clone() for name, value in stored_buffers(model).items() if is_plain}
        if not is_close:
            record_forward(run.runner, run.observation, job.workload.batches[job.workload.steps_done])
        has_gaps = self.schedule(job).has_gaps and not job.is_coarse
        if (is_plain or is_close or has_gaps) and run.runner.takes_steps:
            self._train(run, 0, None, records_first=is_close)
        # A save must have those buffers that training leaves alone.
        unchanged = ((name, value) for name, value in buffers.items() if value.equal(lookup(model, name)))
        run.observation.values["checksums"] = checksums_of(unchanged)

    def schedule(self, job: Job) -> Schedule:
        steps = range(job.workload.steps_done + 1, len(job.workload.batches) + 1)
        return Schedule.of(steps, job.parameters, self.config.seed)

    def history(self, job: Job, observation: Observation) -> History:
        return dataclasses.replace(
            history_of(job, observation, self.schedule(job)),
            keeps_first_gradients=self.config.save_tensors or bool(self.config.compile.closeness),
        )

    def can_stream(self) -> bool:
        return not self.config.compile.closeness

    def temporary_bytes(self, job: Job) -> int:
        size = job.trained_dtype.itemsize
        each = self.schedule(job).stored_bytes(size)
        return 2 * super().temporary_bytes(job) + each * (job.parameters - job.frozen_parameters)

    def finish(self, run: Run) -> None:
        """Take two steps with dropout. They match no reference, but must be finite and keep the replicas equal."""
        if self.settings.dropout:
            run.runner.set_training(True)
            self._record_blocks(run, with_dropout=False)
            run.runner.enable_dropout()
            self._record_blocks(run, with_dropout=True)
            steps = [run.runner.train_step(batch) for batch in run.job.workload.batches[:2]]
            # A float16 step may overflow, and is then skipped.
            numbers = [number for step in steps for number in step[: 1 if run.job.autocast == torch.float16 else 2]]
            run.observation.values["finite with dropout"] = all(map(math.isfinite, numbers))
            if self.config.verify:
                run.observation.record_all("weights after dropout", run.runner.weights(), store=False)

    def _record_blocks(self, run: Run, *, with_dropout: bool) -> None:
        # A hook would change the graph of a model that is compiled whole.
        if self.config.parallel.tensor > 1 and run.recorder and not self.config.compile.whole:
            with recording_blocks(run.runner.model, run.observation, with_dropout=with_dropout):
                run.runner.forward(run.job.workload.batches[0], gather=False)

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        return self.judge(job, evidence)[0]

    def judge(self, job: Job, evidence: Evidence) -> tuple[list[Check], Weights | None]:
        """The checks, and our weights at the end if the updates that lead to them were right."""
        workload, history = job.workload, self.history(job, evidence.ours)
        scale = INITIAL_LOSS_SCALE if job.autocast == torch.float16 else 1.0
        judge = TrainingJudge(evidence, history, dict(enumerate(workload.batches, 1)), update_rule(job), scale)
        batch, first = workload.batches[workload.steps_done], evidence
        if workload.steps_done or evidence.replayer.has_choices(FORWARD):
            observe = in_training(functools.partial(record_forward, batch=batch))
            first = evidence.replayed(observe, FORWARD, batch, judge.trajectory.after(workload.steps_done))
        checks = check_outputs(first, batch, job.model.config)
        checks += judge.checks()
        checks[0] = evidence.with_modules(checks[0], judge.modules.forward)
        is_known = all(check.passed for check in checks if check.name == "weights")
        weights = judge.trajectory.after(len(workload.batches)) if is_known else None
        with keeping_failures(checks):
            checks += [self._check_trained(job, evidence, weights)] if weights else []
        if self.settings.dropout:
            is_finite = evidence.ours.values["finite with dropout"]
            detail = "the loss and its gradient are finite" if is_finite else "the loss or its gradient is not finite"
            checks.append(Check("dropout", is_finite, None, None, None if is_finite else "a step with dropout", detail))
        saved = [self._check_saved(job, evidence, history, judge)] if self.settings.save else []
        restored = [evidence.ours.values["restored"]] if self.settings.resume else []
        return restored + checks + saved, weights

    def _check_trained(self, job: Job, evidence: Evidence, weights: Weights) -> Check:
        batch = job.workload.batches[-1]
        observe = in_training(functools.partial(self._record_trained, batch=batch))
        check = evidence.replayed(observe, _TRAINED, batch, weights).output(
            _TRAINED, mask=unpadded(batch, job.model.config)
        )
        # Training may leave a model too noisy for this, when its steps have been judged already.
        return dataclasses.replace(check, decided=True)

    def _check_saved(self, job: Job, evidence: Evidence, history: History, judge: TrainingJudge) -> Check:
        """Check the saved folder, and its moments too, since a resumed run is replayed from them."""
        ours, folder = evidence.ours, job.saved_folder
        check = check_saved(
            job, ours.values["checksums"] | evidence.plain.values["checksums"], ours.values["files not rewritten"]
        )
        has_state = check.passed and (folder / TRAINING).is_dir()
        if has_state and (wrong := check_moments(history.optimizer_in(folder), judge.trajectory.final_state)):
            return Check(check.name, False, None, None, wrong, "it is not what the steps' gradients lead to")
        return check

    def _record_trained(self, runner: Runner, observation: Observation, batch: ModelInputs) -> None:
        record_forward(runner, observation, batch, logits_as=_TRAINED)

    def timed(self, run: Run) -> dict[str, Timed]:
        batch = run.job.workload.batches[0]
        run.runner.set_training(True)
        return {"step": Timed(lambda: run.runner.train_step(batch), batch_tokens(batch), batch_rows(batch))}

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        return {"losses": observation.values["loss"]}

    def _compare_restored(self, run: Run, source: Path) -> None:
        """Saving again must give what was loaded."""
        again = run.job.scratch / "restored"
        run.runner.save(again, {})
        if run.observation.folder:
            run.observation.values["restored"] = check_restored(source, again)

    def _train(self, run: Run, done: int, history: History | None, *, records_first: bool) -> None:
        observation, workload, steps = run.observation, run.job.workload, []
        for step in range(done + 1, len(workload.batches) + 1):
            progress.report(None if run.is_reference else f"training step {step} of {len(workload.batches)}")
            record: Callable[[NamedTensors], None] | None = None
            if records_first and step == workload.steps_done + 1:
                with run.watching(FORWARD):
                    record_forward(run.runner, observation, workload.batches[step - 1])
                record = functools.partial(observation.record_all, "grad")
            if history is None:
                steps.append(_timed_step(run.runner, workload.batches[step - 1], record))
                continue
            watching = run.watching(stretch_of(step), modules=step == done + 1, gradients=True)
            with watching if step in history.schedule.replayed else contextlib.nullcontext():
                record = functools.partial(history.record_gradients, step)
                steps.append(_timed_step(run.runner, workload.batches[step - 1], record))
            history.record_weights(step, run.runner.weights())
        observation.values[LOSS], observation.values[NORM], observation.values["seconds"] = map(
            list, zip(*steps, strict=True)
        )
        for name in (LOSS, NORM):
            observation.record(name, torch.tensor(observation.values[name]), store=False)

    def _identity(self, batches: list[ModelInputs]) -> dict[str, Any]:
        """What a resumed run must share with the saved one to be on the same loss curve."""
        config, (rows, length) = self.config, self.shape()
        model = config.model.model_dump(mode="json")
        return {
            **{f"model.{key}": model[key] for key in _MODEL_KEYS},
            **{f"task.{key}": getattr(config.task, key) for key in ("lr", "weight_decay", "clip")},
            "task.batch_size": rows,
            "task.seq_len": length,
            "dtype": config.dtype,
            **({"adapter": config.adapter.model_dump(exclude={"merge"})} if config.has_adapter else {}),
            "data with checksum": _checksum(batches[:1]),
            "seed": config.seed,
            _ALL_DATA: _checksum(batches),
        }

    def _steps_done(self) -> int:
        if not self.settings.resume:
            return 0
        saved = read_training_state(Path(self.settings.resume), "extra", "counters")["extra"]
        if not (isinstance(saved.get("steps"), int) and isinstance(saved.get("run"), dict)):
            raise ConfigError([f"{self.settings.resume} was not saved by task=train. Load it with model.name_or_path."])
        return saved["steps"]

    def _refuse_other_run(self, trained_on: list[ModelInputs]) -> None:
        extra = read_training_state(Path(str(self.settings.resume)))["extra"]
        saved = extra["run"]
        changed = {key: value for key, value in self._identity(trained_on).items() if saved.get(key, value) != value}
        problems = [
            f"The saved run had {key}={saved[key]}, and this one has {value}. Set it back, or set verify=false."
            for key, value in changed.items()
            if key != _ALL_DATA
        ]
        if not self.config.dry_run:
            problems += [
                f"Since the saved run, there was a change to {name}. Undo it, or set verify=false."
                for name in changed_inputs(extra.get("inputs", {}), fingerprints(self.config))
            ]
        if changed and not problems:
            problems.append(
                f"The data of the saved run's {len(trained_on)} steps has changed since "
                f"({self.config.data.path or self.config.data.name}). Put it back, or set verify=false."
            )
        if problems:
            raise ConfigError(problems)


def history_of(job: Job, observation: Observation, schedule: Schedule) -> History:
    is_narrow = job.weight_dtype != job.trained_dtype
    return History(
        observation, schedule, job.trained_dtype, job.is_coarse, frozen=job.frozen, has_narrow_weights=is_narrow
    )


def update_rule(job: Job) -> UpdateRule:
    optimizer = job.optimizer
    return UpdateRule(optimizer.func, optimizer.keywords, job.config.task.clip, dtype=job.trained_dtype)


def _timed_step(
    runner: Runner, batch: ModelInputs, record: Callable[[NamedTensors], None] | None
) -> tuple[float, float, float]:
    """The loss, the gradient norm, and the seconds that the step took apart from recording its gradients."""
    recording = 0.0

    def inspect(gradients: NamedTensors) -> None:
        nonlocal recording
        assert record is not None
        began = time.perf_counter()
        record(gradients)
        recording = time.perf_counter() - began

    start = time.perf_counter()
    loss, norm = runner.train_step(batch, inspect if record else None)
    return loss, norm, time.perf_counter() - start - recording


def in_training(observe: Callable[[Runner, Observation], None]) -> Callable[[Runner, Observation], None]:
    def observe_in_training(runner: Runner, observation: Observation) -> None:
        runner.set_training(True)
        observe(runner, observation)

    return observe_in_training


def _checksum(batches: list[ModelInputs]) -> int:
    return zlib.crc32(b"".join(value.numpy().tobytes() for batch in batches for value in batch.values()))
