"""What the judge's sidecar does: replays a window of steps on the plain model, and checks the saved model.

It is forked before the ranks build their model, so no patch has touched it. Each request runs in a fork of its own,
which gives all its memory back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint.files import MODEL
from parallelx.checkpoint.shards import open_tensors
from parallelx.errors import NoReference, Unsupported
from parallelx.jobs.components import configure_checking
from parallelx.jobs.finetune.window import EVALUATED_LOSS, LAST_OPTIMIZER, Window
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.judge import evidence_of
from parallelx.jobs.verdict.budget import FLOAT64_OVERFLOWS
from parallelx.jobs.verdict.saved import Checksums, check_saved
from parallelx.jobs.verdict.sharding import check_sharding
from parallelx.jobs.verdict.variants import Reference, Variants
from parallelx.ranks.failures import WorkerOutOfMemory
from parallelx.ranks.sidecar import Sidecar
from parallelx.result import Check, Coverage, LayerError
from parallelx.tasks.forward import record_forward
from parallelx.tasks.train import in_training, update_rule
from parallelx.training.optimizer import learning_rates
from parallelx.verify.compare import Evidence
from parallelx.verify.history import History
from parallelx.verify.observation import Observation
from parallelx.verify.outputs import FORWARD, check_outputs
from parallelx.verify.relu_flips import LOOSE_GRADIENTS
from parallelx.verify.replicas import check_replicas
from parallelx.verify.steps import overflows
from parallelx.verify.tolerance import SHARP_ENOUGH, keeping_failures, verdict_on, worst_of
from parallelx.verify.training import LOSS, NORM, TrainingJudge
from parallelx.verify.updates import check_moments


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    notes: list[str] = field(default_factory=list)
    # Why there are no checks, or why they stopped short.
    trouble: str | None = None
    # The trouble is that the plain model's values were not finite.
    has_overflowed: bool = False


def answer(trial: Trial, referenced: Referenced, requests: Iterator[tuple[Callable, Any]]) -> Iterator[Any]:
    """Serve rank 0's requests, each a function of this module and its last argument. An error is yielded too."""
    for function, argument in requests:
        while True:
            fork = Sidecar("the replay", lambda _: iter([function(trial, referenced, argument)]))  # noqa: B023
            try:
                outcome = fork.receive()
            except Exception as error:
                outcome = error
            finally:
                fork.close()
            frugal = [budget for budget in trial.fallbacks if budget.widest == trial.budget.widest]
            if not (isinstance(outcome, WorkerOutOfMemory) and frugal):
                break
            trial.budget, *trial.fallbacks = frugal
        yield outcome


def judge_window(trial: Trial, referenced: Referenced, window: Window) -> Findings:
    """Replay the window's steps. If a float32 run's truth overflows in float64, they are judged in float32 alone."""
    job, reference = _open(trial), referenced.reference.open()
    findings = _replay_window(trial, job, reference, window)
    if findings.has_overflowed and not job.is_coarse and reference.variants.truth != reference.variants.plain:
        reference.variants = Variants.of("float32", "float32")
        findings = _replay_window(trial, job, reference, window)
        findings.notes.append(FLOAT64_OVERFLOWS)
    return findings


def judge_saved(trial: Trial, _: Referenced, verified: Checksums) -> Findings:
    return Findings([check_saved(_open(trial), verified)])


