"""What only rank 0 can do, because the data, the judge and the run's folder are on its machine."""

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
from parallelx.jobs.components import task_of
from parallelx.jobs.finetune import first_rank, judging
from parallelx.jobs.finetune.journal import Start
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.sidecar import Sidecar
from parallelx.parallel.comm.group import Group
from parallelx.utils import stopping
from parallelx.verdict.findings import Findings

T = TypeVar("T")


class StopRequested(Exception):
    """A signal has asked the run to save and stop."""


# All ranks get these together and between steps, so the run can still be saved.
ORDERLY = (StopRequested, UserError, Unsupported, WorkerFailed, OSError)


def start_sidecars(trial: Trial, referenced: Referenced | None, start: Start) -> dict[str, Sidecar]:
    """Fork rank 0's processes for the training data, the evaluation data and the verdict."""
    sidecars = {
        "training": Sidecar("the data's reader", lambda _: first_rank.training_batches(trial.job, start)),
        "evaluation": Sidecar("the data's reader", lambda _: first_rank.evaluation_batches(trial.job)),
    }
    if referenced:
        sidecars["judge"] = Sidecar("the judge", functools.partial(judging.serve, trial, referenced))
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
        """The next value of the "training" or the "evaluation" data."""
        return self.call(lambda: self._sidecars[sidecar].receive(_raise_if_stopped))

    def judge(self, function: Callable[..., Findings], argument: Any) -> Findings:
        """Call a function of `judging` in a process that no patch has touched."""

        def ask() -> Findings:
            self._sidecars["judge"].send((function, argument))
            outcome = self._sidecars["judge"].receive(_raise_if_stopped)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        return self.call(ask)


def _raise_if_stopped() -> None:
    if stopping.is_requested():
        raise StopRequested


def training_batches(sealed: Sealed[Job], start: Start) -> Iterator[Drawn]:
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


def evaluation_batches(sealed: Sealed[Job]) -> Iterator[Drawn | DataPosition]:
    """Yield every evaluation batch and then the position at their end, again and again.

    They are encoded once, and kept on disk.
    """
    if not sealed.open().config.data.has_evaluation:
        return
    job, inputs = _open(sealed)
    (rows, length), data = task_of(job.config).shape(inputs), job.config.data
    # No more rows at once than a part of a training step has.
    stream = inputs.stream(-(-rows // job.config.task.accumulate), length, evaluation=True)
    batches, count = stream.once(data.eval_rows), 0
    with tempfile.TemporaryFile(dir=job.scratch) as kept:
        try:
            while True:
                yield (drawn := next(batches))
                pickle.dump(drawn, kept)
                count += 1
        except StopIteration as stop:
            end = stop.value
        while True:
            yield end
            kept.seek(0)
            yield from (pickle.load(kept) for _ in range(count))


def _open(sealed: Sealed[Job]) -> tuple[Job, Inputs]:
    torch.set_num_threads(1)
    job = sealed.open()
    return job, Inputs(job.model, job.model.base.meta_model(), job.config.data, job.config.task.prompts)
