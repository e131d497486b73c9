"""Phase 4: time the plain model for the speed-up, in a fresh process, whose peak memory is then that model's."""

from typing import Any

import torch

from parallelx.config.schema import Layout
from parallelx.jobs.components import configure_torch, task_of
from parallelx.jobs.handoff import Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.perf.timing import training_flops
from parallelx.jobs.phases.rank import Measurement, measure
from parallelx.parallel.mesh import Mesh
from parallelx.tasks.base import Run
from parallelx.tasks.plain import PlainRunner
from parallelx.utils import progress
from parallelx.utils.machine import usable_cores
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Precision


def time_plain(trial: Trial, reference_values: dict[str, Any] | None) -> Sealed[Measurement]:
    """Time the task on the plain model. On CPU it gets as many threads as the ranks have together."""
    job: Job = trial.job.open()
    ranks, cores = job.config.parallel.world_size, usable_cores()
    configure_torch(job.config, min(cores, max(1, cores // ranks) * ranks))
    progress.report("timing the plain model")
    device = torch.device(job.device_type)
    task = task_of(job.config)
    runner = PlainRunner(job, Precision(), ReferenceBudget(job.device_type, job.config.dtype))
    run = Run(job, runner, Observation(None), is_reference=True)
    # It need not generate once more only to count its tokens. After training, they would be other ones.
    run.observation.values.update(reference_values if reference_values and not task.trains else {})
    task.finish(run)
    measurement = measure(task, run, Mesh(Layout(), device))
    if task.trains and not task.generates:
        measurement.flops = training_flops(lambda: run.runner.forward(job.workload.batches[0], gather=False))
    return Sealed(measurement)
