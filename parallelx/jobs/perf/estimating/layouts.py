"""The layouts that a number of devices can take, and for each the settings with which it is fastest."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from parallelx.config.layout import AXES, MESH_AXES
from parallelx.config.schema import Config, Layout, TaskConfig
from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job
from parallelx.jobs.perf.estimating.division import DividedTrace, HeldParameter, Parameters
from parallelx.jobs.perf.estimating.memory import MemoryBudget, MemoryModel
from parallelx.jobs.perf.estimating.probe import Pass, probe
from parallelx.jobs.perf.estimating.speed import step_seconds
from parallelx.jobs.perf.estimating.totals import optimizer_state_ratio, step_flops
from parallelx.models.four_bit import refuse_sharding
from parallelx.planning.context.planner import ContextPlanner
from parallelx.planning.expert import plan_experts
from parallelx.planning.pipeline import follow_units, plan_stages
from parallelx.planning.plan import PipelinePlan, Plan
from parallelx.planning.sketch import Sketch
from parallelx.planning.tensor.planner import TensorPlanner
from parallelx.result import PredictedMemory

# What a CPU rank's resident set gains from running any model at all: torch's kernels, and their working space.
_KERNEL_BYTES, _TRAINING_KERNEL_BYTES = 35 * 2**20, 90 * 2**20
# The planner's own rows would keep a model this large busy for many seconds.
LARGE_MODEL_PARAMETERS = 2 * 10**9
_FEW_TOKENS = 3


@dataclasses.dataclass
class Estimate:
    """One layout with its settings. Each figure is computed when it is first read, since a search needs few of them."""

    config: Config
    device_type: str
    memory_model: MemoryModel
    # The parameters of each pipeline rank.
    held: list[list[HeldParameter]]
    divisions: list[DividedTrace]
    _predicted: list[PredictedMemory] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def seconds(self) -> float:
        return step_seconds(self.config, self.device_type, self.held, self.divisions)

    @property
    def memory(self) -> list[PredictedMemory]:
        return list(self._memory_by_rank())

    def fits(self, budget: MemoryBudget | None) -> bool:
        return budget is None or budget.holds(self._memory_by_rank())

    def _memory_by_rank(self) -> Iterator[PredictedMemory]:
        for rank, own in enumerate(self.held):
            if rank == len(self._predicted):
                self._predicted.append(self.memory_model.predict(rank, own, self.divisions))
            yield self._predicted[rank]


# Estimates one layout for a number of micro-batches, and with keys under `task` that replace the job's.
LayoutEstimator = Callable[[int | None, dict[str, Any]], Estimate]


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
        self.state_ratio = optimizer_state_ratio(job)
        self.notes: list[str] = []

    def estimate(self, layout: Layout, plan: Plan) -> Estimate:
        """Estimate the job as it is set, under `layout`."""
        return self.for_layout(layout, plan)(layout.microbatches, {})

    def for_layout(self, layout: Layout, plan: Plan) -> LayoutEstimator:
        """Divide the model and its trace once, for all the settings that are to be tried with `layout`."""
        job = self._job
        held = self._parameters.by_pipeline_rank(plan, layout.pipeline)
        divided = [DividedTrace(run, plan, layout, job.device_type) for run in self._passes]

        def estimate(microbatches: int | None, changes: dict[str, Any]) -> Estimate:
            parallel = layout.model_copy(update={"microbatches": microbatches})
            task = job.config.task.model_copy(update=changes)
            config = job.config.model_copy(update={"parallel": parallel, "task": task})
            model = MemoryModel(
                config,
                self._parameters,
                trains=job.trains,
                process_bytes=self._process_bytes,
                state_ratio=self.state_ratio,
            )
            divisions = [each.batched(task.accumulate, microbatches) for each in divided]
            return Estimate(config, job.device_type, model, held, divisions)

        return estimate

    def step_flops(self) -> float:
        return step_flops(self._job, self._passes)

    def module_outputs(self) -> dict[str, float]:
        calls = self._passes[0].trace.calls if self._passes else {}
        return {name: sum(span.output_bytes for span in spans) for name, spans in calls.items()}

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
        refuse_sharding(self._meta_model, layout)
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


# The keys that a search chooses.
SEARCHED = {*(axis.name for axis in AXES), "zero", "sequence"}
# With fewer positions on a rank, dividing the sequence saves less than its collectives cost.
_FEWEST_POSITIONS = 256


def layouts_of(
    devices: int, settings: Layout, *, trains: bool, positions: int = 0, experts: int = 1
) -> Iterator[Layout]:
    """Every way to share the devices among the axes, with the schedule, micro-batches and replicas of `settings`.

    The job has sequences of `positions`, and that many `experts` in a layer. Under `auto`, sizes and a ZeRO stage
    that `settings` gives are kept too.
    """
    kept = settings.model_dump(include={"schedule", "microbatches", "replicas", "chunked_loss"})
    pinned = settings.model_dump(include=SEARCHED, exclude_defaults=True) if settings.auto else {}
    # Without training there are only weights to shard, and no activations to keep.
    zero_stages = [0, 1, 2, 3] if trains else [0, 3]
    for sizes in _factorisations(devices, [axis.name for axis in reversed(MESH_AXES)]):
        tokens = sizes["data"] * sizes["context"]
        own = positions // sizes["context"]
        if sizes["context"] > 1 and own < _FEWEST_POSITIONS and "context" not in pinned:
            continue
        stages = zero_stages if tokens > 1 else [0]
        spreads = [size for size in _divisors(tokens) if size <= experts or "expert" in pinned]
        may_scatter = "sequence" in pinned or (trains and own // sizes["tensor"] >= _FEWEST_POSITIONS)
        for zero, expert, sequence in itertools.product(stages, spreads, [False, True] if may_scatter else [False]):
            chosen = sizes | {"zero": zero, "expert": expert, "sequence": sequence}
            if chosen.items() >= pinned.items() and not (layout := Layout.model_validate(chosen | kept)).conflict:
                yield layout


def chosen_keys(layout: Layout) -> dict[str, Any]:
    """What to set for this layout. Axes that few jobs have are named only where they are used."""
    always = layout.model_dump(include={"data", "tensor", "pipeline", "zero"})
    return always | layout.model_dump(include=SEARCHED, exclude_defaults=True)


def _factorisations(devices: int, axes: list[str]) -> Iterator[dict[str, int]]:
    first, *rest = axes
    if not rest:
        yield {first: devices}
        return
    for size in _divisors(devices):
        for others in _factorisations(devices // size, rest):
            yield {first: size, **others}


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def best_settings(
    layout: Layout, task: TaskConfig, rows: int, estimate: LayoutEstimator, budget: MemoryBudget | None
) -> Estimate:
    """The fastest settings for training that fit, or else the most frugal. What the job has set is kept."""
    own_rows = math.ceil(rows / layout.data)
    powers = [2**power for power in range(own_rows.bit_length()) if 2**power < own_rows] + [own_rows]
    splits = powers if task.accumulate == 1 else [task.accumulate]
    # More micro-batches shrink a pipeline's bubble, and fewer make larger matmuls.
    counts = [layout.microbatches]
    if layout.pipeline > 1 and layout.microbatches is None:
        counts += [layout.pipeline * factor for factor in (1, 2, 8, 16) if layout.pipeline * factor <= own_rows]

    @functools.cache
    def attempt(recomputes: bool, microbatches: int | None, parts: int) -> Estimate:
        return estimate(microbatches, {"activation_checkpointing": recomputes, "accumulate": parts})

    # Each series accumulates in more and more parts, and so gets slower. Merged, they give all settings in order of
    # time, and memory, which costs far more to predict, is needed only up to the first that fits.
    series = []
    for recomputes in dict.fromkeys([task.activation_checkpointing, True]):
        frugal = attempt(recomputes, counts[0], splits[-1])
        if frugal.fits(budget):
            series += [map(functools.partial(attempt, recomputes, count), splits) for count in counts]
    by_time = heapq.merge(*series, key=lambda each: each.seconds)
    return next((each for each in by_time if each.fits(budget)), frugal)
