"""One forked worker: take on the parent's folder and environment, call the function, send the outcome."""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from parallelx.jobs.ranks.failures import Raised
from parallelx.jobs.ranks.messages import EventKind, Rank, StartJob
from parallelx.utils import progress

DUMP_SIGNAL = signal.SIGUSR1

# A finished worker keeps its connections open for peers that are a moment behind. The server normally ends it
# as soon as all are done. If it is still here after this long, leaving tells a peer that waits for it in vain.
_LINGER_SECONDS = 5.0


def run(
    request: StartJob,
    rank: Rank | None,
    *,
    connection: Connection,
    log: int,
    stack: int,
    environment_defaults: dict[str, str],
) -> NoReturn:
    sending = threading.Lock()

    def send(kind: EventKind, data: Any) -> None:
        with sending:
            connection.send((kind, data))

    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    # faulthandler writes from the signal handler, so it answers even when the worker is stuck in native code.
    faulthandler.enable(stack)
    faulthandler.register(DUMP_SIGNAL, stack)
    progress.set_listener(lambda text: send("progress", text))
    os.register_at_fork(after_in_child=lambda: progress.set_listener(None))
    # If this process dies in the middle of a message, the server must see the connection end.
    os.register_at_fork(after_in_child=connection.close)

    outcome: tuple[EventKind, Any]
    try:
        _enter_surroundings(request, rank, environment_defaults)
        outcome = "returned", pickle.dumps(_call(request, rank), pickle.HIGHEST_PROTOCOL)
    except BaseException as error:
        raised = Raised.from_exception(error)
        os.write(2, raised.traceback.encode(errors="replace"))
        outcome = "raised", raised
    _flush_output()
    send(*outcome)
    time.sleep(_LINGER_SECONDS)
    os._exit(0)


def _enter_surroundings(request: StartJob, rank: Rank | None, environment_defaults: dict[str, str]) -> None:
    assert request.surroundings is not None
    os.chdir(request.surroundings.folder)
    sys.path[:] = request.surroundings.import_path
    importlib.invalidate_caches()
    os.environ.clear()
    os.environ.update(environment_defaults | request.surroundings.environment | request.extra_environment)
    if rank:
        os.environ.update(rank.environment())
    tempfile.tempdir = None


def _call(request: StartJob, rank: Rank | None) -> Any:
    module, _, name = request.function.partition(":")
    function = getattr(importlib.import_module(module), name)
    args = pickle.loads(request.pickled_args)
    return function(rank, *args) if rank else function(*args)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
