"""Lets a process finish what it must before it obeys SIGTERM or Ctrl-C."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

# Launchers and `timeout` may pass one Ctrl-C on twice.
_SAME_SIGNAL_SECONDS = 1.0

_asked_at: float | None = None


def is_requested() -> bool:
    """Whether a signal has come inside `deferring`, in this process or the one that it was forked from."""
    return _asked_at is not None


@contextlib.contextmanager
def deferring(on_request: Callable[[], object] = lambda: None) -> Iterator[None]:
    """In the block, those signals only call `on_request`. A second Ctrl-C still raises KeyboardInterrupt."""
    global _asked_at

    def handle(number: int, _frame: object) -> None:
        global _asked_at
        if number == signal.SIGINT and _asked_at and time.monotonic() - _asked_at > _SAME_SIGNAL_SECONDS:
            raise KeyboardInterrupt
        _asked_at = _asked_at or time.monotonic()
        on_request()

    # Only the main thread gets signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _asked_at = None
