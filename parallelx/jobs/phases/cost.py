"""Predicts what verifying a job will cost, from a trace of its model on stand-in weights."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.config.schema import HardwareConfig
from parallelx.jobs.components import task_of
from parallelx.jobs.job import Job
from parallelx.jobs.perf.estimating.forecast import Forecast
from parallelx.jobs.perf.estimating.memory import gigabytes
from parallelx.jobs.perf.estimating.speed import devices_per_node, rates_of
from parallelx.jobs.phases.trials import ReferenceMemory, in_dtype, wider_budgets
from parallelx.models.structure import block_names
from parallelx.result import PredictedMemory
from parallelx.tasks.finetune import FIRST_STEPS
from parallelx.utils.memory import free_bytes
from parallelx.verdict.record.sampling import ROOM_FOR_A_STEP, ModuleSampler
from parallelx.verdict.reference.budget import ReferenceBudget, best_of

# In plain steps: a recorded step, and what a replay by module takes over the replay alone.
_RECORDED_STEP, _BY_MODULE = 1.3, 1.6
# The rate at which the reference reads weights from the page cache.
_BYTES_PER_SECOND = 5e9
# A module and its last layer often return the same values, and the terms of a sum get the same gradient.
_DISTINCT = 0.6


@dataclass
class VerdictCost:
    """The most of each that is needed at any time. `steps` are the job's own, as a unit of time."""

    disk_bytes: float
    # On a device, the rank's bytes included; and on the host for each rank. They are one memory on the CPU.
    device_bytes: float
    host_bytes: float
    steps: float
    # One more verification of a fine-tuning run.
    later_steps: float | None = None

    def with_trial(self, other: "VerdictCost") -> "VerdictCost":
        return VerdictCost(
            max(self.disk_bytes, other.disk_bytes),
            max(self.device_bytes, other.device_bytes),
            max(self.host_bytes, other.host_bytes),
            self.steps + other.steps,
            self.later_steps,
        )

    def steps_in_all(self, total_steps: int, verify_every: int | None) -> float:
        """The cost of all a run's verifications. `steps` covers those of its first steps and of its last."""
        if not (self.later_steps and verify_every):
            return self.steps
        between = (total_steps - 1) // verify_every - FIRST_STEPS // verify_every
        return self.steps + max(0, between) * self.later_steps

    def metrics(self) -> dict[str, float]:
        return {f"predicted_verdict_{name}": round(value) for name, value in vars(self).items() if value is not None}

    def note(self, step_seconds: float | None) -> str:
        def time(steps: float) -> str:
            return f"{steps:,.0f} steps" + (f" ({steps * step_seconds:,.0f} s)" if step_seconds else "")

        later = f", and each later verification as long as {time(self.later_steps)}" if self.later_steps else ""
        return (
            f"Verifying will take about as long as {time(self.steps)}{later}. It needs {gigabytes(self.device_bytes)} "
            f"on a device, {gigabytes(self.host_bytes)} of host memory a rank and {gigabytes(self.disk_bytes)} of "
            "temporary disk."
        )


def verdict_cost(
    job: Job, meta_model: Any, forecast: Forecast, prediction: list[PredictedMemory]
) -> VerdictCost | None:
    """The cost for a job that trains, or None if it cannot be predicted or no reference fits."""
    if not (job.trains and prediction and forecast.budget and forecast.step_seconds):
        return None
    hardware, ranks = job.config.hardware, job.config.parallel.world_size
    described = hardware.host_memory_gb * 1e9 * min(ranks, hardware.devices_per_node)
    free = {"cpu": described if hardware.is_described else free_bytes("cpu"), job.device_type: forecast.budget.nbytes}
    estimate = _Estimate(job, meta_model, forecast, free)
    # A fine-tuning run's ranks wait while they are judged, and keep all but their activations.
    held = max(each.weights_bytes + each.gradients_bytes + each.optimizer_bytes for each in prediction)
    waits = job.config.task.traits.streams_data
    cost = estimate.trial(job, ReferenceMemory(job, meta_model, free).budgets(), held if waits else 0)
    if cost and job.is_coarse and forecast.fits_in_dtype(prediction, "float32"):
        wider = estimate.trial(in_dtype(job, "float32"), wider_budgets(job, "float32", meta_model, free), 0)
        cost = cost.with_trial(wider) if wider else cost
    return cost