def _replay_window(trial: Trial, job: Job, reference: Reference, window: Window) -> Findings:
    ours, steps = window.ranks[0].observation, window.steps
    # What the reference observed is of no use here: it took no steps, and its outputs are those of other weights.
    reference.observations = {variant: Observation(None) for variant in reference.variants}
    evidence = evidence_of(trial, job, reference, ours, [rank.recording for rank in window.ranks], window.folder)
    history, findings = window.history(job, ours), Findings([], evidence.layers, evidence.coverage, evidence.notes)
    rule = update_rule(job)
    rates = learning_rates(job.config.task, rule.settings["lr"], job.workload.total_steps)
    shapes = None if history.schedule.may_sample else _shapes(job)
    rule = dataclasses.replace(rule, schedule=rates, shapes=shapes)
    judge = TrainingJudge(evidence, history, window.batches, rule, window.loss_scale)
    last = steps[-1]
    is_lost = not math.isfinite(ours.values[LOSS][-1]) or (
        window.loss_scale == 1 and not math.isfinite(ours.values[NORM][-1])
    )
    if is_lost and overflows(evidence.replayer, window.batches[last], judge.trajectory.after(last - 1), 1.0):
        findings.trouble = "The plain model's is not either, from the same weights. Try a lower task.lr or a warm-up."
        return findings
    checks = findings.checks
    try:
        with keeping_failures(checks):
            checks += [_check_restored(window.restored_from, history, steps[0] - 1)] if window.restored_from else []
            _check_steps(job, window, evidence, judge, checks)
    except Unsupported as error:
        findings.trouble, findings.has_overflowed = str(error), isinstance(error, NoReference)
    checks += [worst_of(evidence.replayer.routing)] if evidence.replayer.routing else []
    if evidence.replayer.has_relu_flips:
        findings.notes.append(LOOSE_GRADIENTS)
    if len(window.ranks) > 1:
        checks.append(check_replicas([rank.observation for rank in window.ranks], job.config.parallel.tensor))
        workload = dataclasses.replace(job.workload, batches=list(window.batches.values()))
        holdings = [rank.holdings for rank in window.ranks]
        checks.append(check_sharding(dataclasses.replace(job, workload=workload), job.model.meta_model(), holdings))
    for check in checks:
        if not check.passed and "step " not in f"{check.where} {check.detail}":
            check.detail = f"in step {last if check.name == 'replicas' else steps[0]}, {check.detail or 'it differs'}"
    return findings


def _check_steps(job: Job, window: Window, evidence: Evidence, judge: TrainingJudge, checks: list[Check]) -> None:
    first, ours = window.steps[0], evidence.ours
    batch = window.batches[first]
    observe = in_training(functools.partial(record_forward, batch=batch))
    forward = evidence.replayed(observe, FORWARD, batch, judge.trajectory.after(first - 1))
    outputs = check_outputs(forward, batch, job.model.config)
    is_sharp = not job.is_coarse and (evidence.coverage.smallest_fault.get("outputs") or math.inf) <= SHARP_ENOUGH
    judge.needs_modules = first == 1 or not (is_sharp and all(check.passed for check in outputs))
    at = len(checks)
    checks += outputs
    checks += judge.checks()
    checks[at] = evidence.with_modules(checks[at], judge.modules.forward)
    if not all(check.passed for check in checks):
        return
    # A fault in the moments that an update leaves would show only in the next one.
    if wrong := check_moments(ours.values[LAST_OPTIMIZER], judge.trajectory.final_state):
        detail = f"after step {window.steps[-1]}, it is not what the gradients lead to"
        checks.append(Check("optimizer state", False, None, None, wrong, detail))
    if EVALUATED_LOSS in ours.values and (limit := evidence.coverage.smallest_fault.get(LOSS)):
        loss = ours.values[LOSS][0]
        error = abs(ours.values[EVALUATED_LOSS] - loss) / max(abs(loss), min(ours.values[NORM][0], 1.0), 1e-3)
        # Each of the two may be off by the limit.
        checks.append(verdict_on("evaluation loss", error, 2 * limit, f"step {first}"))


def _check_restored(checkpoint: Path, history: History, step: int) -> Check:
    """Check that the ranks held the checkpoint's weights and moments, since the replay starts from theirs."""
    stored = open_tensors(checkpoint, MODEL)
    wrong = [
        name for name, read in history.weights(step).items() if name in stored and not stored.read(name).equal(read())
    ]
    wrong += filter(None, [check_moments(history.first_optimizer(), history.optimizer_in(checkpoint))])
    return Check("restored state", not wrong, len(wrong), 0, next(iter(wrong), None))


def _shapes(job: Job) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in job.model.meta_model().named_parameters()}


def _open(trial: Trial) -> Job:
    job: Job = trial.job.open()
    configure_checking(job.config)
    return job
