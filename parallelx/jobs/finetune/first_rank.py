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
from parallelx.jobs.finetune.journal import Start
from parallelx.jobs.finetune.judges import Request, serve
from parallelx.jobs.handoff import Referenced, Sealed, Trial
from parallelx.jobs.job import Job
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.sidecar import Sidecar
from parallelx.parallel.comm.group import Group
from parallelx.utils import stopping

T = TypeVar("T")


class StopRequested(Exception):
    """A signal has asked the run to save and stop."""


# All ranks get these together and between steps, so the run can still be saved.
ORDERLY = (StopRequested, UserError, Unsupported, WorkerFailed, OSError)


def start_sidecars(rank: int, trial: Trial, referenced: Referenced | None, start: Start) -> dict[str, Sidecar]:
    """Fork a rank's judge, and rank 0's processes for the training data and the evaluation data."""
    sidecars = {}
    if rank == 0:
        sidecars["training"] = Sidecar("the data's reader", lambda _: _training_batches(trial.job, start))
        sidecars["evaluation"] = Sidecar("the data's reader", lambda _: _evaluation_batches(trial.job))
        if start.scores_in_advance:
            sidecars["all"] = Sidecar("the data's reader", lambda _: _all_batches(trial.job))
    if referenced:
        sidecars["judge"] = Sidecar("the verification", functools.partial(serve, trial, referenced))
    return sidecars


class FirstRank:
    """All ranks call each method together. Rank 0 does the work, and each gets its value or its error."""

    def __init__(self, world: Group, sidecars: dict[str, Sidecar]) -> None:
        self._world, self._sidecars = world, sidecars
        # Whether a signal cuts a verification short.
        self.stops_verifying = True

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

    def judge(self, request: Request | None) -> list[Any]:
        """Have the judge of each rank that has a request answer it. Returns those answers."""
        answers = []
        try:
            answers = [self._ask_judge(request)] if request else []
        except ORDERLY as error:
            answers = [error]
        answers = [answer for own in self._world.gather_objects(answers) for answer in own]
        if errors := [answer for answer in answers if isinstance(answer, Exception)]:
            raise errors[0]
        return answers

    def _ask_judge(self, request: Request) -> Any:
        self._sidecars["judge"].send(request)
        answer = self._sidecars["judge"].receive(_raise_if_stopped if self.stops_verifying else lambda: None)
        if isinstance(answer, Exception):
            raise answer
        return answer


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


def _all_batches(sealed: Sealed[Job]) -> Iterator[Drawn | DataPosition | None]:
    """Batches that have every row which the run trains or evaluates on, and then something that is no batch."""
    job, inputs = _open(sealed)
    # One more step may be verified in the last one's place. Another run's checkpoint may be anywhere in the data.
    batches = None if job.config.task.resume else job.workload.total_steps + 1
    yield from itertools.islice(inputs.stream(*task_of(job.config).shape(inputs)).once(), batches)
    yield from itertools.takewhile(lambda each: isinstance(each, Drawn), _evaluation_batches(sealed))
    yield None


def _open(sealed: Sealed[Job]) -> tuple[Job, Inputs]:
    torch.set_num_threads(1)
    job = sealed.open()
    return job, Inputs(job.model, job.model.base.meta_model(), job.config.data, job.config.task.prompts)
