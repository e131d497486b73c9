"""What the parent and a fork server say to each other, directly or through a follower, and over what."""

import contextlib
import os
import socket
import sys
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Literal

# The keys of `Rank.environment`. A process that is no rank must not inherit them.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE")


@dataclass(frozen=True)
class Rank:
    """A worker's rank, in the job and on its machine, and how it joins the process group."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    init_method: str
    """For `torch.distributed.init_process_group`. Fresh for every job."""

    def environment(self) -> dict[str, str]:
        """The ranks and sizes as the environment variables that DeepSpeed and transformers read."""
        values = self.rank, self.world_size, self.local_rank, self.local_world_size, self.local_world_size
        return dict(zip(RANK_VARIABLES, map(str, values), strict=True))


JOIN_SECONDS = 300.0  # how long the lead and a follower wait for each other

# Left by torchrun for the process it started. A worker that saw them would look for torchrun's store, or take
# the reference for one rank of many.
_LAUNCH_PREFIXES = ("TORCHELASTIC_", "ROLE_", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_LAUNCH_NAMES = {*RANK_VARIABLES, "PARALLELX_CLUSTER_KEY"}


@dataclass(frozen=True)
class Surroundings:
    """The working folder, import path and environment that a worker takes on.

    They are what it would inherit had it been started just now, instead of forked from an older process.
    """

    folder: str
    import_path: list[str]
    environment: dict[str, str]

    @classmethod
    def current(cls) -> "Surroundings":
        environment = {
            name: value
            for name, value in os.environ.items()
            if name not in _LAUNCH_NAMES and not name.startswith(_LAUNCH_PREFIXES)
        }
        return cls(os.getcwd(), [str(entry) for entry in sys.path], environment)


@dataclass(frozen=True)
class Hello:
    """A follower's first message to the lead."""

    rank: int
    node: int
    host_name: str
    interface: str | None


@dataclass(frozen=True)
class Preload:
    """Import these modules in the fork server, so that later workers inherit them. Sent only between jobs."""

    modules: list[str]


@dataclass(frozen=True)
class StartJob:
    """Fork a worker for each of `ranks`. None stands for a lone worker, whose function takes no Rank."""

    job: int
    function: str
    pickled_args: bytes
    ranks: list[Rank | None]
    extra_environment: dict[str, str] = field(default_factory=dict)
    surroundings: Surroundings | None = None
    """Filled in on the machine that forks."""
    stops_itself: bool = False
    """The workers end by themselves when asked to, so every process above them waits for that after a SIGTERM."""


@dataclass(frozen=True)
class Interrupt:
    """Ask the workers of a job that stops itself to do so."""


@dataclass(frozen=True)
class DumpStacks:
    """Have every worker dump its Python stack."""


@dataclass(frozen=True)
class StopJob:
    """End every process of the job, then answer `stopped`."""

    job: int


@dataclass(frozen=True)
class Abandon:
    """Have a follower kill its fork server and workers, which may be past answering a `StopJob`."""


Request = Preload | StartJob | Interrupt | DumpStacks | StopJob

EventKind = Literal[
    "started",
    "progress",  # None, a text, or other plain data for the parent
    "log",  # bytes of stdout and stderr
    "stack",  # bytes from faulthandler
    "returned",  # the pickled value
    "raised",  # failures.Raised
    "exited",  # exit code, or minus the signal
    "lost",  # why the worker can no longer be watched
    "stopped",
]


@dataclass(frozen=True)
class Event:
    """A fork server's report about one worker of a job. `EventKind` says what `data` holds."""

    job: int
    worker: int
    kind: EventKind
    data: Any = None


Inbox = SimpleQueue[tuple["Channel", Any]]
"""What several channels have received, in order. A channel's last message is None."""


class Channel:
    """Sends in one thread, and receives into `inbox` in another."""

    def __init__(self, connection: Connection, inbox: Inbox) -> None:
        self.connection = connection
        self.closed = False
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._send_all, daemon=True).start()
        threading.Thread(target=self._receive_all, args=(inbox,), daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """End both threads. The descriptor is freed with the connection, once neither can be using it."""
        self.closed = True
        self._outbox.put(None)
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self.connection.send(message)

    def _receive_all(self, inbox: Inbox) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    inbox.put((self, self.connection.recv()))
        finally:
            self.close()
            inbox.put((self, None))
