"""The entry point for estimates: one job's memory and time under any layout."""

import dataclasses
import functools
from typing import Any

from parallelx.config.schema import Layout
from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported
from parallelx.estimating.division import DividedTrace, Parameters
from parallelx.estimating.memory import MemoryModel
from parallelx.estimating.probe import Pass, probe
from parallelx.estimating.speed import step_seconds
from parallelx.jobs.job import Job
from parallelx.planning.context import ContextPlanner
from parallelx.planning.expert_axis import plan_experts
from parallelx.planning.plan import PipelinePlan, Plan
from parallelx.planning.sketch import Sketch
from parallelx.planning.stages import follow_units, plan_stages
from parallelx.planning.tensor import TensorPlanner
from parallelx.result import PredictedMemory

# What a CPU rank's resident set gains from running any model at all: torch's kernels, and their working space.
_KERNEL_BYTES, _TRAINING_KERNEL_BYTES = 35 * 2**20, 90 * 2**20
# The planner's own rows would keep a model this large busy for many seconds.
LARGE_MODEL_PARAMETERS = 2 * 10**9
_FEW_TOKENS = 3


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
        self._job = job
        self._meta_model = meta_model
        self._parameters = Parameters(meta_model, job.autocast)
        kernels = _TRAINING_KERNEL_BYTES if job.trains else _KERNEL_BYTES
        self._process_bytes = process_bytes + kernels if job.device_type == "cpu" else None
        self.notes: list[str] = []

    def estimate(self, layout: Layout, plan: Plan, task: dict[str, Any] | None = None) -> Estimate:
        """Estimate the job under `layout`. `task` has keys that replace the job's, such as `accumulate`."""
        job = self._job
        config = job.config.model_copy(update={"parallel": layout, "task": job.config.task.model_copy(update=task)})
        held = self._parameters.by_pipeline_rank(plan, layout.pipeline)
        divisions = [DividedTrace(run, plan, config, job.device_type) for run in self._passes]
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


class Drafts:
    """Makes and caches draft plans, which are for estimates and are never run.

    A draft skips the proof of all splits together, which takes a whole forward for each rank.
    """

    def __init__(self, meta_model: Any, example: ModelInputs) -> None:
        self._meta_model, self._example = meta_model, example
        self._tensor = functools.cache(lambda ranks: self._tensor_planner.draft(ranks))
        self._expert = functools.cache(lambda ranks: plan_experts(self._sketch, ranks))
        self._pipeline: dict[tuple, PipelinePlan] = {}

    def plan(self, layout: Layout) -> Plan:
        """The draft plan for `layout`. Raises what the planner does for a layout that the model cannot take."""
        stages = (layout.pipeline, layout.schedule, *(layout.stage_layers or []))
        if layout.pipeline > 1 and stages not in self._pipeline:
            self._pipeline[stages] = plan_stages(self._sketch, layout, self._units)
        return Plan(
            pipeline=self._pipeline.get(stages),
            tensor=self._tensor(layout.tensor) if layout.tensor > 1 else None,
            expert=self._expert(layout.expert) if layout.expert > 1 else None,
            context=self._context_planner.draft(layout.context) if layout.context > 1 else None,
        )

    @functools.cached_property
    def _sketch(self) -> Sketch:
        example = self._example
        if "input_ids" in example and self._meta_model.num_parameters() > LARGE_MODEL_PARAMETERS:
            example = {name: value[:, :_FEW_TOKENS] if value.ndim == 2 else value for name, value in example.items()}
        return Sketch(self._meta_model, example)

    @functools.cached_property
    def _units(self) -> Any:
        return follow_units(self._sketch)

    @functools.cached_property
    def _tensor_planner(self) -> TensorPlanner:
        return TensorPlanner(self._sketch, 1)

    @functools.cached_property
    def _context_planner(self) -> ContextPlanner:
        return ContextPlanner(self._sketch)
