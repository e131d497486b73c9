"""Phase 5: compare what the ranks observed with the reference, in a process that no patch or backend has touched."""

import dataclasses
import shutil
from pathlib import Path

import torch

from parallelx.compiling.closeness import check_closeness
from parallelx.compiling.record import check_compiled
from parallelx.jobs.components import configure_checking, task_of
from parallelx.jobs.handoff import Judged, Located, Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.measurement import Measurement
from parallelx.jobs.phases.rank import RankReport
from parallelx.jobs.phases.summary import add_measurements, add_outputs
from parallelx.jobs.verdict.plain import PlainRunner
from parallelx.jobs.verdict.sharding import check_sharding
from parallelx.jobs.verdict.variants import Reference, plain_runner
from parallelx.measure import memory
from parallelx.result import Coverage
from parallelx.tasks.base import Run
from parallelx.utils import progress
from parallelx.verify.compare import Evidence
from parallelx.verify.locate import ModuleOutput, error_by_module, likeness_at, tracing
from parallelx.verify.observation import Observation
from parallelx.verify.pieces import join_recordings
from parallelx.verify.record import MOST_RECORDED_BYTES, Recording
from parallelx.verify.replay import Replayer
from parallelx.verify.replicas import check_replicas
from parallelx.verify.tolerance import Tolerance, worst_of

# Two copies of a model with fewer parameters than this take no room worth counting.
_SMALL_MODEL = 2**24


def judge(
    trial: Trial, referenced: Referenced | None, sealed: list[Sealed[RankReport]], timed: Sealed[Measurement] | None
) -> Judged:
    job: Job = trial.job.open()
    configure_checking(job.config)
    task, reports = task_of(job.config), [report.open() for report in sealed]
    ours, judged = reports[0].observation, Judged(notes=reports[0].notes)
    compilations = [report.compilation for report in reports if report.compilation]
    # Even with verify=false: a time that was not the compiled code's must not be shown as one.
    compiled = [check_compiled(compilations)] if compilations else []
    if trial.is_measured:
        add_measurements(judged, job, reports, timed.open() if timed else None)
        add_outputs(judged, job, reports, referenced.reference_values if referenced else None)
    if referenced is None:
        judged.checks = [check for check in compiled if not check.passed]
        return judged

    progress.report("comparing")
    reference: Reference = referenced.reference.open()
    recordings = [report.recording for report in reports if report.recording]
    evidence = evidence_of(trial, job, reference, ours, recordings, job.scratch / "ours" / trial.label)
    judged.checks = task.check(job, evidence)
    if not judged.checks:
        raise RuntimeError(f"{type(task).__name__}.check made no check, so nothing was proved.")
    judged.checks += [worst_of(evidence.replayer.routing)] if evidence.replayer.routing else []
    judged.layers, judged.coverage = evidence.layers, evidence.coverage
    judged.is_coarse = evidence.replayer.has_relu_flips
    if trial.is_measured:
        judged.notes += evidence.notes + evidence.coverage.notes()
    if len(reports) > 1:
        judged.checks.append(check_replicas([report.observation for report in reports], job.config.parallel.tensor))
        judged.checks.append(check_sharding(job, job.model.meta_model(), [report.holdings for report in reports]))
    if trial.is_measured and (tolerance := job.config.compile.closeness):
        judged.checks.append(check_closeness(job, evidence, tolerance))
    # Each of an engine's own checks stands for the rank on which it went worst.
    own = zip(*(report.checks for report in reports), strict=True)
    judged.checks += [min(checks, key=lambda check: check.passed) for checks in own]
    judged.checks += compiled
    judged.unlocated = [check.name for check in judged.checks if not check.passed and check.where in evidence.truth]
    folders = [job.scratch / "ours", *(each.folder for each in reference.observations.values() if each.folder)]
    judged.temporary_bytes = sum(path.stat().st_size for folder in folders for path in folder.rglob("*"))
    judged.peak_bytes = max(reference.peak_bytes, memory.peak_bytes(torch.device(trial.budget.device)))
    # The next trial needs the room.
    shutil.rmtree(job.scratch / "ours" / trial.label, ignore_errors=True)
    return judged


def evidence_of(
    trial: Trial, job: Job, reference: Reference, ours: Observation, recordings: list[Recording], folder: Path
) -> Evidence:
    """Put what the ranks observed beside the reference, ready for replays, whose own files go to `folder`."""
    variants, observations = reference.variants, reference.observations
    # Samples can be drawn again only on the kind of device that drew them.
    sampling = dataclasses.replace(trial.budget, device=job.device_type) if job.config.task.sample else trial.budget

    def build(is_truth: bool) -> PlainRunner:
        return plain_runner(job, variants.truth if is_truth else variants.noise_run, trial.budget, is_truth=is_truth)

    replayer = Replayer(
        build,
        Tolerance.of(job.rounding),
        join_recordings(recordings),
        folder,
        ranks=job.config.parallel.fault_factors,
        keeps_models=not trial.budget.is_streamed and (job.trains or job.parameters < _SMALL_MODEL),
        rounding=job.rounding if job.trains else None,
        has_relu_flips=reference.has_relu_flips,
    )
    evidence = Evidence(
        ours,
        plain=observations[variants.plain],
        truth=observations[variants.truth],
        noise_run=observations[variants.noise_run],
        dtype=job.rounding,
        plain_runner=lambda: plain_runner(job, variants.plain, sampling),
        replayer=replayer,
        coverage=Coverage(never_ran=reference.never_ran),
    )
    if any(recording.is_cut_short for recording in recordings):
        evidence.notes.append(
            f"A rank records at most {MOST_RECORDED_BYTES / 2**30:g} GiB, so the later modules were replayed together. "
            "A smaller batch has each one judged on its own."
        )
    return evidence


def locate(trial: Trial, referenced: Referenced, traces: list[Sealed[list[ModuleOutput]]]) -> Located:
    job: Job = trial.job.open()
    configure_checking(job.config)
    variants, calls = referenced.reference.open().variants, []
    for variant in (variants.truth, variants.noise_run):
        runner = plain_runner(job, variant, trial.budget)
        with tracing(runner.model, lambda _: True, job.plan) as trace:
            task_of(job.config).retrace(
                Run(job, runner, Observation(None), is_reference=True, reference_values=referenced.reference_values)
            )
        calls.append(trace)
        del runner
    ours = [call for trace in traces for call in trace.open()]
    layers = error_by_module(ours, calls[0], calls[1], Tolerance.of(job.rounding))
    first = next((layer for layer in layers if (layer.error or 0) > (layer.limit or 0)), None)
    return Located(
        layers, first, likeness_at(first.name, ours, calls[0], job.config.parallel.fault_factors) if first else None
    )
