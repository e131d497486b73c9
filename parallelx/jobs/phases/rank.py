"""Phase 3: one rank builds its share of the model, does the task for the verdict, and is then timed."""

import functools
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist

from parallelx.backends.base import Engine
from parallelx.backends.compiling.checks import Compilation
from parallelx.backends.compiling.compiler import Compiler
from parallelx.jobs.components import backend_of, configure_torch, patch_of, task_of
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.perf.profiler import RankTrace, trace_step
from parallelx.jobs.perf.timing import Timing, peak_flops, slowest, spread, time_work, was_disturbed
from parallelx.jobs.phases.sharding import Holdings, counting_rows
from parallelx.jobs.ranks.messages import Rank
from parallelx.parallel.mesh import Mesh, start_process_group
from parallelx.result import Check, RankUsage
from parallelx.tasks.base import Run, Task, Timed
from parallelx.utils import gpu, memory, progress
from parallelx.utils.environment import device_name
from parallelx.utils.machine import usable_cores
from parallelx.verdict.compare.locate import ModuleOutput, tracing
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import Recorder, Recording
from parallelx.verdict.reference.routing import routing_modules


@dataclass
class Measurement:
    timings: dict[str, Timing] = field(default_factory=dict)
    tokens: int = 0
    examples: int = 0
    peak_memory_bytes: int = 0
    # What a training step needs, counted on the plain model; and what a rank's device can do in a second.
    flops: int | None = None
    peak_flops: float | None = None

    @property
    def was_disturbed(self) -> bool:
        return any(map(was_disturbed, self.timings.values()))


