"""What the judge's sidecar does: replays a window of steps on the plain model, and checks the saved model.

It is forked before the ranks build their model, so no patch has touched it. Each request runs in a fork of its own,
which gives all its memory back.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from parallelx.jobs.components import configure_checking
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.judge import STEP_CHECKS, judge_ranks
from parallelx.jobs.phases.rank import RankReport
from parallelx.jobs.ranks.sidecar import Sidecar
from parallelx.tasks.saved import Checksums, check_saved
from parallelx.tasks.steps import STEPS, RecordedSteps, judge_steps
from parallelx.verdict.findings import Findings
from parallelx.verdict.reference.relu_flips import LOOSE_GRADIENTS


def serve(trial: Trial, referenced: Referenced, requests: Iterator[tuple[Callable, Any]]) -> Iterator[Any]:
    """Answer rank 0's requests, each a function of this module and its last argument. An error is yielded too."""
    for function, argument in requests:
        try:
            outcome = trial.with_fallbacks(functools.partial(_call_in_fork, function, trial, referenced, argument), [])
        except Exception as error:
            outcome = error
        yield outcome


def judge_window(trial: Trial, referenced: Referenced, reports: list[RankReport]) -> Findings:
    job = _open(trial)
    recorded: RecordedSteps = reports[0].observation.values[STEPS]
    job.workload.batches = list(recorded.batches.values())
    work = functools.partial(judge_steps, job)
    findings = judge_ranks(job, trial.budget, referenced.reference.open(), reports, work, max(recorded.batches))
    if findings.has_relu_flips:
        findings.note(LOOSE_GRADIENTS)
        # What flipped ReLUs leave open, the wider trials have decided before the run.
        for check in findings.comparisons:
            check.decided |= check.name in STEP_CHECKS and job.config.dtype != "float64"
    return findings


def judge_saved(trial: Trial, _: Referenced, verified: Checksums) -> Findings:
    return Findings([check_saved(_open(trial), verified)])


def _call_in_fork(function: Callable, *arguments: Any) -> Any:
    fork = Sidecar("the replay", lambda _: iter([function(*arguments)]))
    try:
        return fork.receive()
    finally:
        fork.close()


def _open(trial: Trial) -> Job:
    job: Job = trial.job.open()
    configure_checking(job.config)
    return job
