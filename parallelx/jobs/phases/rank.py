"""Phase 3: each rank builds its shard, does the task for the verdict, and is timed. Phase 4 times the plain model."""

import functools
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from parallelx.backends.compiling.checks import Compilation
from parallelx.backends.compiling.compiler import Compiler
from parallelx.config.schema import Layout
from parallelx.jobs.components import backend_of, configure_torch, patch_of, task_of
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.perf.profiler import RankTrace, trace_step
from parallelx.jobs.perf.timing import Timing, count_flops, peak_flops, slowest, spread, time_work, was_disturbed
from parallelx.jobs.ranks.messages import Rank
from parallelx.models.four_bit import held_bytes
from parallelx.parallel.mesh import Mesh, start_process_group
from parallelx.result import Check, RankUsage
from parallelx.tasks.base import Run, Timed
from parallelx.tasks.plain import PlainRunner
from parallelx.utils import gpu, memory, progress
from parallelx.utils.environment import device_name
from parallelx.utils.machine import usable_cores
from parallelx.utils.trees import tensors
from parallelx.verdict.compare.locate import ModuleOutput, tracing
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import Recorder, Recording
from parallelx.verdict.record.sampling import ROOM_FOR_A_CHECK, ROOM_FOR_A_STEP
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Precision
from parallelx.verdict.reference.routing import routing_modules


@dataclass
class Measurement:
    timings: dict[str, Timing] = field(default_factory=dict)
    tokens: int = 0
    examples: int = 0
    peak_memory_bytes: int = 0
    # What a training step needs, counted on the plain model; and what a rank's device can do in a second.
    flops: float | None = None
    peak_flops: float | None = None

    @property
    def was_disturbed(self) -> bool:
        return any(map(was_disturbed, self.timings.values()))


def measure(
    work: dict[str, Timed], job: Job, mesh: Mesh, compiler: Compiler | None = None, seconds: float = math.inf
) -> Measurement:
    measurement, settings = Measurement(), job.config.measure
    for name, timed in work.items():
        eager = functools.partial(_call_eagerly, compiler, timed) if compiler and name == "step" else None
        measurement.timings[name] = time_work(
            timed.call, settings, mesh.world, mesh.device, eager, warm_up=timed.warm_up, seconds=seconds
        )
        if compiler and compiler.has_cuda_graphs:
            # The clock does not see the collectives that a graph replays.
            measurement.timings[name].collective_seconds = None
        if name == "step":
            measurement.tokens, measurement.examples = timed.tokens, timed.examples
    # The process's own peak may be that of an eager run.
    alone = measurement.timings.get("step", Timing()).peak_memory_bytes
    measurement.peak_memory_bytes = alone or memory.peak_bytes(mesh.device)
    return measurement


def _call_eagerly(compiler: Compiler, timed: Timed) -> None:
    with compiler.eager():
        timed.call()


def speed_metrics(ranks: list[Measurement], plain: Measurement | None, *, is_valid: bool) -> dict[str, Any]:
    """No speed-up is claimed unless the ranks' timing `is_valid`."""
    if "step" not in ranks[0].timings:
        return {}
    steps = [rank.timings["step"] for rank in ranks]
    seconds = slowest([timing.repeats for timing in steps])
    median = statistics.median(seconds)
    metrics: dict[str, Any] = {
        "step_seconds": median,
        "step_seconds_min": min(seconds),
        "step_seconds_max": max(seconds),
        "step_seconds_spread": spread(seconds),
        "repeats": len(seconds),
        "warmup_seconds": sum(slowest([timing.warmup for timing in steps])),
        "tokens_per_second": ranks[0].tokens / median if ranks[0].tokens else None,
        "examples_per_second": ranks[0].examples / median,
    }
    if "first_token" in ranks[0].timings:
        first = slowest([rank.timings["first_token"].repeats for rank in ranks])
        metrics["time_to_first_token_seconds"] = statistics.median(first)
    if len(ranks) > 1 and (spent := [timing.collective_seconds for timing in steps if timing.collective_seconds]):
        metrics |= {"collective_seconds": statistics.fmean(spent), "collective_share": statistics.fmean(spent) / median}
    if eager := [timing.baseline for timing in steps if timing.baseline]:
        metrics |= _against_eager(steps, eager, is_valid=is_valid)
    if plain and "step" in plain.timings:
        alone = statistics.median(plain.timings["step"].repeats)
        metrics |= {
            "reference_step_seconds": alone,
            "reference_tokens_per_second": plain.tokens / alone if plain.tokens else None,
            "reference_peak_memory_bytes": plain.peak_memory_bytes,
        }
        if is_valid and not plain.was_disturbed:
            # By rate, since a near tie can end a row early.
            metrics["speedup"] = alone / median * (ranks[0].tokens / plain.tokens if plain.tokens else 1)
        if is_valid and plain.flops and ranks[0].peak_flops:
            metrics["mfu"] = plain.flops / median / sum(rank.peak_flops or 0 for rank in ranks)
    return metrics


