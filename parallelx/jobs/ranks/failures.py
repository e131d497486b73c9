"""Puts a worker's end into one sentence, and tells a cause from its consequences: in a crash, and in a hang."""

import contextlib
import enum
import errno
import pickle
import re
import signal
import traceback
from dataclasses import dataclass
from typing import NamedTuple

from parallelx.errors import Unsupported, UserError

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|cannot allocate memory|bad_alloc", re.IGNORECASE)
_OUT_OF_DISK = re.compile(r"no space left on device|disk quota exceeded", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|connection (was likely closed|closed|refused)|broken pipe|socket closed"
    r"|remote process exited|ncclRemoteError|communicator was aborted|gloo.transport|Dist(Network|Store)Error",
    re.IGNORECASE,
)
_HIDDEN_GPUS = re.compile(r"nccl.*invalid device ordinal", re.IGNORECASE)
_HIDDEN_GPUS_FIX = (
    "NCCL needs access to the other ranks' GPUs on the same machine, which Slurm can hide. Ask for --gpus-per-node "
    "instead of --gpus-per-task, or give srun --gres-flags=allow-task-sharing."
)
_FROM_OUTSIDE = re.compile(
    r"(rank \d+|The run|\w+) (was lost|was killed by SIG(TERM|USR2|HUP)|did not reach the lead|was stopped)"
)
_LONGEST_MESSAGE = 300


class WorkerFailed(Exception):
    """A worker crashed, hung or was lost. `reason` starts with its name."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(reason, traceback)
        self.reason = reason
        self.traceback = traceback

    def __str__(self) -> str:
        return self.reason


class WorkerOutOfMemory(WorkerFailed):
    """A worker could not allocate memory, or was killed by SIGKILL, which is what the kernel's OOM killer sends."""


@dataclass(frozen=True)
class Raised:
    """An exception as plain data, since unpickling one of torch's would import torch in the parent."""

    what_happened: str
    traceback: str
    may_be_consequence: bool
    out_of_memory: bool
    pickled_explanation: bytes | None
    """The exception itself, where it is one that explains itself to the user."""

    @classmethod
    def from_exception(cls, error: BaseException) -> "Raised":
        text = "".join(traceback.format_exception(error))
        summary = _summarize(error)
        peer_gone = isinstance(error, ConnectionError) or bool(_PEER_GONE.search(summary))
        return cls(_describe(error, summary), text, peer_gone, _is_out_of_memory(error), _pickle_explanation(error))

    def to_exception(self, name: str, note: str = "") -> Exception:
        if self.pickled_explanation:
            with contextlib.suppress(Exception):
                return pickle.loads(self.pickled_explanation)
        failure = WorkerOutOfMemory if self.out_of_memory else WorkerFailed
        return failure(f"{name} {self.what_happened}{note}", self.traceback)


def exit_failure(name: str, code: int, output: str = "") -> WorkerFailed:
    """The failure of a worker that exited before it finished. A negative `code` is the signal that killed it."""
    if code >= 0:
        return WorkerFailed(f"{name} exited with code {code} before it finished", output)
    if code == -signal.SIGKILL:
        return WorkerOutOfMemory(f"{name} was killed by SIGKILL, probably out of memory", output)
    try:
        return WorkerFailed(f"{name} was killed by {signal.Signals(-code).name}", output)
    except ValueError:
        return WorkerFailed(f"{name} was killed by signal {-code}", output)


def came_from_outside(reason: str) -> bool:
    """Whether a WorkerFailed's reason is a scheduler's signal or a lost process, and so says nothing of the job."""
    return bool(_FROM_OUTSIDE.match(reason))


def _summarize(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(_summarize(error)))


def _describe(error: BaseException, summary: str) -> str:
    short = summary if len(summary) <= _LONGEST_MESSAGE else summary[:_LONGEST_MESSAGE] + "..."
    number = error.errno if isinstance(error, OSError) else None
    if _is_out_of_memory(error):
        return f"ran out of memory ({short})"
    if number in (errno.ENOSPC, errno.EDQUOT) or _OUT_OF_DISK.search(summary):
        return f"ran out of disk space ({short})"
    if _HIDDEN_GPUS.search(summary):
        return f"could not reach a GPU ({short}). {_HIDDEN_GPUS_FIX}"
    return f"raised {short}"


def _pickle_explanation(error: BaseException) -> bytes | None:
    if isinstance(error, UserError | Unsupported):
        with contextlib.suppress(Exception):
            return pickle.dumps(error)
    return None


_FRAME = re.compile(r'^  File "(.*)", line \S+ in (.*)$', re.MULTILINE)
# By shape, not by this interpreter's paths: the dump may come from another machine.
_STANDARD_LIBRARY = re.compile(r"^<frozen |/lib(64)?/python3[^/]*/(?!site-packages|dist-packages)")
_COLLECTIVES = ("/torch/distributed/", "/parallelx/parallel/comm/")
_DISPATCH = ("/torch/_ops.py", "/torch/_tensor.py", "/torch/futures/", "/torch/utils/_contextlib.py")
# These wait for peers in native code, which a Python stack does not show.
_HIDDEN_WAITS = ("/torch/autograd/", "/torch/nn/parallel/", "/torch/cuda/")


class Suspicion(enum.IntEnum):
    """How likely a rank is to be the cause of a hang, from least to most."""

    WAITING = 0
    MAYBE_WAITING = 1
    BUSY = 2
    SILENT = 3
    """It did not even answer the request for its stack: stopped, or stuck in the kernel."""


class Frame(NamedTuple):
    file: str
    function: str


def innermost_frame(dump: str) -> Frame | None:
    """Where the main thread is, looking past the standard library and torch's dispatch."""
    main_thread = dump.rpartition("(most recent call first):")[2]  # faulthandler lists it last
    for file, function in _FRAME.findall(main_thread):
        if not _STANDARD_LIBRARY.search(file) and not any(part in file for part in _DISPATCH):
            return Frame(file, function)
    return None


def suspicion(dump: str) -> Suspicion:
    """Judge from a rank's stack dump how likely it is to be the cause of a hang."""
    # Only the innermost frame counts: a pipeline schedule or FSDP is further up the stack of stuck model code too.
    frame = innermost_frame(dump)
    if frame is None:
        return Suspicion.SILENT
    if any(part in frame.file for part in _COLLECTIVES):
        return Suspicion.WAITING
    if any(part in frame.file for part in _HIDDEN_WAITS):
        return Suspicion.MAYBE_WAITING
    return Suspicion.BUSY
