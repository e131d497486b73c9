"""Watches one job's workers until all have returned, or one has failed and is known to be the first."""

import contextlib
import pickle
import queue
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.jobs.ranks import failures
from parallelx.jobs.ranks.failures import WorkerFailed, exit_failure
from parallelx.jobs.ranks.hosts import Host, LocalHost
from parallelx.jobs.ranks.messages import DumpStacks, Event, Inbox, StartJob, StopJob
from parallelx.utils.redaction import redact_bytes

# Called with each text, or other plain data, that a worker reports through `utils.progress`.
OnProgress = Callable[[Any], object]

_START_SECONDS = 600.0  # the server's imports do not count against the timeout, and can be slow on a network disk
_POLL_SECONDS = 0.5
_CAUSE_SECONDS = 3.0  # how long the report of a cause may lag behind that of its consequence
_STACK_SECONDS = 2.0
_STACK_SETTLE_SECONDS = 0.2  # a dump arrives in chunks, with no end mark
_STOP_SECONDS = 5.0
_CATCH_UP_SECONDS = 0.2  # after this process was suspended, for the channels to deliver what came meanwhile
_LONGEST_WAIT_SECONDS = 86400.0  # a lock refuses a huge timeout
_LOG_TAIL_BYTES = 4000


@dataclass
class Worker:
    """What the parent knows about one worker process."""

    name: str
    log: Path
    host: Host
    started: bool = False
    last_progress: float = 0.0
    activity: str | None = None
    stack: str = ""
    log_tail: bytes = b""
    end: Event | None = None

    @property
    def returned(self) -> bool:
        return self.end is not None and self.end.kind == "returned"

    @property
    def failure_may_be_consequence(self) -> bool:
        """Whether the failure could have been caused by another rank's."""
        assert self.end is not None
        if self.end.kind == "raised":
            return self.end.data.may_be_consequence
        # gloo and NCCL abort the process when one of their own threads loses a peer.
        return self.end.kind == "exited" and self.end.data == -signal.SIGABRT


