"""Phase 3: one rank builds its share of the model, does the task for the verdict, and is then timed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from parallelx.backends.base import Engine
from parallelx.compiling.compiler import Compiler
from parallelx.compiling.record import Compilation
from parallelx.jobs.components import backend_of, configure_torch, patch_of, task_of
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.measurement import Measurement, measure
from parallelx.jobs.verdict.sharding import Holdings, counting_rows
from parallelx.measure import memory
from parallelx.measure.environment import device_name
from parallelx.measure.flops import peak_flops
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.process_group import start_process_group
from parallelx.profiling.record import RankTrace, trace_step
from parallelx.ranks.context import Rank
from parallelx.result import Check, RankUsage
from parallelx.tasks.base import Run
from parallelx.utils import gpu, progress
from parallelx.utils.cores import usable_cores
from parallelx.verify.locate import ModuleOutput, tracing
from parallelx.verify.observation import Observation
from parallelx.verify.record import Recorder, Recording
from parallelx.verify.routing import routing_modules


@dataclass
class RankReport:
    observation: Observation
    holdings: Holdings
    usage: RankUsage
    measurement: Measurement
    notes: list[str]
    compilation: Compilation | None
    checks: list[Check]
    recording: Recording | None
    expert_load: dict[str, list[int]]
    kernels: dict[str, str]
    trace: RankTrace | None


def run_rank(rank: Rank, trial: Trial, referenced: Referenced | None) -> Sealed[RankReport]:
    job: Job = trial.job.open()
    task = task_of(job.config)
    engine, mesh = start(rank, job)
    compiler = Compiler(engine.model, job, mesh) if job.config.compile.name != "none" else None
    loading_peak = memory.peak_bytes(mesh.device)

    progress.report(f"running {job.config.task.name} in {job.config.dtype}")
    observation = Observation(job.scratch / "ours" / trial.label if rank.rank == 0 else None)
    run = Run(job, engine, observation, is_reference=False)
    rows = [0]
    if referenced:
        path = job.scratch / "ours" / trial.label / f"rank{rank.rank}"
        run.reference_values = referenced.reference_values
        run.recorder = recorder_for(job, engine, mesh, compiler, path, has_modules=referenced.needs_modules)
    # Each call of the model counts as progress, since generating a long text may outlast the timeout.
    with counting_rows(engine.model, rows), engine.model.register_forward_pre_hook(lambda *_: progress.report()):
        task.observe(run)
    load = engine.expert_load()
    task.finish(run)
    if compiler:
        compiler.end_checked_run()
    holdings = holdings_of(engine, rows)

    measurement = Measurement()
    trace = None
    if trial.is_measured:
        progress.report("timing")
        if job.config.measure.repeats and not task.exact:
            observation.flush()
            memory.reset_peak(mesh.device)
        measurement = measure(task, run, mesh, compiler)
        measurement.peak_memory_bytes = max(measurement.peak_memory_bytes, loading_peak)
        measurement.has_own_hardware = has_own_hardware(rank, mesh)
        if job.trains and measurement.timings:
            measurement.peak_flops = job.config.measure.peak_flops or peak_flops(job.dtype, mesh.world, mesh.device)
        if job.config.profile and (timed := task.timed(run).get("step")):
            if not measurement.timings:
                timed.call()
            trace = trace_step(timed.call, mesh)
    if job.config.verify:
        task.observe_again(run)
    usage = usage_of(engine, mesh, measurement.peak_memory_bytes)
    if compiler:
        compiler.release()
    stop(mesh)
    recording = run.recorder.recording if run.recorder else None
    if recording and rank.local_world_size < rank.world_size:
        recording.file.take_along()
    report = RankReport(
        observation=observation,
        holdings=holdings,
        usage=usage,
        measurement=measurement,
        notes=engine.notes,
        compilation=compiler.report() if compiler else None,
        checks=engine.checks,
        recording=recording,
        expert_load=load,
        kernels=kernels_of(mesh),
        trace=trace,
    )
    return Sealed(report)


def holdings_of(engine: Engine, rows: list[int]) -> Holdings:
    """`rows` has the number of rows in each call of the model."""
    parameters, state = (sum(map(torch.numel, held)) for held in (engine.held_parameters(), engine.held_moments()))
    return Holdings(parameters, state, max(rows))


def kernels_of(mesh: Mesh) -> dict[str, str]:
    return {str(kind): name for kind, name in sorted(mesh.matmul.chosen.items())}


def usage_of(engine: Engine, mesh: Mesh, peak_bytes: int) -> RankUsage:
    parameters, state = _bytes(engine.held_parameters()), _bytes(engine.held_moments())
    usage = RankUsage(mesh.world.rank, str(mesh.device), parameters, peak_bytes, state)
    usage.device_name, usage.transport = device_name(mesh.device), engine.transport(mesh)
    return usage


def has_own_hardware(rank: Rank, mesh: Mesh) -> bool:
    """Whether each rank has a GPU or a core to itself, without which its times mean nothing."""
    if gpu.is_gpu(mesh.device):
        return mesh.world.size == 1 or mesh.world.uses_nccl
    return rank.local_world_size <= usable_cores()


def recorder_for(
    job: Job, engine: Engine, mesh: Mesh, compiler: Compiler | None, path: Path, *, has_modules: bool = True
) -> Recorder:
    """A hook inside compiled code would change what is compiled, so there only the boundaries are watched."""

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


def _bytes(held: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in held)
