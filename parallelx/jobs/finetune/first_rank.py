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
from parallelx.verdict.findings import Findings

T = TypeVar("T")


class StopRequested(Exception):
    """A signal has asked the run to save and stop."""


# All ranks get these together and between steps, so the run can still be saved.
ORDERLY = (StopRequested, UserError, Unsupported, WorkerFailed, OSError)


def start_sidecars(trial: Trial, referenced: Referenced | None, start: Start) -> dict[str, Sidecar]:
    """Fork rank 0's processes for the training data, the evaluation data and the verdict."""
    sidecars = {
        "training": Sidecar("the data's reader", lambda _: feeding.training_batches(trial.job, start)),
        "evaluation": Sidecar("the data's reader", lambda _: feeding.evaluation_batches(trial.job)),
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
