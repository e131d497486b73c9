"""What the judge's sidecar does: replays a window of steps on the plain model, and checks the saved model.

It is forked before the ranks build their model, so no patch has touched it. Each request runs in a fork of its own,
which gives all its memory back.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.jobs.components import configure_checking
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.verdict.plain import ObservedReference, job_reference
from parallelx.jobs.verdict.saved import Checksums, check_saved
from parallelx.jobs.verdict.sharding import Holdings, check_sharding
from parallelx.ranks.failures import WorkerOutOfMemory
from parallelx.ranks.sidecar import Sidecar
from parallelx.tasks.steps import STEPS, RecordedSteps, judge_steps
from parallelx.verdict.findings import Diverged, Findings
from parallelx.verdict.judge import Judge, run_judge
from parallelx.verify.observation import Observation
from parallelx.verify.pieces import join_recordings
from parallelx.verify.record import Recording
from parallelx.verify.relu_flips import LOOSE_GRADIENTS
from parallelx.verify.replicas import check_replicas


@dataclass
class RankWindow:
    """One rank's record of a window: a few consecutive steps that are verified together."""

    folder: Path
    observation: Observation
    recording: Recording
    holdings: Holdings


def serve(trial: Trial, referenced: Referenced, requests: Iterator[tuple[Callable, Any]]) -> Iterator[Any]:
    """Answer rank 0's requests, each a function of this module and its last argument. An error is yielded too."""
    trial.keep_dtype()
    for function, argument in requests:
        outcome = _call_in_fork(function, trial, referenced, argument)
        while isinstance(outcome, WorkerOutOfMemory) and trial.fallbacks:
            trial.budget = trial.fallbacks.pop(0)
            outcome = _call_in_fork(function, trial, referenced, argument)
        yield outcome


def judge_window(trial: Trial, referenced: Referenced, ranks: list[RankWindow]) -> Findings:
    job, first = _open(trial), ranks[0]
    observed: ObservedReference = referenced.reference.open()
    traces = join_recordings([rank.recording for rank in ranks])

    def work(judge: Judge) -> None:
        judge.replayer.has_relu_flips, judge.replayer.never_ran = observed.has_relu_flips, observed.never_ran
        judge_steps(judge, job, first.observation, traces)

    findings = run_judge(job_reference(job, trial.budget, first.folder, is_narrowed=observed.is_narrowed), work)
    if findings.has_relu_flips:
        findings.note(LOOSE_GRADIENTS)
    if len(ranks) > 1 and not isinstance(findings.undecided, Diverged):
        recorded: RecordedSteps = first.observation.values[STEPS]
        steps = recorded.schedule.steps
        findings.add(check_replicas([rank.observation for rank in ranks], job.config.parallel.tensor), steps[-1])
        job.workload = dataclasses.replace(job.workload, batches=list(recorded.batches.values()))
        findings.add(check_sharding(job, job.model.meta_model(), [rank.holdings for rank in ranks]), steps[0])
    return findings


def judge_saved(trial: Trial, _: Referenced, verified: Checksums) -> Findings:
    return Findings([check_saved(_open(trial), verified)])


def _call_in_fork(function: Callable, *arguments: Any) -> Any:
    fork = Sidecar("the replay", lambda _: iter([function(*arguments)]))
    try:
        return fork.receive()
    except Exception as error:
        return error
    finally:
        fork.close()


def _open(trial: Trial) -> Job:
    job: Job = trial.job.open()
    configure_checking(job.config)
    return job