def measure(task: Task, run: Run, mesh: Mesh, compiler: Compiler | None = None) -> Measurement:
    measurement, settings = Measurement(), run.job.config.measure
    work = task.timed(run) if settings.repeats else {}
    for name, timed in work.items():
        eager = functools.partial(_call_eagerly, compiler, timed) if compiler and name == "step" else None
        measurement.timings[name] = time_work(timed.call, settings, mesh.world, mesh.device, baseline=eager)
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
    metrics: dict[str, Any] = {}
    if "step" not in ranks[0].timings:
        return metrics
    steps = [rank.timings["step"] for rank in ranks]
    seconds = slowest([timing.repeats for timing in steps])
    median = statistics.median(seconds)
    metrics |= {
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
    holdings: Holdings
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


def run_rank(rank: Rank, trial: Trial, referenced: Referenced | None) -> Sealed[RankReport]:
    job: Job = trial.job.open()
    task = task_of(job.config)
    engine, mesh = start(rank, job)
    compiler = Compiler(engine.model, job, mesh) if job.config.compile.name != "none" else None
    loading_peak = memory.peak_bytes(mesh.device)

    progress.report(f"running {job.config.task.name} in {job.config.dtype}")
    folder = job.scratch / "ours" / trial.label
    run = Run(job, engine, Observation(folder if rank.rank == 0 else None), is_reference=False)
    if referenced:
        run.reference_values = referenced.reference_values
        run.traced_steps = [trial.traced_step] if trial.traced_step else []
        has_modules = referenced.needs_modules or bool(run.traced_steps)
        run.recorder = recorder_for(job, engine, mesh, compiler, folder, has_modules=has_modules)
    rows: list[int] = []
    # Each call of the model counts as progress, since generating a long text may outlast the timeout.
    with counting_rows(engine.model, rows), engine.model.register_forward_pre_hook(lambda *_: progress.report()):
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
        measurement = measure(task, run, mesh, compiler)
        measurement.peak_memory_bytes = max(measurement.peak_memory_bytes, loading_peak)
        if job.trains and measurement.timings:
            measurement.peak_flops = job.config.measure.peak_flops or peak_flops(job.dtype, mesh.world, mesh.device)
        if job.config.profile and (timed := task.timed(run).get("step")):
            if not measurement.timings:
                timed.call()
            trace = trace_step(timed.call, mesh)
    if job.config.verify:
        task.observe_again(run)
    report = report_of(rank, run, mesh, rows, measurement)
    report.expert_load, report.trace = load, trace
    if compiler:
        compiler.release()
        report.compilation = compiler.report()
    stop(mesh)
    return Sealed(report)


def report_of(rank: Rank, run: Run, mesh: Mesh, rows: list[int], measurement: Measurement) -> RankReport:
    """`rows` has the number of rows in each call of the model."""
    engine = cast(Engine, run.runner)
    held = engine.held_parameters(), engine.held_moments()
    parameters, state = (sum(tensor.numel() for tensor in tensors) for tensors in held)
    parameter_bytes, state_bytes = (sum(tensor.nbytes for tensor in tensors) for tensors in held)
    usage = RankUsage(rank.rank, str(mesh.device), parameter_bytes, measurement.peak_memory_bytes, state_bytes)
    usage.device_name, usage.transport = device_name(mesh.device), engine.transport(mesh)
    recording = run.recorder.recording if run.recorder else None
    if recording and rank.rank and rank.local_world_size < rank.world_size:
        recording.file.take_along()
    return RankReport(
        run.observation,
        recording,
        Holdings(parameters, state, max(rows, default=0)),
        usage,
        measurement,
        has_own_hardware(rank, mesh),
        {str(kind): name for kind, name in sorted(mesh.matmul.chosen.items())},
        engine.notes,
        engine.checks,
    )


def has_own_hardware(rank: Rank, mesh: Mesh) -> bool:
    if gpu.is_gpu(mesh.device):
        return mesh.world.size == 1 or mesh.world.uses_nccl
    return rank.local_world_size <= usable_cores()


def recorder_for(
    job: Job, engine: Engine, mesh: Mesh, compiler: Compiler | None, folder: Path, *, has_modules: bool = True
) -> Recorder:
    """A hook inside compiled code would change what is compiled, so there only the boundaries are watched."""

    def can_watch(name: str) -> bool:
        return (not name or engine.computes(name)) and (compiler is None or compiler.is_outside_graphs(name))

    # With its routing unseen, a mixture of experts would differ from a replay by more than rounding.
    is_hidden = compiler is not None and bool(routing_modules(engine.model))
    return Recorder(
        engine.model,
        folder / f"rank{mesh.world.rank}",
        modules=lambda name: has_modules and not is_hidden and can_watch(name),
        routers=lambda name: compiler is None and engine.computes(name),
        watch=engine.watch,
        stores=mesh.tensor.rank == mesh.context.rank == 0,
        data_rank=mesh.data.rank,
        stage=mesh.pipeline.rank,
    )


def trace_rank(rank: Rank, trial: Trial, reference_values: dict[str, Any] | None) -> Sealed[list[ModuleOutput]]:
    """After a failure: run again, recording every module's output."""
    job: Job = trial.job.open()
    engine, mesh = start(rank, job)
    task = task_of(job.config)
    run = Run(job, engine, Observation(None), is_reference=False, reference_values=reference_values)
    with tracing(engine.model, engine.computes, watch=engine.watch) as calls:
        task.retrace(run)
    if job.config.compile.name != "none":
        # A hook inside a block would change what is compiled, so a fault that needs the compiler is traced to a block.
        blocks = set(Compiler(engine.model, job, mesh, only_blocks=True).blocks)
        with tracing(engine.model, lambda name: name in blocks and engine.computes(name)) as compiled_calls:
            task.retrace(run)
        calls += compiled_calls
    stop(mesh)
    return Sealed(calls)


def start(rank: Rank, job: Job) -> tuple[Engine, Mesh]:
    """Join the other ranks, and build this rank's share of the model with the job's patch applied."""
    config = job.config
    configure_torch(config, usable_cores() // rank.local_world_size)
    progress.report(f"loading the model on {rank.world_size} {'rank' if rank.world_size == 1 else 'ranks'}")
    device = start_process_group(
        job.device_type, init_method=rank.init_method, rank=rank.rank, world_size=rank.world_size
    )
    mesh = Mesh(config.parallel, device, shared_memory=config.shared_memory, fastest_kernels=config.fastest_kernels)
    engine = backend_of(config).build(job, mesh)
    if job.trains and config.fastest_kernels and not gpu.is_gpu(device):
        memory.keep_freed_memory()
    if patch := patch_of(config):
        patch(engine.model)
    return engine, mesh


def stop(mesh: Mesh) -> None:
    """Wait for all ranks. One that left early would look to its peers like a crash."""
    mesh.world.barrier()
    if mesh.world.uses_nccl:
        dist.destroy_process_group()
