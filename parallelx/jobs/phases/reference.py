"""Phase 2: the plain model, observed for the verdict."""

import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from parallelx.data.batch import ModelInputs
from parallelx.errors import NoReference, Unsupported, cause_of
from parallelx.jobs.components import open_for_checking, task_of
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.models.structure import statistics_restored
from parallelx.tasks.base import Run
from parallelx.tasks.plain import ObservedReference, PlainRunner, job_reference
from parallelx.utils import memory, progress
from parallelx.verdict.compare.distance import distance_between
from parallelx.verdict.compare.tolerance import SHARP_ENOUGH, Tolerance
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.reference.coverage import unread_parameters
from parallelx.verdict.reference.model import Precision
from parallelx.verdict.reference.reference import Reference, dtype_name
from parallelx.verdict.reference.relu_flips import ReluFlips


def observe_reference(trial: Trial, folder: Path) -> Referenced:
    job = open_for_checking(trial)
    reference = job_reference(job, trial.budget, folder)
    observed = reference.run(lambda reference: _observe_all(job, reference))
    if trial.is_measured and job.config.measure.repeats and job.config.task.traits.is_timed:
        for observation in (observed.plain, observed.truth, observed.noise_run):
            observation.flush()
    observed.peak_bytes = memory.peak_bytes(torch.device(trial.budget.device))
    needs_modules = _needs_modules(job, observed.truth, observed.noise_run)
    values, is_divisible = observed.plain.values, observed.is_mean or not job.trains
    return Referenced(Sealed(observed), values, observed.has_relu_flips, reference.notes, needs_modules, is_divisible)


def _observe_all(job: Job, reference: Reference[PlainRunner]) -> ObservedReference:
    """Do the job's task on each of the reference's models."""
    truth, noise_run = reference.precision(True), reference.precision(False)
    if task_of(job.config).exact:
        truth = noise_run = Precision()
    # The one that rounds as the ranks do goes first, and the other follows its tokens.
    own, other = (noise_run, truth) if truth.dtype else (truth, noise_run)
    flips, never_ran, is_mean = ReluFlips(torch.float32), list[str](), False

    def observe(precision: Precision, plain: Observation | None) -> Observation:
        nonlocal never_ran, is_mean
        progress.report(f"running the reference in {dtype_name(precision.dtype or job.dtype)}")
        folder = reference.folder / ("truth" if precision.is_truth else "noise")
        shutil.rmtree(folder, ignore_errors=True)
        runner = reference.build(precision)
        has_own_loss = job.trains and job.config.loss.target is None
        if has_own_loss and precision.is_truth and (runner.parts.size or job.config.task.traits.streams_data):
            is_mean = _is_mean(runner, job.workload.example)
        run = Run(job, runner, Observation(folder), is_reference=True)
        run.reference_values = plain.values if plain else None
        run.narrow = plain if precision.is_truth else None
        with contextlib.ExitStack() as watching:
            if precision.is_truth:
                never_ran = watching.enter_context(unread_parameters(runner.model))
            elif job.trains and job.rounding == torch.float32:
                # Only float32 jobs are compared with the plain model's own training steps.
                watching.enter_context(flips)
            task_of(job.config).observe(run)
        return run.observation

    with _as_refusal(job):
        plain = observe(own, None)
    runs = {own: plain, other: plain if other == own else observe(other, plain)}
    if other.dtype and _has_overflowed(runs[other], plain):
        raise NoReference(f"The unsplit model overflows in {dtype_name(other.dtype)}.")
    # The reference of a fine-tuning run takes no steps. In so long a run, any ReLU will flip sooner or later.
    has_flips = flips.has_relu if job.config.task.traits.streams_data else flips.found
    return ObservedReference(
        plain, runs[truth], runs[noise_run], reference.is_narrowed, has_flips, never_ran, is_mean=is_mean
    )


def _is_mean(runner: PlainRunner, batch: ModelInputs) -> bool:
    runner.set_training(True)
    limit = Tolerance.of(torch.float32).limit(1e-6)
    with statistics_restored(runner.model):
        return runner.parts.is_mean(lambda rows: float(runner.forward(rows, gather=True).loss), batch, limit)


@contextlib.contextmanager
def _as_refusal(job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError, AssertionError) as error:
        if memory.is_out_of_memory(error):
            raise
        raise Unsupported(
            f"The unsplit transformers model itself cannot do this job in {job.config.dtype} ({cause_of(error)})."
        ) from error


def _has_overflowed(run: Observation, plain: Observation) -> bool:
    """Whether a run has NaN in its outputs, or in a number of its steps that the plain model's have not."""
    outputs = [run.stored[name] for name in run.stored if not name.startswith(("grad.", "buffer."))]
    if any(output.rows(rows).isnan().any() for output in outputs for rows in output.spans()):
        return True
    return _has_finite_steps(plain) and not _has_finite_steps(run)


def _has_finite_steps(run: Observation) -> bool:
    return all(math.isfinite(number) for name in ("loss", "gradient norm") for number in run.values.get(name, ()))


def _needs_modules(job: Job, truth: Observation, noise_run: Observation) -> bool:
    """Whether the outputs are too noisy to show a small fault in one module. In 16 bits they always are."""
    name = next((name for name in truth.stored if name.startswith("logits")), None)
    if job.is_coarse or name is None or noise_run.stored[name].shape != truth.stored[name].shape:
        return job.is_coarse
    true, noisy = (each.stored[name].rows(slice(0, 4)) for each in (truth, noise_run))
    with contextlib.suppress(Unsupported):
        return distance_between(noisy, true, noisy, Tolerance.of(job.rounding)).resolution > SHARP_ENOUGH
    return False
