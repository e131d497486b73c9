"""Phase 5: compare what the ranks observed with the reference, in a process that no patch or backend has touched."""

import dataclasses
import functools
import shutil
from collections.abc import Callable

import torch

from parallelx.compiling.closeness import check_closeness
from parallelx.compiling.record import check_compiled
from parallelx.jobs.components import configure_checking, task_of
from parallelx.jobs.handoff import Judged, Located, Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.measurement import Measurement
from parallelx.jobs.phases.rank import RankReport
from parallelx.jobs.phases.summary import add_measurements, add_outputs
from parallelx.jobs.verdict.budget import ReferenceBudget
from parallelx.jobs.verdict.plain import ObservedReference, PlainRunner, job_reference
from parallelx.jobs.verdict.sharding import check_sharding
from parallelx.measure import memory
from parallelx.result import Result
from parallelx.tasks.base import Run
from parallelx.utils import progress
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.findings import Diverged, Findings
from parallelx.verdict.judge import Judge, run_judge
from parallelx.verdict.record.step import LOSS, NORM, TRAINED, section_of
from parallelx.verdict.reference.model import Precision
from parallelx.verify.locate import ModuleOutput, error_by_module, likeness_at, tracing
from parallelx.verify.observation import Observation
from parallelx.verify.pieces import join_recordings
from parallelx.verify.record import CUT_SHORT, Recording
from parallelx.verify.replicas import check_replicas

# The checks of a whole step's replay.
STEP_CHECKS = ("gradients", NORM, LOSS)


def judge(
    trial: Trial, referenced: Referenced | None, sealed: list[Sealed[RankReport]], timed: Sealed[Measurement] | None
) -> Judged:
    job: Job = trial.job.open()
    configure_checking(job.config)
    task, reports = task_of(job.config), [report.open() for report in sealed]
    result = Result("error", notes=reports[0].notes)
    compilations = [report.compilation for report in reports if report.compilation]
    # Even with verify=false: a time that was not the compiled code's must not be shown as one.
    compiled = [check_compiled(compilations)] if compilations else []
    if trial.is_measured:
        add_measurements(result, job, reports, timed.open() if timed else None)
        add_outputs(result, job, reports, referenced.reference_values if referenced else None)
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
    # Each of an engine's own checks stands for the rank on which it went worst.
    own = zip(*(report.checks for report in reports), strict=True)
    result.checks += [min(checks, key=lambda check: check.passed) for checks in own] + compiled
    result.notes += referenced.notes
    if trial.is_measured:
        result.notes += findings.notes + findings.coverage.notes()
    runs = (observed.plain, observed.truth, observed.noise_run)
    folders = {job.scratch / "ours", *(run.folder for run in runs if run.folder)}
    peak_bytes = max(observed.peak_bytes, memory.peak_bytes(torch.device(trial.budget.device)))
    result.metrics["verdict_peak_memory_bytes"] = peak_bytes
    result.metrics["verdict_temporary_bytes"] = sum(file.stat().st_size for each in folders for file in each.rglob("*"))
    # The next trial needs the room.
    shutil.rmtree(job.scratch / "ours" / trial.label, ignore_errors=True)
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
        findings.add(check_sharding(job, job.model.meta_model(), [report.holdings for report in reports]), step)
    return findings


def locate(trial: Trial, referenced: Referenced, traces: list[Sealed[list[ModuleOutput]]]) -> Located:
    job: Job = trial.job.open()
    configure_checking(job.config)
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
    return Located(layers, first, likeness_at(first.name, actual, truth, reference.factors) if first else None)
