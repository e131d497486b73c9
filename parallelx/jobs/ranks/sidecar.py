"""A process that a worker forks to work beside it, such as to read data."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from parallelx.jobs.ranks.failures import Raised, exit_failure
from parallelx.jobs.ranks.messages import RANK_VARIABLES
from parallelx.utils import progress

_POLL_SECONDS = 0.1


class Sidecar:
    """Runs `work(requests)` in a fork, and hands over what it yields, in order. It ends with the job.

    Make it before the worker starts threads, a GPU or a process group, none of which survives a fork.
    """

    def __init__(self, name: str, work: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._name = name
        self._connection, child_end = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._connection.close()
                _serve(child_end, work)
            finally:
                os._exit(0)
        child_end.close()

    def send(self, request: Any) -> None:
        # Connection.send would move tensors into shared memory.
        self._connection.send_bytes(pickle.dumps(request))

    def receive(self, while_waiting: Callable[[], object] = lambda: None) -> Any:
        """The next value, or the error with which the work ended. Its progress counts as this process's."""
        while True:
            while not self._connection.poll(_POLL_SECONDS):
                while_waiting()
            try:
                kind, data = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                raise exit_failure(self._name, self._reap()) from None
            if kind == "value":
                return data
            if kind == "raised":
                raise data.to_exception(self._name)
            progress.report(data)
            while_waiting()

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._reap()
        self._connection.close()

    def _reap(self) -> int:
        pid, self._pid = self._pid, 0
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(connection: Connection, work: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    sending = threading.Lock()

    def send(kind: str, data: Any) -> None:
        with sending:
            connection.send_bytes(pickle.dumps((kind, data)))

    def requests() -> Iterator[Any]:
        while True:
            yield pickle.loads(connection.recv_bytes())

    for name in RANK_VARIABLES:
        os.environ.pop(name, None)
    progress.set_listener(lambda text: send("progress", text))
    # A fork of this one must not keep the connection open after it has died.
    os.register_at_fork(after_in_child=connection.close)
    try:
        for value in work(requests()):
            send("value", value)
    except Exception as error:
        send("raised", Raised.from_exception(error))
