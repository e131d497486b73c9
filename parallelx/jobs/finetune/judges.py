"""The judges of a fine-tuning run. Each rank forks one before it builds its model, so no patch has touched them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from parallelx.jobs.components import open_for_checking
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.phases.judge import STEP_CHECKS, judge_ranks
from parallelx.jobs.phases.rank import RankReport
from parallelx.jobs.ranks.sidecar import Sidecar
from parallelx.result import Check
from parallelx.tasks.plain import ObservedReference, job_reference
from parallelx.tasks.saved import Checksums, check_saved
from parallelx.tasks.steps import STEPS, RecordedSteps, judge_steps, training_record
from parallelx.utils import gpu, memory
from parallelx.verdict.findings import Findings
from parallelx.verdict.local import LocalReplay, replay_locally
from parallelx.verdict.record.micro_batches import join_recordings
from parallelx.verdict.reference.budget import best_of
from parallelx.verdict.reference.reference import StepWeights
from parallelx.verdict.reference.relu_flips import LOOSE_GRADIENTS
from parallelx.verdict.replay import Replayer


@dataclass
class Request:
    """Asks a judge to call one of this module's functions on its rank's device. The answer comes with notes."""

    function: Callable[..., Any]
    arguments: tuple
    device: torch.device
    # How many judges work at once on that device, and on its host.
    on_device: int = 1
    on_host: int = 1


def serve(trial: Trial, referenced: Referenced, requests: Iterator[Request]) -> Iterator[Any]:
    """Yield the answer to each request, or its error. Each runs in a fork of its own, which gives all memory back."""
    for request in requests:
        notes: list[str] = []
        try:
            answer, budget_notes = trial.with_fallbacks(functools.partial(_in_fork, request, trial, referenced), notes)
            yield answer, notes + budget_notes
        except Exception as error:
            yield error


def _in_fork(request: Request, trial: Trial, referenced: Referenced) -> Any:
    with contextlib.closing(Sidecar("the replay", lambda _: iter([_answer(request, trial, referenced)]))) as fork:
        return fork.receive()


def _answer(request: Request, trial: Trial, referenced: Referenced) -> tuple[Any, list[str]]:
    """The budget is chosen anew, for the memory as the ranks and the other judges leave it."""
    if gpu.is_gpu(request.device):
        torch.get_device_module(request.device).set_device(request.device)
    shares = {"on_device": request.on_device, "on_host": request.on_host}
    budgets = [dataclasses.replace(budget, **shares) for budget in trial.budgets or [trial.budget]]  # type: ignore[arg-type]
    budget = best_of(budgets, {device: memory.free_bytes(device) for device in (request.device.type, "cpu")})
    budget = budget or budgets[-1]
    notes = (
        [] if budget == trial.budget else [f"To fit in memory beside the ranks, the reference ran {budget.describe()}."]
    )
    return request.function(dataclasses.replace(trial, budget=budget), referenced, *request.arguments), notes


def replay_share(
    trial: Trial, referenced: Referenced, reports: list[RankReport], steps: list[int], judge: int, judges: int
) -> list[LocalReplay | None]:
    """Replay this judge's share of the rows of each of these steps."""
    job, observation = open_for_checking(trial), reports[0].observation
    observed: ObservedReference = referenced.reference.open()
    run = training_record(job, observation, join_recordings([each.recording for each in reports if each.recording]))
    assert observation.folder is not None
    reference = job_reference(job, trial.budget, observation.folder, is_narrowed=observed.is_narrowed)

    def replay(step: int) -> LocalReplay | None:
        weights = StepWeights(f"after step {step - 1}", run.history.weights(step - 1))
        return replay_locally(Replayer(reference), run.step(step, weights), judge, judges)

    return reference.run(lambda _: [replay(step) for step in steps])


def judge_window(trial: Trial, referenced: Referenced, reports: list[RankReport]) -> Findings:
    job = open_for_checking(trial)
    recorded: RecordedSteps = reports[0].observation.values[STEPS]
    work = functools.partial(judge_steps, job)
    findings = judge_ranks(job, trial.budget, referenced.reference.open(), reports, work, max(recorded.batches))
    if findings.has_relu_flips:
        findings.note(LOOSE_GRADIENTS)
        # What flipped ReLUs leave open, the wider trials have decided before the run.
        for check in findings.comparisons:
            check.decided |= check.name in STEP_CHECKS and job.config.dtype != "float64"
    return findings


def judge_saved(trial: Trial, _: Referenced, verified: Checksums, draft: Path) -> Check:
    return check_saved(open_for_checking(trial), verified, draft=draft)
