"""Real AdamW steps, perhaps saved at the end or resumed from a save."""

import math
import time
import zlib
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint.files import read_training_state
from parallelx.data.batch import ModelInputs, batch_rows, batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job, NamedTensors, Workload
from parallelx.models.structure import lookup, stored_buffers
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.forward import check_outputs, outputs_of, record_outputs, unpadded
from parallelx.utils import progress
from parallelx.verify.compare import Evidence
from parallelx.verify.observation import Observation
from parallelx.verify.saved import check_restored, check_saved

_TRAINED = "logits of the trained model"


class Train(Task):
    """A resumed run is compared with a reference that trains from the start without interruption."""

    trains = True

    def workload(self, inputs: Inputs) -> Workload:
        rows, length = self.shape()
        first = inputs.batch(rows, length, labels=True)
        done = self._steps_done(first)
        rest = [inputs.batch(rows, length, labels=True) for _ in range(done + self.settings.steps - 1)]
        return Workload([first, *rest], steps_done=done)

    def observe(self, run: Run) -> None:
        runner, observation, workload = run.runner, run.observation, run.job.workload
        runner.set_training(True)
        if self.settings.resume and not run.is_reference:
            runner.resume(Path(self.settings.resume))
            if self.config.verify:
                self._compare_restored(run, Path(self.settings.resume))
        buffers = {name: value.clone() for name, value in stored_buffers(runner.model).items() if run.is_reference}
        steps = [
            self._step(run, index)
            for index in range(0 if run.is_reference else workload.steps_done, len(workload.batches))
        ]
        observation.values["loss"], observation.values["gradient norm"], observation.values["seconds"] = map(
            list, zip(*steps, strict=True)
        )
        observation.record_all("weight", runner.weights(), store=self.config.verify)
        for name in ("loss", "gradient norm"):
            observation.record(name, torch.tensor(observation.values[name]), store=False)
        # A save must have those buffers that training leaves alone.
        observation.record_all(
            "buffer", ((name, value) for name, value in buffers.items() if value.equal(lookup(runner.model, name)))
        )
        if self.config.verify:
            # An engine may go on computing with other weights than those it reports.
            observation.record(_TRAINED, outputs_of(runner, workload.batches[-1])["logits"])
        if self.settings.save and not run.is_reference:
            run.save_model({"steps": len(workload.batches), "run": self._identity(workload.batches[0])})

    def finish(self, run: Run) -> None:
        """With dropout on no two runs are alike, but the numbers must stay finite and the replicas equal."""
        if self.settings.dropout:
            run.runner.set_training(True)
            run.runner.enable_dropout()
            steps = [run.runner.train_step(batch) for batch in run.job.workload.batches[:2]]
            # A float16 step may overflow, and is then skipped.
            numbers = [number for step in steps for number in step[: 1 if run.job.autocast == torch.float16 else 2]]
            run.observation.values["finite with dropout"] = all(map(math.isfinite, numbers))
            run.observation.record_all("weights after dropout", run.runner.weights(), store=False)

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        return self.check_with_noise(job, evidence)[0]

    def check_with_noise(self, job: Job, evidence: Evidence) -> tuple[list[Check], float]:
        """Also returns the plain model's error in its gradients, which bounds that of what is computed from them."""
        workload = job.workload
        gradients, noise = evidence.gradients()
        weights, _ = evidence.weights(self.settings.lr * len(workload.batches))
        batch = workload.batches[workload.steps_done]
        checks = [
            *check_outputs(job, evidence, batch, noise=noise if workload.steps_done else 0.0),
            gradients,
            evidence.series("gradient norm", noise=noise, first_step=workload.steps_done),
            evidence.series("loss", noise=noise, first_step=workload.steps_done),
            weights,
            evidence.output(_TRAINED, mask=unpadded(job, workload.batches[-1]), noise=noise),
        ]
        if self.settings.dropout:
            is_finite = evidence.ours.values["finite with dropout"]
            detail = "the loss and its gradient are finite" if is_finite else "the loss or its gradient is not finite"
            checks.append(Check("dropout", is_finite, None, None, None if is_finite else "a step with dropout", detail))
        saved = [check_saved(job, evidence, evidence.ours)] if self.settings.save else []
        restored = [evidence.ours.values["restored"]] if self.settings.resume else []
        return restored + checks + saved, noise

    def timed(self, run: Run) -> dict[str, Timed]:
        batch = run.job.workload.batches[0]
        run.runner.set_training(True)
        return {"step": Timed(lambda: run.runner.train_step(batch), batch_tokens(batch), batch_rows(batch))}

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        return {"losses": observation.values["loss"]}

    def _compare_restored(self, run: Run, source: Path) -> None:
        """Saving again must give what was loaded. It is compared at once, as this job may overwrite its source."""
        again = run.job.scratch / "restored"
        run.runner.save(again, {})
        if run.observation.folder:
            run.observation.values["restored"] = check_restored(source, again)

    def _step(self, run: Run, index: int) -> tuple[float, float, float]:
        workload = run.job.workload
        batch, is_first, recording = workload.batches[index], index == workload.steps_done, 0.0
        progress.report(None if run.is_reference else f"training step {index + 1} of {len(workload.batches)}")

        def inspect(gradients: NamedTensors) -> None:
            nonlocal recording
            began = time.perf_counter()
            run.observation.record_all("grad", gradients)
            recording = time.perf_counter() - began

        is_recorded = is_first and (self.config.verify or self.config.save_tensors)
        if is_recorded:
            record_outputs(run, batch)
        start = time.perf_counter()
        loss, norm = run.runner.train_step(batch, inspect if is_recorded else None)
        return loss, norm, time.perf_counter() - start - recording

    def _identity(self, first: ModelInputs) -> dict[str, Any]:
        """What a resumed run must share with the saved one to be on the same loss curve."""
        config, (rows, length) = self.config, self.shape()
        return {
            **{f"model.{key}": getattr(config.model, key) for key in ("name_or_path", "weights", "size", "config")},
            **{f"task.{key}": getattr(config.task, key) for key in ("lr", "weight_decay", "clip")},
            "task.batch_size": rows,
            "task.seq_len": length,
            "dtype": config.dtype,
            "data with checksum": zlib.crc32(b"".join(value.numpy().tobytes() for value in first.values())),
            "seed": config.seed,
        }

    def _steps_done(self, first: ModelInputs) -> int:
        if not self.settings.resume:
            return 0
        saved = read_training_state(Path(self.settings.resume))["extra"]
        if "steps" not in saved:
            raise ConfigError([f"{self.settings.resume} was not saved by task=train. Load it with model.name_or_path."])
        changed = [
            f"The saved run had {key}={saved['run'][key]}, and this one has {value}. Set it back, or set verify=false."
            for key, value in self._identity(first).items()
            if saved["run"].get(key, value) != value
        ]
        if changed and self.config.verify:
            raise ConfigError(changed)
        return saved["steps"]