@dataclass
class _Estimate:
    job: Job
    meta_model: Any
    forecast: Forecast
    free: dict[str, float]

    def trial(self, job: Job, budgets: list[ReferenceBudget], held: float) -> VerdictCost | None:
        """The cost of one trial, while each rank has `held` bytes on its device."""
        device, ranks = job.device_type, job.config.parallel.world_size
        is_run, is_cpu = job.config.task.traits.streams_data, device == "cpu"
        near = min(ranks, devices_per_node(job.config, device))
        judges = min(near, len(job.workload.example["labels"])) if is_run and job.is_coarse else 1
        steps = FIRST_STEPS if is_run else len(job.workload.batches) - job.workload.steps_done
        records = self._recorded_bytes(job) * (steps if is_run else 1)

        free = dict(self.free)
        free[device] -= held * (ranks if is_cpu else 1)
        free["cpu"] -= records
        first = best_of(budgets, free)
        shared = best_of([dataclasses.replace(each, on_host=judges) for each in budgets], free)
        if not (first and shared):
            return None
        (alone, on_host, on_disk), each = first.places(free), shared.places(free)
        if not (is_cpu or first.is_streamed):
            # transformers loads a whole model on the host first.
            on_host = max(on_host, judges * job.parameters * getattr(torch, first.widest).itemsize)
        on_host = records + max(on_host, judges * each[1])
        disk = task_of(job.config).temporary_bytes(job) + max(on_disk, judges * each[2])
        if is_cpu:
            on_host += max(alone, judges * each[0]) + held * ranks
        on_device = on_host / near if is_cpu else held + max(alone, each[0])

        replay = self._replay_steps(job, first)
        own = _RECORDED_STEP * self._slowness(job.config.dtype, fastest_kernels=job.config.fastest_kernels)
        # The first step is replayed by module too. A forward before it and an evaluation at the end make one more.
        total, later = 2 * (own + replay) + _BY_MODULE * replay, None
        if is_run:
            later = own + _BY_MODULE * self._replay_steps(job, shared, 1 if is_cpu else judges)
            total += later + (steps - 1) * (later if job.frozen else own + _BY_MODULE * replay)
        else:
            total += (steps - 1) * (own + replay)
        return VerdictCost(disk, on_device, on_host / near, total, later)

    def _replay_steps(self, job: Job, budget: ReferenceBudget, judges: int = 1) -> float:
        """How long the truth and the noise run take over the batch. On CPU a judge has the cores of all ranks."""
        devices = 1 if job.device_type == "cpu" else job.config.parallel.world_size / judges
        # The reference has torch's own kernels, but like the ranks it avoids the slow 16-bit ones.
        dtypes = budget.widest, job.config.dtype
        computing = devices * sum(self._slowness(each, fastest_kernels="16" in each) for each in dtypes)
        parts = math.ceil(len(job.workload.example["labels"]) / judges / (budget.rows_at_once or math.inf)) or 1
        reads = 2 * (2 * parts if budget.is_streamed else 1)
        seconds = reads * job.parameters * self.job.weight_dtype.itemsize / _BYTES_PER_SECOND
        return computing + seconds / (self.forecast.step_seconds or math.inf)

    def _slowness(self, dtype: str, *, fastest_kernels: bool) -> float:
        """A step's time in this dtype, over the job's."""
        config, device = self.job.config, self.job.device_type

        def on(hardware: HardwareConfig) -> float:
            own = config.model_copy(update={"hardware": hardware})
            other = own.model_copy(update={"dtype": dtype, "fastest_kernels": fastest_kernels})
            return rates_of(own, device).flops / rates_of(other, device).flops

        if device == "cpu" and not config.hardware.is_described:
            # Only some processors are faster in 16 bits. The measurement needs a cache that can be written.
            with contextlib.suppress(OSError):
                return on(HardwareConfig(name="measured"))
        return on(config.hardware)

    def _recorded_bytes(self, job: Job) -> float:
        """What all ranks record of one step's modules: outputs, and their gradients."""
        calls, data = self.forecast.module_outputs(), job.config.parallel.data
        rows = len(job.workload.example["labels"])
        own = {name: value[: math.ceil(rows / data)] for name, value in job.workload.example.items()}
        sample = ModuleSampler(self.meta_model, ROOM_FOR_A_STEP // data).for_call(own, "")
        each_row = _DISTINCT * sum(calls.values())
        if sample:
            blocks = sum(calls.get(name, 0) for name in block_names(self.meta_model))
            each_row = each_row * len(sample.positions.kept) / sample.positions.length
            each_row += blocks * (3 if sample.has_branches else 1 / sample.stride)
        return 2 * max(rows, data) * each_row * job.dtype.itemsize / self.job.dtype.itemsize
