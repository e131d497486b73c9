"""Counts the times that the host waits for the device."""

import collections
import contextlib
import sys
from pathlib import Path

import torch

_LIBRARY = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).with_name(name)) for name in ("operators", "device")),
)
_COUNTERS = []


@contextlib.contextmanager
def counting():
    """Yields a Counter of the synchronisations in the block, by the line outside torch that caused each."""
    _COUNTERS.append(collections.Counter())
    try:
        yield _COUNTERS[-1]
    finally:
        _COUNTERS.pop()


def note():
    frame = sys._getframe(1)
    while _COUNTERS and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY):
        frame = frame.f_back
    for counter in _COUNTERS:
        counter[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1
