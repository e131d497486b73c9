"""Phase 5: compare what the ranks observed with the reference, in a process that no patch or backend has touched."""

import dataclasses
import functools
import shutil
import statistics
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import save_file

from parallelx.backends.compiling.checks import check_closeness, check_compiled, compile_metrics
from parallelx.data.batch import batch_tokens, place
from parallelx.jobs.components import open_for_checking, task_of
from parallelx.jobs.handoff import Judged, Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.perf.profiler import profile_of, write_timeline
from parallelx.jobs.perf.timing import slowest
from parallelx.jobs.phases.rank import Measurement, RankReport, speed_metrics
from parallelx.jobs.phases.sharding import check_sharding
from parallelx.parallel.expert import imbalance
from parallelx.result import DISTURBED, LOCATED, TIMELINE_NAME, LayerError, Result, TrainStep
from parallelx.tasks.base import Run
from parallelx.tasks.plain import ObservedReference, PlainRunner, job_reference
from parallelx.utils import memory, progress
from parallelx.verdict.compare.locate import ModuleOutput, error_by_module, likeness_at, tracing
from parallelx.verdict.compare.replicas import check_replicas
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.findings import Diverged, Findings
from parallelx.verdict.judge import Judge, run_judge
from parallelx.verdict.record.micro_batches import join_recordings
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import CUT_SHORT, Recording
from parallelx.verdict.record.step import LOSS, NORM, TRAINED, section_of
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Precision

# The checks of a whole step's replay.
STEP_CHECKS = ("gradients", NORM, LOSS)


def add_ranks(result: Result, reports: list[RankReport]) -> None:
    """Add what each rank used, and whether their times can be trusted."""
    first = reports[0]
    result.ranks, result.kernels = [report.usage for report in reports], first.kernels
    is_timed = "step" in first.measurement.timings and all(report.has_own_hardware for report in reports)
    was_disturbed = any(report.measurement.was_disturbed for report in reports)
    result.metrics |= {"timing_valid": is_timed and not was_disturbed, "speedup": None}
    result.metrics["peak_memory_bytes"] = max(usage.peak_memory_bytes for usage in result.ranks)
    if is_timed and was_disturbed:
        result.notes.append(f"{DISTURBED}, so the timing is not valid.")
    if load := first.expert_load:
        result.output["expert_load"], result.metrics["expert_imbalance"] = load, imbalance(load)


def _add_measurements(result: Result, job: Job, reports: list[RankReport], baseline: Measurement | None) -> None:
    """Add the metrics and each rank's usage. A profiled job also gets its timeline written."""
    add_ranks(result, reports)
    is_valid = result.metrics["timing_valid"]
    result.metrics |= speed_metrics([report.measurement for report in reports], baseline, is_valid=is_valid)
    if is_valid and baseline and baseline.was_disturbed:
        result.notes.append("Other programs took the cores while one device was timed, so there is no speed-up.")
    if traces := [report.trace for report in reports if report.trace]:
        result.profile = profile_of(traces)
        write_timeline(traces, job.folder / TIMELINE_NAME)
    if compilations := [report.compilation for report in reports if report.compilation]:
        result.metrics |= compile_metrics(compilations)
        result.notes += compilations[0].notes


def _training_steps(
    job: Job, reports: list[RankReport], plain: dict[str, Any], baseline: Measurement | None
) -> list[TrainStep]:
    values, workload = reports[0].observation.values, job.workload
    if LOSS not in values:
        return []
    seconds = slowest([report.observation.values["seconds"] for report in reports])
    steps = []
    for offset, index in enumerate(range(workload.steps_done, len(workload.batches))):
        tokens = batch_tokens(workload.batches[index])
        step = TrainStep(index + 1, values[LOSS][offset], values[NORM][offset], tokens / seconds[offset] or None)
        if LOSS in plain:
            step.reference_loss, step.reference_grad_norm = plain[LOSS][index], plain[NORM][index]
        if baseline and "step" in baseline.timings:
            step.reference_tokens_per_second = tokens / statistics.median(baseline.timings["step"].repeats) or None
        steps.append(step)
    return steps


def _save_tensors(job: Job, actual: Observation) -> None:
    workload = job.workload
    batch = workload.batches[workload.steps_done] if workload.batches else workload.example
    inputs = place(batch, torch.device("cpu"), job.weight_dtype)
    saved = {f"input.{name}": value.clone() for name, value in inputs.items()}
    saved |= {name: actual[name] for name in actual.stored if name == "logits" or name.startswith("grad.")}
    save_file({name: value.contiguous() for name, value in saved.items()}, job.folder / "tensors.safetensors")


