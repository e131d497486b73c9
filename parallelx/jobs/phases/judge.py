"""Phase 5: compare what the ranks observed with the reference, in a process that no patch or backend has touched."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from parallelx.compiling.closeness import check_closeness
from parallelx.compiling.record import check_compiled, compile_metrics
from parallelx.data.batch import batch_tokens, place
from parallelx.jobs.components import configure_checking, task_of
from parallelx.jobs.handoff import Judged, Located, Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.measurement import Measurement, metrics_of
from parallelx.jobs.phases.rank import RankReport
from parallelx.jobs.verdict.plain import PlainRunner
from parallelx.jobs.verdict.sharding import check_sharding
from parallelx.jobs.verdict.variants import Reference, plain_runner
from parallelx.measure import memory
from parallelx.measure.timing import slowest
from parallelx.parallel.expert import imbalance
from parallelx.profiling.breakdown import profile_of
from parallelx.profiling.timeline import write_timeline
from parallelx.result import DISTURBED, TIMELINE_NAME, Coverage, TrainStep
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
    baseline = timed.open() if timed else None
    configure_checking(job.config)
    task, reports = task_of(job.config), [report.open() for report in sealed]
    ours, judged = reports[0].observation, Judged(notes=reports[0].notes)
    compilations = [report.compilation for report in reports if report.compilation]
    # Even with verify=false: a time that was not the compiled code's must not be shown as one.
    compiled = [check_compiled(compilations)] if compilations else []
    if trial.is_measured:
        ranks = [report.measurement for report in reports]
        judged.metrics = metrics_of(ranks, baseline)
        if all(rank.has_own_hardware for rank in ranks) and any(rank.was_disturbed for rank in ranks):
            judged.notes.append(f"{DISTURBED}, so the timing is not valid.")
        elif judged.metrics["timing_valid"] and baseline and baseline.was_disturbed:
            judged.notes.append("Other programs took the cores from the plain model, so no speed-up is claimed.")
        judged.kernels = reports[0].kernels
        if traces := [report.trace for report in reports if report.trace]:
            judged.profile = profile_of(traces)
            write_timeline(traces, job.folder / TIMELINE_NAME)
        if compilations:
            judged.metrics |= compile_metrics(compilations)
            judged.notes += compilations[0].notes
        judged.ranks = [report.usage for report in reports]
        judged.output = task.output(job, ours)
        if load := reports[0].expert_load:
            judged.output["expert_load"], judged.metrics["expert_imbalance"] = load, imbalance(load)
        judged.steps = _training_steps(job, reports, referenced.reference_values if referenced else None)
        if job.config.save_tensors:
            _save_tensors(job, ours)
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
    """`folder` takes the replays' own files."""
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


def _training_steps(job: Job, reports: list[RankReport], plain: dict[str, Any] | None) -> list[TrainStep]:
    values, workload = reports[0].observation.values, job.workload
    if "loss" not in values:
        return []
    seconds = slowest([report.observation.values["seconds"] for report in reports])
    steps = []
    for offset, index in enumerate(range(workload.steps_done, len(workload.batches))):
        tokens = batch_tokens(workload.batches[index])
        step = TrainStep(
            index + 1, values["loss"][offset], values["gradient norm"][offset], tokens / seconds[offset] or None
        )
        if plain and "loss" in plain:
            step.reference_loss, step.reference_grad_norm = plain["loss"][index], plain["gradient norm"][index]
            step.reference_tokens_per_second = tokens / plain["seconds"][index] or None
        steps.append(step)
    return steps


def _save_tensors(job: Job, ours: Observation) -> None:
    workload = job.workload
    batch = workload.batches[workload.steps_done] if workload.batches else workload.example
    saved = {
        f"input.{name}": value.clone() for name, value in place(batch, torch.device("cpu"), job.weight_dtype).items()
    }
    saved |= {name: ours[name] for name in ours.stored if name == "logits" or name.startswith("grad.")}
    save_file({name: value.contiguous() for name, value in saved.items()}, job.folder / "tensors.safetensors")
