"""What only rank 0 can do, because the data, the judge and the run's folder are on its machine."""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from parallelx.data.batch import batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.data.position import DataPosition
from parallelx.data.stream import DataChanged, Drawn
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.components import open_for_checking, task_of
from parallelx.jobs.finetune.journal import Start
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.phases.judge import STEP_CHECKS, judge_ranks
from parallelx.jobs.phases.rank import RankReport
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.sidecar import Sidecar
from parallelx.parallel.comm.group import Group
from parallelx.result import Check
from parallelx.tasks.saved import Checksums, check_saved
from parallelx.tasks.steps import STEPS, RecordedSteps, judge_steps
from parallelx.utils import stopping
from parallelx.verdict.findings import Findings
from parallelx.verdict.reference.relu_flips import LOOSE_GRADIENTS

T = TypeVar("T")


class StopRequested(Exception):
    """A signal has asked the run to save and stop."""


# All ranks get these together and between steps, so the run can still be saved.
ORDERLY = (StopRequested, UserError, Unsupported, WorkerFailed, OSError)


def start_sidecars(trial: Trial, referenced: Referenced | None, start: Start) -> dict[str, Sidecar]:
    """Fork rank 0's processes for the training data, the evaluation data and the verdict."""
    sidecars = {
        "training": Sidecar("the data's reader", lambda _: _training_batches(trial.job, start)),
        "evaluation": Sidecar("the data's reader", lambda _: _evaluation_batches(trial.job)),
    }
    if referenced:
        sidecars["judge"] = Sidecar("the judge", functools.partial(_serve, trial, referenced))
    return sidecars


class FirstRank:
    """All ranks call each method together. Rank 0 does the work, and each gets its value or its error."""

    def __init__(self, world: Group, sidecars: dict[str, Sidecar]) -> None:
        self._world, self._sidecars = world, sidecars

    def call(self, work: Callable[[], T]) -> T:
        value: Any = None
        if self._world.rank == 0:
            try:
                value = work()
            except ORDERLY as error:
                value = error
        value = self._world.broadcast_object(value)
        if isinstance(value, Exception):
            raise value
        return value

    def receive(self, sidecar: str) -> Any:
        return self.call(lambda: self._sidecars[sidecar].receive(_raise_if_stopped))

    def judge(self, function: Callable[..., T], argument: Any) -> T:
        """Call `judge_window` or `judge_saved` in a process that no patch has touched."""
        self.call(lambda: self._sidecars["judge"].send((function, argument)))
        return self.receive("judge")


def _raise_if_stopped() -> None:
    if stopping.is_requested():
        raise StopRequested


def _training_batches(sealed: Sealed[Job], start: Start) -> Iterator[Drawn]:
    """The training batches after the start's last step, without end."""
    position = DataPosition(**start.journal.position)
    job, inputs = _open(sealed)
    rows, length = task_of(job.config).shape(inputs)
    if job.config.data.name != "synthetic":
        stream = inputs.stream(rows, length)
        try:
            yield from stream.endless(position)
        except DataChanged as error:
            step = start.journal.step
            if not (start.is_chosen and (job.config.task.steps or 0) > step):
                raise UserError(
                    f"{error} Put them back. Or, in another hydra.run.dir, continue with the new rows: set "
                    f"task.resume={start.checkpoint}, and task.steps to more than the {step} that it has taken."
                ) from None
            note = f"The rows are not those of the checkpoint, so step {step + 1} began at their start."
            yield from (dataclasses.replace(drawn, note=note) for drawn in stream.endless(DataPosition()))
    for number in itertools.count(start.journal.step + 1):
        batch = inputs.batch_of_step(number, rows, length)
        yield Drawn(batch, batch_tokens(batch), position)


def _evaluation_batches(sealed: Sealed[Job]) -> Iterator[Drawn | DataPosition]:
    """Yield every evaluation batch and then the position at their end, again and again.

    They are encoded once, and kept on disk.
    """
    if not sealed.open().config.data.has_evaluation:
        return
    job, inputs = _open(sealed)
    (rows, length), data = task_of(job.config).shape(inputs), job.config.data
    # No more rows at once than a part of a training step has.
    stream = inputs.stream(-(-rows // job.config.task.accumulate), length, evaluation=True)

    def once() -> Iterator[Drawn | DataPosition]:
        end = yield from stream.once(data.eval_rows)
        yield end

    with tempfile.TemporaryFile(dir=job.scratch) as kept:
        for each in once():
            yield each
            pickle.dump(each, kept)
        while True:
            if not kept.peek():
                kept.seek(0)
            yield pickle.load(kept)


def _open(sealed: Sealed[Job]) -> tuple[Job, Inputs]:
    torch.set_num_threads(1)
    job = sealed.open()
    return job, Inputs(job.model, job.model.base.meta_model(), job.config.data, job.config.task.prompts)


def _serve(trial: Trial, referenced: Referenced, requests: Iterator[tuple[Callable, Any]]) -> Iterator[Any]:
    """Answer rank 0's requests, each a function and its last argument. An error is yielded too.

    This process is forked before the ranks build their model, so no patch has touched it. Each request runs in a fork
    of its own, which gives all its memory back.
    """
    for function, argument in requests:
        try:
            outcome = trial.with_fallbacks(functools.partial(_call_in_fork, function, trial, referenced, argument), [])
        except Exception as error:
            outcome = error
        yield outcome


def judge_window(trial: Trial, referenced: Referenced, reports: list[RankReport]) -> Findings:
    job = open_for_checking(trial)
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


def judge_saved(trial: Trial, _: Referenced, verified: Checksums) -> Check:
    return check_saved(open_for_checking(trial), verified)


def _call_in_fork(function: Callable, *arguments: Any) -> Any:
    with contextlib.closing(Sidecar("the replay", lambda _: iter([function(*arguments)]))) as fork:
        return fork.receive()
