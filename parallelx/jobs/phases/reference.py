"""Phase 2: the plain model, observed for the verdict."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import torch

from parallelx.errors import Unsupported, first_line
from parallelx.jobs.components import configure_checking, task_of
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.verdict.variants import Reference, Variant, Variants, plain_runner, relu_flips_for
from parallelx.measure import memory
from parallelx.tasks.base import Run
from parallelx.utils import progress
from parallelx.verify.coverage import unread_parameters
from parallelx.verify.distance import distance_between
from parallelx.verify.observation import Observation
from parallelx.verify.relu_flips import ReluFlips
from parallelx.verify.tolerance import SHARP_ENOUGH, Tolerance


def observe_reference(trial: Trial, folder: Path) -> Referenced:
    job: Job = trial.job.open()
    configure_checking(job.config)
    dtype, notes = job.config.dtype, []
    plain = Variant(dtype)
    variants = Variants(plain, plain, plain) if task_of(job.config).exact else Variants.of(dtype, trial.budget.widest)
    reference = Reference(variants, {})
    try:
        _observe(job, reference, plain, trial, folder)
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, KeyError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unsupported(f"The plain transformers model itself cannot do this job in {dtype} ({cause}).") from error
    if variants.truth != plain and not _works(job, reference, variants.truth, trial, folder):
        notes.append(f"The plain model fails or overflows in {variants.truth.dtype}, so rounding is judged in {dtype}.")
        # The plain model is now the truth, and runs again in that role.
        reference = Reference(Variants.of(dtype, dtype), {})
    for variant in reference.variants:
        if variant not in reference.observations:
            _observe(job, reference, variant, trial, folder)
    values = reference.observations[plain].values
    reference.peak_bytes = memory.peak_bytes(torch.device(trial.budget.device))
    return Referenced(Sealed(reference), values, reference.has_relu_flips, notes, _needs_modules(job, reference))


def _needs_modules(job: Job, reference: Reference) -> bool:
    """Whether the outputs are too noisy to show a small fault in one module. In 16 bits they always are."""
    truth, noise_run = (
        reference.observations[each] for each in (reference.variants.truth, reference.variants.noise_run)
    )
    name = next((name for name in truth.stored if name.startswith("logits")), None)
    if job.is_coarse or name is None or noise_run.stored[name].shape != truth.stored[name].shape:
        return job.is_coarse
    true, noisy = (each.reader(name).rows(slice(0, 4)) for each in (truth, noise_run))
    with contextlib.suppress(Unsupported):
        return distance_between(noisy, true, noisy, Tolerance.of(job.rounding)).resolution > SHARP_ENOUGH
    return False


def _observe(job: Job, reference: Reference, variant: Variant, trial: Trial, folder: Path) -> None:
    progress.report(f"running the plain model in {variant.dtype}")
    shutil.rmtree(folder / str(variant), ignore_errors=True)
    plain = reference.observations.get(reference.variants.plain)
    task, is_truth = task_of(job.config), variant == reference.variants.truth
    runner = plain_runner(job, variant, trial.budget, is_truth=is_truth)
    if runner.parts.size and job.trains and is_truth:
        runner.set_training(True)
        limit = Tolerance.of(torch.float32).limit(1e-6)
        runner.parts.prove(lambda rows: float(runner.forward(rows, gather=True).loss), job.workload.batches[0], limit)
    run = Run(
        job,
        runner,
        Observation(folder / str(variant)),
        is_reference=True,
        reference_values=plain.values if plain else None,
    )
    usage: Any = unread_parameters(runner.model) if is_truth and not task.exact else contextlib.nullcontext([])
    with relu_flips_for(job, reference.variants, variant) as flips, usage as unread:
        task.observe(run)
    reference.never_ran = unread if is_truth else reference.never_ran
    if isinstance(flips, ReluFlips):
        # The reference of a fine-tuning run takes no steps. In so long a run, any ReLU will flip sooner or later.
        reference.has_relu_flips |= flips.has_relu if job.config.is_finetune else flips.found
    reference.observations[variant] = run.observation
    if trial.is_measured and job.config.measure.repeats and not job.config.is_finetune:
        run.observation.flush()


def _works(job: Job, reference: Reference, variant: Variant, trial: Trial, folder: Path) -> bool:
    """Observe a variant, and say whether it ran without an error or NaN. Some models do not survive float64."""
    try:
        _observe(job, reference, variant, trial, folder)
    except (RuntimeError, ValueError, TypeError):
        return False
    observation = reference.observations[variant]
    outputs = [observation.reader(name) for name in observation.stored if not name.startswith(("grad.", "buffer."))]
    return not any(each.rows(rows).isnan().any() for each in outputs for rows in each.spans())
