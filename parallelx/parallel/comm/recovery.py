"""Raises one rank's exception on all, and leaves them in step, so that a script can catch it and continue.

Every collective on the host starts with an exchange of tags, and a call ends with one. A rank that has failed gives
`FAILED` in the next exchange of each of its groups, and sends it to the other pipeline stages. Wherever a peer waits,
it gets that, and does the same in its other groups. Each group has then made one such exchange, and is in step again.

NCCL's collectives carry no tag, and cannot be interrupted. A pipeline's schedule and the averaging of replicated
gradients run to their end after a failure, so those stay in step too. Others may not, which is then found and said.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from parallelx.errors import OutOfStep, UserError, first_line
from parallelx.parallel.comm import serialize
from parallelx.parallel.comm.alarm import PeerFailed, alarm
from parallelx.parallel.comm.group import Group

# How long a rank that has failed waits for the others before it says so. Under NCCL it then raises without them.
PATIENCE_SECONDS = 30.0
_LOST = (
    "A call failed on only some ranks, and left the others in an NCCL collective, which cannot be cancelled. End the "
    "script, and resume from a checkpoint."
)


@dataclasses.dataclass
class _Report:
    """What one rank has raised, in a form that can always be sent."""

    time: float
    rank: int
    pickled: bytes
    text: str
    is_users: bool

    @classmethod
    def of(cls, error: Exception) -> "_Report":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        text = "".join(traceback.format_exception(error))
        return cls(time.time(), dist.get_rank(), pickled, text, isinstance(error, UserError))

    def error(self) -> Exception:
        """An exception of the same class, so that the same `except` clause catches it on every rank."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = (UserError if self.is_users else RuntimeError)(self.text.strip().splitlines()[-1])
        error.add_note(f"Rank {self.rank} raised this:\n{self.text}")
        return error


class _Call:
    """The outermost call that this rank is in."""

    def __init__(self, meeting: Sequence[Group], groups: Sequence[Group]) -> None:
        self.meeting, self._groups = meeting, groups
        self._error: Exception | None = None
        self._report: _Report | None = None
        self._notifications: list[concurrent.futures.Future] | None = None

    def fail(self, error: Exception) -> None:
        """Start to tell the other ranks, without waiting for them."""
        if self._notifications is not None:
            return
        if not isinstance(error, PeerFailed):
            self._error, self._report = error, _Report.of(error)
        alarm.is_raised = True
        jobs: dict[Hashable, Callable[[], object]] = {}
        for group in self._groups:
            jobs[group.host.channel] = group.host.announce_failure
            if group.name != "pipeline":
                continue
            for peer in range(group.size):
                if peer != group.rank:
                    sender = serialize.channel_from(group, peer)
                    jobs[sender] = functools.partial(serialize.discard_until_failure, group, peer)
                    jobs[sender, "back"] = functools.partial(serialize.send_failure, group, peer)
        self._notifications = [_in_thread(job) for channel, job in jobs.items() if channel not in alarm.reported_by]
        self._timer = threading.Timer(PATIENCE_SECONDS, self._report_waiting)
        self._timer.daemon = True
        self._timer.start()

    def recover(self) -> Exception:
        """Wait until all ranks have failed. Returns the earliest exception, or this rank's if it is of that class."""
        _state.recovery = _in_thread(self._agree)
        may_be_stuck = any(group.uses_nccl for group in self._groups)
        try:
            first = _state.recovery.result(PATIENCE_SECONDS if may_be_stuck else None).error()
        except Exception:
            first = self._error or OutOfStep(_LOST)
        finally:
            self._timer.cancel()
        error = self._error if self._error is not None and type(self._error) is type(first) else first
        if alarm.is_raised:
            error.add_note(_LOST)
        return error

    def _agree(self) -> _Report:
        for job in self._notifications or ():
            job.result()
        # NCCL counts the collectives that each rank has started. Stages send each other unequal numbers of messages.
        counted: list[Any] = [group for group in self._groups if group.uses_nccl and group.name != "pipeline"]
        started = {
            (index, *group.world_ranks): group.process_group._get_sequence_number_for_group()
            for index, group in enumerate(counted)
        }
        outcomes = [(self._report, started)]
        for group in self.meeting:
            gathered: list[Any] = [None] * group.size
            dist.all_gather_object(gathered, outcomes, group=group.host.process_group)
            outcomes = [outcome for each in gathered for outcome in each]
        counts = {item for _, each in outcomes for item in each.items()}
        if len(counts) == len(dict(counts)):
            alarm.reset()
        return min((report for report, _ in outcomes if report), key=lambda report: (report.time, report.rank))

    def _report_waiting(self) -> None:
        if self._report:
            what = first_line(self._report.text.strip().splitlines()[-1])
            print(f"parallelx: rank {self._report.rank} waits for the others to join it in: {what}", file=sys.stderr)


@dataclasses.dataclass
class _State:
    call: _Call | None = None
    recovery: concurrent.futures.Future | None = None
    # The groups of all split models, as a loss may call another. They last as long as torch's default group does.
    groups: list[Group] = dataclasses.field(default_factory=list)
    default_group: Any = None


_state = _State()


def enrol(groups: Iterable[Group]) -> None:
    """Add groups in which a rank may be waiting when another fails. All ranks add theirs at the same point."""
    if _state.default_group is not dist.group.WORLD:
        _state.default_group, _state.groups, _state.recovery = dist.group.WORLD, [], None
        alarm.reset()
    _state.groups += [group for group in groups if group.size > 1]


@contextlib.contextmanager
def failing_together(*meeting: Group, among_all: bool = True) -> Iterator[None]:
    """If the block raises on any rank, it does on all. Inside another such block, that one sees to it.

    `meeting` is the world; or, unless it is `among_all` ranks, the groups along which the block's ranks are joined.
    """
    meeting = tuple(group for group in dict.fromkeys(meeting) if group.size > 1)
    if _state.call or not meeting:
        yield
        return
    if _state.recovery and alarm.is_raised:
        concurrent.futures.wait([_state.recovery], PATIENCE_SECONDS)
        if alarm.is_raised:
            raise OutOfStep(_LOST)
    call = _Call(meeting, _state.groups if among_all else meeting)
    _state.call, _state.recovery = call, None
    try:
        yield
        for group in meeting:
            group.meet()
    except Exception as own:
        call.fail(own)
        if (error := call.recover()) is own:
            raise
        raise error from error.__cause__
    finally:
        _state.call = None


def can_recover() -> bool:
    """Whether this is a script's call. In a job, one rank's exception ends all ranks from outside."""
    return _state.call is not None


def commit(group: Group) -> None:
    """Meet before traffic that carries no tag. A rank that gets past this must send all of it, even if it fails."""
    if can_recover():
        group.meet()


@contextlib.contextmanager
def deferring_failure() -> Iterator[None]:
    """Defer the block's exception until the next collective, because peers still wait for this rank's traffic."""
    try:
        yield
    except Exception as error:
        if _state.call is None:
            raise
        _state.call.fail(error)


def _in_thread(job: Callable[[], Any]) -> concurrent.futures.Future:
    """An executor's threads would keep the process from exiting while they wait."""
    future: concurrent.futures.Future = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
