"""Reads faulthandler's stack dumps, to tell the rank that is stuck from those that wait for it."""

import enum
import re
from typing import NamedTuple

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
