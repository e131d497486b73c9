"""The entry point for estimates: one job's memory and time under any layout."""

import dataclasses
import functools
from typing import Any

from parallelx.config.schema import Layout
from parallelx.errors import Unsupported
from parallelx.estimating.division import Division
from parallelx.estimating.holdings import Parameters
from parallelx.estimating.memory import MemoryModel
from parallelx.estimating.probe import Pass, probe
from parallelx.estimating.speed import step_seconds
from parallelx.jobs.job import Job
from parallelx.planning.plan import Plan
from parallelx.result import PredictedMemory

# What a CPU rank's resident set gains from running any model at all: torch's kernels, and their working space.
_KERNEL_BYTES, _TRAINING_KERNEL_BYTES = 35 * 2**20, 90 * 2**20


@dataclasses.dataclass
class Estimate:
    """A layout's predicted memory, for each pipeline rank, and its step time."""

    memory: list[PredictedMemory]
    seconds: float


class Estimator:
    """Traces a job's model once, and estimates any layout from that trace.

    The job's own layout and plan are not read. `process_bytes` is what a CPU rank starts with.
    """

    def __init__(self, job: Job, meta_model: Any, process_bytes: int) -> None:
        self._job, self._meta_model, self._parameters = job, meta_model, Parameters(meta_model, job.autocast)
        kernels = _TRAINING_KERNEL_BYTES if job.trains else _KERNEL_BYTES
        self._process_bytes = process_bytes + kernels if job.device_type == "cpu" else None
        self.notes: list[str] = []

    def estimate(self, layout: Layout, plan: Plan, task: dict[str, Any] | None = None) -> Estimate:
        """Estimate the job under `layout`. `task` has keys that replace the job's, such as `accumulate`."""
        job = self._job
        config = job.config.model_copy(update={"parallel": layout, "task": job.config.task.model_copy(update=task)})
        held = self._parameters.by_pipeline_rank(plan, layout.pipeline)
        divisions = [Division(run, plan, config, job.device_type) for run in self._passes]
        model = MemoryModel(config, self._parameters, trains=job.trains, process_bytes=self._process_bytes)
        return Estimate(
            [model.predict(rank, own, divisions) for rank, own in enumerate(held)],
            step_seconds(config, job.device_type, held, divisions),
        )

    @functools.cached_property
    def _passes(self) -> list[Pass]:
        try:
            return probe(self._job, self._meta_model)
        except Unsupported as error:
            self.notes.append(f"The prediction leaves out activations, cache and time, because {error}.")
            return []