def judge(
    trial: Trial, referenced: Referenced | None, sealed: list[Sealed[RankReport]], timed: Sealed[Measurement] | None
) -> Judged:
    job = open_for_checking(trial)
    task, reports = task_of(job.config), [report.open() for report in sealed]
    result = Result("error", notes=reports[0].notes)
    compilations = [report.compilation for report in reports if report.compilation]
    # Even with verify=false: a time that was not the compiled code's must not be shown as one.
    compiled = [check_compiled(compilations)] if compilations else []
    if trial.is_measured:
        baseline = timed.open() if timed else None
        _add_measurements(result, job, reports, baseline)
        result.output |= task.output(job, reports[0].observation)
        result.steps = _training_steps(job, reports, referenced.reference_values if referenced else {}, baseline)
        if job.config.save_tensors:
            _save_tensors(job, reports[0].observation)
    if referenced is None:
        result.checks = [check for check in compiled if not check.passed]
        return Judged(result)

    def check_task(evidence: Evidence) -> None:
        findings = evidence.judge.findings
        if not (checks := task.check(job, evidence)):
            raise RuntimeError(f"{type(task).__name__}.check made no check, so nothing was proved.")
        findings.comparisons[:0] = checks
        findings.comparisons += evidence.judge.replayer.take_routing()
        if trial.is_measured and (tolerance := job.config.compile.closeness):
            findings.add(check_closeness(job, evidence, tolerance))

    progress.report("comparing")
    observed: ObservedReference = referenced.reference.open()
    findings = judge_ranks(job, trial.budget, observed, reports, check_task)
    if findings.undecided:
        raise findings.undecided
    result.checks, result.layers, result.coverage = findings.checks, findings.layers, findings.coverage
    for step in result.steps:
        if step.reference_loss is None and step.step in findings.plain_steps:
            step.reference_loss, step.reference_grad_norm = findings.plain_steps[step.step]
    # Each of an engine's own checks stands for the rank on which it went worst.
    own = zip(*(report.checks for report in reports), strict=True)
    result.checks += [min(checks, key=lambda check: check.passed) for checks in own] + compiled
    result.notes += referenced.notes
    if trial.is_measured:
        result.notes += findings.notes + findings.coverage.notes()
    runs = (observed.plain, observed.truth, observed.noise_run)
    folders = {job.scratch / "actual", *(run.folder for run in runs if run.folder)}
    peak_bytes = max(observed.peak_bytes, memory.peak_bytes(torch.device(trial.budget.device)))
    result.metrics["verdict_peak_memory_bytes"] = peak_bytes
    result.metrics["verdict_temporary_bytes"] = sum(file.stat().st_size for each in folders for file in each.rglob("*"))
    # The next trial needs the room.
    shutil.rmtree(job.scratch / "actual" / trial.label, ignore_errors=True)
    return Judged(result, findings.has_relu_flips, _untraced_step(findings, reports[0].recording))


def _untraced_step(findings: Findings, recording: Recording | None) -> int | None:
    open_checks = [check for check in findings.checks if not check.passed]
    # What flipped ReLUs leave undecided, the next trial decides.
    if not open_checks and not findings.has_relu_flips:
        open_checks = [check for check in findings.checks if not check.decided]
    first = next(iter(open_checks), None)
    if not (first and first.step and recording and (first.where_kind == "output" or first.name in STEP_CHECKS)):
        return None
    calls = recording.calls.get(TRAINED if first.name == TRAINED else section_of(first.step), [])
    return None if any(call.modules for call in calls) else first.step


def judge_ranks(
    job: Job,
    budget: ReferenceBudget,
    observed: ObservedReference,
    reports: list[RankReport],
    check: Callable[[Evidence], object],
    step: int | None = None,
) -> Findings:
    """Let `check` judge rank 0's record, and then compare the other ranks with that one. `step` is their last."""
    actual = reports[0].observation
    recordings = [report.recording for report in reports if report.recording]
    traces = join_recordings(recordings)
    # Samples can be drawn again only on the kind of device that drew them.
    sampling = dataclasses.replace(budget, device=job.device_type) if job.config.task.sample else budget
    plain_runner = functools.partial(PlainRunner, job, Precision(), sampling)

    def work(judge: Judge) -> None:
        judge.replayer.has_relu_flips, judge.replayer.never_ran = observed.has_relu_flips, observed.never_ran
        check(Evidence(actual, observed.plain, observed.truth, observed.noise_run, plain_runner, judge, traces))

    assert actual.folder is not None
    findings = run_judge(job_reference(job, budget, actual.folder, is_narrowed=observed.is_narrowed), work)
    if any(recording.is_cut_short for recording in recordings):
        findings.note(CUT_SHORT)
    if len(reports) > 1 and not isinstance(findings.undecided, Diverged):
        findings.add(check_replicas([report.observation for report in reports], job.config.parallel.tensor), step)
        findings.add(check_sharding(job, reports), step)
    return findings


def locate(trial: Trial, referenced: Referenced, traces: list[Sealed]) -> tuple[str, str, list[LayerError]] | None:
    """The first module whose output is past its limit, how it differs, and the error of each module."""
    job = open_for_checking(trial)
    observed: ObservedReference = referenced.reference.open()
    reference = job_reference(job, trial.budget, job.scratch, is_narrowed=observed.is_narrowed)

    def trace(is_truth: bool) -> list[ModuleOutput]:
        runner = PlainRunner(job, reference.precision(is_truth), trial.budget)
        run = Run(job, runner, Observation(None), is_reference=True, reference_values=referenced.reference_values)
        with tracing(runner.model, lambda _: True, job.plan) as outputs:
            task_of(job.config).retrace(run)
        return outputs

    actual, truth = [output for rank in traces for output in rank.open()], trace(is_truth=True)
    layers = error_by_module(actual, truth, trace(is_truth=False), reference.tolerance)
    first = next((layer for layer in layers if (layer.error or 0) > (layer.limit or 0)), None)
    if first is None:
        return None
    detail = f"{LOCATED}, by {first.error:.2g} (tolerance {first.limit:.2g})"
    likeness = likeness_at(first.name, actual, truth, reference.factors)
    return first.name, f"{detail}; {likeness}" if likeness else detail, layers