def _against_eager(compiled: list[Timing], eager: list[Timing], *, is_valid: bool) -> dict[str, Any]:
    compiled_seconds, eager_seconds = (slowest([timing.repeats for timing in side]) for side in (compiled, eager))
    compiled_peak, eager_peak = (max(timing.peak_memory_bytes for timing in side) for side in (compiled, eager))
    gains = [before / after for before, after in zip(eager_seconds, compiled_seconds, strict=True)]
    return {
        "eager_step_seconds": statistics.median(eager_seconds),
        "compile_speedup": statistics.median(gains) if is_valid else None,
        "compile_memory_ratio": compiled_peak / eager_peak,
    }


@dataclass
class RankReport:
    """What one rank did, for the verdict and for the result."""

    observation: Observation
    recording: Recording | None
    # How many numbers the rank holds, counted on the live model after any patch; and the most rows in a call of it.
    parameters: int
    optimizer_state: int
    rows: int
    usage: RankUsage
    measurement: Measurement
    # Whether each rank has a GPU or a core to itself, without which its times mean nothing.
    has_own_hardware: bool
    kernels: dict[str, str]
    # The engine's own.
    notes: list[str]
    checks: list[Check]
    expert_load: dict[str, list[int]] = field(default_factory=dict)
    compilation: Compilation | None = None
    trace: RankTrace | None = None


