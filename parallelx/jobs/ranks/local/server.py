"""The fork server: imports the heavy libraries once, forks workers, and forwards their messages.

It has one thread and does no tensor work, which is what makes forking it safe. The process above it, its keeper, cleans
up however the parent ends.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait

from parallelx.jobs.ranks import messages
from parallelx.jobs.ranks.local import worker
from parallelx.jobs.ranks.local.processes import SCHEDULER_SIGNALS, adopt_orphans, kill_session, reap_children
from parallelx.utils import stopping

_PIPE_BYTES = 1 << 16
_CUDA_DRIVER = "libcuda.so.1"


@dataclass
class _Child:
    job: int
    number: int
    connection: Connection
    pipes: dict[messages.EventKind, int]

    def close(self) -> None:
        self.connection.close()
        for pipe in self.pipes.values():
            os.close(pipe)


class _Server:
    def __init__(self, control: Connection) -> None:
        self._parent = control
        self._children: dict[int, _Child] = {}
        self._tried: set[str] = set()
        self._until_stop = contextlib.ExitStack()
        self._environment_before_imports = dict(os.environ)
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._wakeup.setblocking(False)
        self._wakeup_writer.setblocking(False)

    def run(self) -> None:
        # A dead worker's children may hold its pipes open, so only SIGCHLD tells that it died.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            # Anew each time: an import ends in a fork, in which asyncio unsets this from Python 3.12 on.
            signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
            children = self._children.values()
            connections = [child.connection for child in children if not child.connection.closed]
            pipes = [pipe for child in children for pipe in child.pipes.values()]
            ready = wait([self._parent, self._wakeup, *connections, *pipes])
            self._report_exits()
            for child in children:
                self._relay(child)
            if self._parent in ready:
                self._handle(self._parent.recv())

    def _handle(self, request: messages.Request) -> None:
        match request:
            case messages.Preload(modules):
                self._preload(modules)
            case messages.StartJob():
                if request.stops_itself:
                    # The workers inherit the handlers.
                    self._until_stop.enter_context(stopping.deferring(self._interrupt))
                for rank in request.ranks:
                    number = rank.rank if rank else 0
                    try:
                        self._fork(request, rank, number)
                    except OSError as error:
                        self._parent.send(messages.Event(request.job, number, "lost", f"could not start: {error}"))
                        break
            case messages.Interrupt():
                self._interrupt()
            case messages.DumpStacks():
                for pid in self._children:
                    os.kill(pid, worker.DUMP_SIGNAL)
            case messages.StopJob(job):
                self._stop()
                self._until_stop.close()
                self._parent.send(messages.Event(job, 0, "stopped"))

    def _interrupt(self) -> None:
        for pid in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def _preload(self, modules: list[str]) -> None:
        for module in modules:
            if module not in sys.modules and module not in self._tried:
                self._tried.add(module)
                # If there is no room for a fork, the workers will say so.
                with contextlib.suppress(OSError):
                    import_if_harmless(module)

    def _fork(self, request: messages.StartJob, rank: messages.Rank | None, number: int) -> None:
        with contextlib.ExitStack() as worker_ends, contextlib.ExitStack() as undo:
            server_end, worker_end = Pipe()
            worker_ends.callback(worker_end.close)
            child = _Child(request.job, number, server_end, {})
            undo.callback(child.close)
            writers = {}
            kind: messages.EventKind
            for kind in ("log", "stack"):
                child.pipes[kind], writers[kind] = os.pipe()
                worker_ends.callback(os.close, writers[kind])
                os.set_blocking(child.pipes[kind], False)
            pid = os.fork()
            if pid == 0:
                try:
                    child.close()
                    self._close_inherited()
                    set_by_imports = dict(os.environ.items() - self._environment_before_imports.items())
                    worker.run(
                        request,
                        rank,
                        connection=worker_end,
                        log=writers["log"],
                        stack=writers["stack"],
                        environment_defaults=set_by_imports,
                    )
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            undo.pop_all()
        self._children[pid] = child
        self._parent.send(messages.Event(child.job, child.number, "started"))

    def _close_inherited(self) -> None:
        """In a new worker, drop what belongs to the server."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._wakeup.close()
        self._wakeup_writer.close()
        self._parent.close()
        for sibling in self._children.values():
            sibling.close()
        self._children.clear()

    def _relay(self, child: _Child) -> None:
        received = []
        try:
            while child.connection.poll():
                received.append(child.connection.recv())
        except (EOFError, OSError):
            child.connection.close()
        for kind, pipe in list(child.pipes.items()):
            with contextlib.suppress(BlockingIOError):
                if data := os.read(pipe, _PIPE_BYTES):
                    self._parent.send(messages.Event(child.job, child.number, kind, data))
                else:
                    os.close(child.pipes.pop(kind))
        for kind, data in received:
            self._parent.send(messages.Event(child.job, child.number, kind, data))

    def _report_exits(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup.recv(_PIPE_BYTES)
        while self._children:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if child := self._children.pop(pid, None):
                self._relay(child)
                child.close()
                self._parent.send(messages.Event(child.job, child.number, "exited", os.waitstatus_to_exitcode(status)))

    def _stop(self) -> None:
        kill_session(os.getsid(0))
        reap_children()
        for child in self._children.values():
            self._relay(child)
            child.close()
        self._children.clear()


def keep(*, lifeline: int, control: int, scratch: str) -> None:
    """Run a server on the socket `control`, and clean up once the pipe `lifeline`, which only the parent holds, closes.

    The server cannot do this itself: it may be dead, or seconds deep in an import.
    """
    adopt_orphans()
    # A server exits when a fork of it takes over. This leaves no zombie.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if os.fork() == 0:
        try:
            os.close(lifeline)
            os.set_inheritable(control, False)
            _serve(Connection(control))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(control)
    for number in SCHEDULER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    os.read(lifeline, 1)
    kill_session(os.getpid())
    reap_children()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _serve(control: Connection) -> None:
    """Run the fork server until the parent closes `control`."""
    adopt_orphans()
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            _Server(control).run()
    finally:
        kill_session(os.getsid(0))


def import_if_harmless(module: str) -> None:
    """Import `module` unless it starts the GPU, after which no fork could use it. No workers may be running.

    An import cannot be undone, so it happens in a fork. That fork then either becomes the server or is thrown away.
    """
    reader, writer = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        is_harmless = False
        try:
            _import(module)
            # Ask the CUDA driver and torch: triton starts the driver without torch, and torch also drives other GPUs.
            is_harmless = not (_driver_is_started() or _torch_refuses_forks())
        finally:
            if not is_harmless:
                os._exit(0)
        with reader, writer:
            writer.send_bytes(b"taking over")
        return adopt_orphans()
    writer.close()
    with reader, contextlib.suppress(EOFError):
        reader.recv_bytes()
        os._exit(0)
    os.waitpid(pid, 0)


def _import(module: str) -> None:
    # Collecting while importing is wasted time, and collecting later would make each worker copy these pages.
    gc.disable()
    # A worker that needs the module imports it again, and reports the error.
    with contextlib.suppress(BaseException):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _driver_is_started() -> bool:
    try:
        driver = ctypes.CDLL(_CUDA_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return False
    # Before cuInit this fails, and starts nothing.
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _torch_refuses_forks() -> bool:
    if (cuda := sys.modules.get("torch.cuda")) is None:
        return False
    # Merely counting the GPUs can be enough, and torch admits that only to a fork.
    if (pid := os.fork()) == 0:
        os._exit(cuda._is_in_bad_fork())
    return os.waitpid(pid, 0)[1] != 0 or cuda.is_initialized()
