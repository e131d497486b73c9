"""What only rank 0 can do, because the data, the judge and the run's folder are on its machine."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from parallelx.errors import Unsupported, UserError
from parallelx.jobs.finetune import feeding, judging
from parallelx.jobs.finetune.journal import Start
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.parallel.comm.group import Group
from parallelx.ranks.failures import WorkerFailed
from parallelx.ranks.sidecar import Sidecar
from parallelx.utils import stopping

T = TypeVar("T")


class StopRequested(Exception):
    """A signal has asked the run to save and stop."""


# All ranks get these together and between steps, so the run can still be saved.
ORDERLY = (StopRequested, UserError, Unsupported, WorkerFailed, OSError)


class Sidecars:
    """Rank 0's processes for the training data, the evaluation data and the verdict."""

    def __init__(self, trial: Trial, referenced: Referenced | None, start: Start) -> None:
        self._training = Sidecar("the data's reader", lambda _: feeding.training_batches(trial.job, start))
        self._evaluation = Sidecar("the data's reader", lambda _: feeding.evaluation_batches(trial.job))
        if referenced:
            self._judge = Sidecar("the judge", functools.partial(judging.answer, trial, referenced))

    def training_batch(self) -> Any:
        return self._training.receive(_heed_signals)

    def evaluation_batch(self) -> Any:
        return self._evaluation.receive(_heed_signals)

    def judge(self, function: Callable, argument: Any) -> judging.Findings:
        self._judge.send((function, argument))
        outcome = self._judge.receive(_heed_signals)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def from_first_rank(world: Group, work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its value or its error."""
    value: Any = None
    if world.rank == 0:
        try:
            value = work()
        except ORDERLY as error:
            value = error
    value = world.broadcast_object(value)
    if isinstance(value, Exception):
        raise value
    return value


def _heed_signals() -> None:
    if stopping.is_requested():
        raise StopRequested