class RankWorker:
    """Joins the other ranks, and builds this rank's shard of the model with the job's patch applied."""

    def __init__(self, rank: Rank, trial: Trial) -> None:
        job: Job = trial.job.open()
        config, size = job.config, rank.world_size
        configure_torch(config, usable_cores() // rank.local_world_size)
        progress.report(f"loading the model on {size} {'rank' if size == 1 else 'ranks'}")
        device = start_process_group(job.device_type, init_method=rank.init_method, rank=rank.rank, world_size=size)
        mesh = Mesh(config.parallel, device, shared_memory=config.shared_memory, fastest_kernels=config.fastest_kernels)
        self.rank, self.job, self.mesh = rank, job, mesh
        # First, since the module of a user's task may register what the model is built with.
        self.task = task_of(config)
        self.engine = backend_of(config).build(job, mesh)
        if job.trains and config.fastest_kernels and not gpu.is_gpu(device):
            memory.keep_freed_memory()
        if patch := patch_of(config):
            patch(self.engine.model)

    def new_run(self, folder: Path | None = None) -> Run:
        """Only rank 0 stores tensors in `folder`."""
        return Run(self.job, self.engine, Observation(folder if self.rank.rank == 0 else None), is_reference=False)

    def recorder(self, path: Path, compiler: Compiler | None = None, *, has_modules: bool = True) -> Recorder:
        """A hook inside compiled code would change what is compiled, so there only the boundaries are watched."""
        engine, mesh = self.engine, self.mesh

        def can_watch(name: str) -> bool:
            return (not name or engine.computes(name)) and (compiler is None or compiler.is_outside_graphs(name))

        # With its routing unseen, a mixture of experts would differ from a replay by more than rounding.
        is_hidden = compiler is not None and bool(routing_modules(engine.model))
        return Recorder(
            engine.model,
            path,
            modules=lambda name: has_modules and not is_hidden and can_watch(name),
            routers=lambda name: compiler is None and engine.computes(name),
            watch=engine.watch,
            stores=mesh.tensor.rank == mesh.context.rank == 0,
            data_rank=mesh.data.rank,
            stage=mesh.pipeline.rank,
            room=ROOM_FOR_A_STEP // mesh.data.size if self.job.trains else ROOM_FOR_A_CHECK,
        )

    def counting_rows(self, rows: list[int]) -> RemovableHandle:
        """A context that appends the number of rows in each call of the model to `rows`."""

        def count(_module: torch.nn.Module, args: tuple, kwargs: dict) -> None:
            rows.extend(len(value) for value in tensors((args, kwargs))[:1])

        return self.engine.model.register_forward_pre_hook(count, with_kwargs=True)

    def report(self, run: Run, rows: list[int], measurement: Measurement) -> RankReport:
        rank, engine, mesh = self.rank, self.engine, self.mesh
        held = engine.held_parameters(), engine.held_moments()
        parameters, state = (sum(tensor.numel() for tensor in each) for each in held)
        parameter_bytes, state_bytes = (sum(map(held_bytes, each)) for each in held)
        usage = RankUsage(rank.rank, str(mesh.device), parameter_bytes, measurement.peak_memory_bytes, state_bytes)
        usage.device_name, usage.transport = device_name(mesh.device), engine.transport(mesh)
        recording = run.recorder.recording if run.recorder else None
        return RankReport(
            run.observation,
            recording,
            parameters,
            state,
            max(rows, default=0),
            usage,
            measurement,
            self.has_own_hardware(),
            {str(kind): name for kind, name in sorted(mesh.matmul.chosen.items())},
            engine.notes,
            engine.checks,
        )

    def has_own_hardware(self) -> bool:
        if gpu.is_gpu(self.mesh.device):
            return self.mesh.world.size == 1 or self.mesh.world.uses_nccl
        return self.rank.local_world_size <= usable_cores()

    def stop(self) -> None:
        """Wait for all ranks. One that left early would look to its peers like a crash."""
        self.mesh.world.barrier()
        if self.mesh.world.uses_nccl:
            dist.destroy_process_group()


def run_rank(rank: Rank, trial: Trial, referenced: Referenced | None) -> Sealed[RankReport]:
    worker = RankWorker(rank, trial)
    job, task, engine, mesh = worker.job, worker.task, worker.engine, worker.mesh
    compiler = Compiler(engine.model, job, mesh) if job.config.compile.name != "none" else None
    loading_peak = memory.peak_bytes(mesh.device)

    progress.report(f"running {job.config.task.name} in {job.config.dtype}")
    folder = job.scratch / "actual" / trial.label
    run = worker.new_run(folder)
    run.compiler = compiler
    if referenced:
        run.reference_values = referenced.reference_values
        run.traced_steps = [trial.traced_step] if trial.traced_step else []
        has_modules = referenced.needs_modules or bool(run.traced_steps)
        run.recorder = worker.recorder(trial.recordings[rank.rank], compiler, has_modules=has_modules)
    rows: list[int] = []
    # Each call of the model counts as progress, since generating a long text may outlast the timeout.
    with worker.counting_rows(rows), engine.model.register_forward_pre_hook(lambda *_: progress.report()):
        task.observe(run)
    load = engine.expert_load()
    task.finish(run)
    if compiler:
        compiler.end_checked_run()

    measurement = Measurement()
    trace = None
    if trial.is_measured:
        progress.report("timing")
        if job.config.measure.repeats and not task.exact:
            run.observation.flush()
            memory.reset_peak(mesh.device)
        measurement = measure(task.timed(run) if job.config.measure.repeats else {}, job, mesh, compiler)
        measurement.peak_memory_bytes = max(measurement.peak_memory_bytes, loading_peak)
        if job.trains and measurement.timings:
            measurement.peak_flops = job.config.measure.peak_flops or peak_flops(job.dtype, mesh.world, mesh.device)
        if job.config.profile and (timed := task.timed(run).get("step")):
            if not measurement.timings:
                timed.call()
            trace = trace_step(timed.call, mesh)
    if job.config.verify:
        task.observe_again(run)
    report = worker.report(run, rows, measurement)
    report.expert_load, report.trace = load, trace
    if report.recording and rank.rank and rank.local_world_size < rank.world_size:
        report.recording.take_along()
    if compiler:
        compiler.release()
        report.compilation = compiler.report()
    worker.stop()
    return Sealed(report)


def trace_rank(rank: Rank, trial: Trial, reference_values: dict[str, Any] | None) -> Sealed[list[ModuleOutput]]:
    """After a failure: run again, recording every module's output."""
    worker = RankWorker(rank, trial)
    job, task, engine, run = worker.job, worker.task, worker.engine, worker.new_run()
    run.reference_values = reference_values
    with tracing(engine.model, engine.computes, watch=engine.watch) as calls:
        task.retrace(run)
    if job.config.compile.name != "none":
        # A hook inside a block would change what is compiled, so a fault that needs the compiler is traced to a block.
        blocks = set(Compiler(engine.model, job, worker.mesh, only_blocks=True).blocks)
        with tracing(engine.model, lambda name: name in blocks and engine.computes(name)) as compiled_calls:
            task.retrace(run)
        calls += compiled_calls
    worker.stop()
    return Sealed(calls)


def time_plain(
    trial: Trial, reference_values: dict[str, Any] | None, first_rank: Sealed[RankReport]
) -> Sealed[Measurement]:
    """Time the plain model's step, at least once and otherwise for no longer than the ranks' was timed.

    Its peak memory is this fresh process's. On a CPU it gets as many threads as the ranks have together.
    """
    seconds = sum(first_rank.open().measurement.timings.get("step", Timing()).repeats)
    job: Job = trial.job.open()
    ranks, cores = job.config.parallel.world_size, usable_cores()
    configure_torch(job.config, min(cores, max(1, cores // ranks) * ranks))
    progress.report("timing the unsplit model")
    task = task_of(job.config)
    runner = PlainRunner(job, Precision(), ReferenceBudget(job.device_type, job.config.dtype))
    run = Run(job, runner, Observation(None), is_reference=True)
    # It need not generate once more only to count its tokens. After training, they would be other ones.
    run.observation.values.update(reference_values if reference_values and not task.trains else {})
    task.finish(run)
    work = {name: timed for name, timed in task.timed(run).items() if name == "step"}
    measurement = measure(work, job, Mesh(Layout(), torch.device(job.device_type)), seconds=seconds)
    if task.trains and not task.generates:
        forward = count_flops(lambda: run.runner.forward(job.workload.batches[0], gather=False))
        measurement.flops = job.forwards_in_a_step * forward
    return Sealed(measurement)