class JobMonitor:
    """Starts one job's workers, collects their logs and results, and explains a crash or a hang."""

    def __init__(
        self, number: int, workers: list[Worker], inbox: Inbox, timeout: float, on_progress: OnProgress | None
    ) -> None:
        self._number = number
        self._workers = workers
        self._inbox = inbox
        self._timeout = timeout
        self._on_progress = on_progress
        self._shown: str | None = None
        self._failed: list[Worker] = []
        self._busy_hosts = {worker.host for worker in workers}

    def run(self, requests: dict[Host, StartJob]) -> list[Any]:
        """Send each host its request, and return the workers' values in order, or raise the first cause of failure."""
        try:
            for worker in self._workers:
                _append(worker.log, b"")
            for host, request in requests.items():
                host.send(request)
            failure = self._watch()
            for host in self._busy_hosts:
                host.send(StopJob(self._number))
            self._listen_until(self._only_importing_hosts_are_busy, _STOP_SECONDS)
        finally:
            for host in self._busy_hosts:
                host.abandon()
        if failure:
            raise failure
        return [pickle.loads(worker.end.data) for worker in self._workers if worker.end]

    def _only_importing_hosts_are_busy(self) -> bool:
        return not any(worker.host in self._busy_hosts for worker in self._workers if worker.started or worker.end)

    def _watch(self) -> Exception | None:
        if failure := self._await_start():
            return failure
        while self._running() and not self._failed:
            self._listen(max(self._seconds_left(), 0))
            self._listen_until(lambda: self._seconds_left() > 0, _CATCH_UP_SECONDS)
            if self._seconds_left() <= 0:
                return self._explain_hang()
        return self._explain_failure() if self._failed else None

    def _await_start(self) -> Exception | None:
        def is_over() -> bool:
            return bool(self._failed) or all(worker.started for worker in self._workers)

        began = running_at = time.monotonic()
        while not is_over():
            self._listen_until(is_over, _POLL_SECONDS)
            if (late := next((worker for worker in self._workers if not worker.started), None)) is None:
                break
            if not (isinstance(late.host, LocalHost) and late.host.is_stopped()):
                running_at = time.monotonic()
            if time.monotonic() - running_at > max(self._timeout, _POLL_SECONDS):
                return WorkerFailed(
                    f"{late.name} did not start within {self._timeout:g} s, because the server that forks it has "
                    "been stopped by a signal"
                )
            if time.monotonic() - began > _START_SECONDS:
                return WorkerFailed(f"{late.name} did not start within {_START_SECONDS:g} s")
        return None

    def _seconds_left(self) -> float:
        return max(worker.last_progress for worker in self._workers) + self._timeout - time.monotonic()

    def _running(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.end is None]

    def _listen_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (remaining := deadline - time.monotonic()) > 0:
            self._listen(remaining)

    def _listen(self, seconds: float) -> None:
        """Record the next message, if one comes in time. Those about an earlier job are dropped."""
        try:
            channel, event = self._inbox.get(timeout=min(seconds, _LONGEST_WAIT_SECONDS))
        except queue.Empty:
            return
        host = next((host for host in self._busy_hosts if host.channel is channel), None)
        if host and event is None:
            for number, worker in enumerate(self._workers):
                if worker.host is host:
                    self._record(host, Event(self._number, number, "lost", host.describe_loss()))
            host.abandon()
            self._busy_hosts.discard(host)
        elif host and event.job == self._number:
            self._record(host, event)

    def _record(self, host: Host, event: Event) -> None:
        worker = self._workers[event.worker]
        match event.kind:
            case "stopped":
                self._busy_hosts.discard(host)
            case "started":
                worker.started = True
                worker.last_progress = time.monotonic()
            case "progress":
                worker.last_progress = time.monotonic()
                if isinstance(event.data, str):
                    worker.activity = event.data
                if self._on_progress and event.data and event.data != self._shown:
                    self._shown = event.data
                    self._on_progress(event.data)
            case "log":
                worker.log_tail = (worker.log_tail + event.data)[-_LOG_TAIL_BYTES:]
                _append(worker.log, event.data)
            case "stack":
                worker.stack += event.data.decode(errors="replace")
                _append(worker.log, event.data)
            case _ if worker.end is None:
                worker.end = event
                worker.last_progress = time.monotonic()
                if not worker.returned:
                    self._failed.append(worker)

    def _explain_failure(self) -> Exception:
        def causes() -> list[Worker]:
            return [worker for worker in self._failed if not worker.failure_may_be_consequence]

        note = self._note_early_returns()
        self._listen_until(lambda: bool(causes()) or not self._running(), _CAUSE_SECONDS)
        worker = (causes() or self._failed)[0]
        assert worker.end is not None
        if worker.end.kind == "raised":
            return worker.end.data.to_exception(worker.name, "" if causes() else note)
        output = worker.log_tail.decode(errors="replace") + worker.stack
        if worker.end.kind == "exited":
            return exit_failure(worker.name, worker.end.data, output)
        return WorkerFailed(f"{worker.name} {worker.end.data}", output)

    def _explain_hang(self) -> Exception:
        hung = self._running()
        for worker in hung:
            worker.stack = ""
        for host in self._busy_hosts:
            host.send(DumpStacks())
        self._listen_until(lambda: all(worker.stack or worker.end for worker in hung), _STACK_SECONDS)
        self._listen_until(lambda: False, _STACK_SETTLE_SECONDS)
        hung = self._running() or hung
        worker = max(hung, key=lambda worker: (failures.suspicion(worker.stack), -worker.last_progress))
        frame = failures.innermost_frame(worker.stack)
        reason = f"{worker.name} made no progress for {self._timeout:g} s"
        reason += f" in {frame.function}" if frame else " and does not respond"
        if worker.activity:
            reason += f" (last report: {worker.activity})"
        if failures.suspicion(worker.stack) is failures.Suspicion.WAITING and len(self._workers) > 1:
            reason += self._note_early_returns() or ", and every other rank is waiting in a collective too"
        return WorkerFailed(reason, worker.stack)

    def _note_early_returns(self) -> str:
        returned = [worker.name for worker in self._workers if worker.returned]
        return f", after {returned[0]} had already returned" if returned else ""


def _append(log: Path, data: bytes) -> None:
    # A full disk must not hide the job's own outcome.
    with contextlib.suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with open(log, "ab") as file:
            file.write(redact_bytes(data))
