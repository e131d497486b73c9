"""Lets any code in a worker tell the parent that it is still getting somewhere."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

Listener = Callable[[object], None]

_QUIET_SECONDS = 0.2

_listener: Listener | None = None
_quiet_until = 0.0


def report(text: str | None = None) -> None:
    """Restart the job's timeout and, given `text`, say what is being done. Does nothing outside a worker."""
    global _quiet_until
    if _listener is None:
        return
    now = time.monotonic()
    if text is None and now < _quiet_until:
        return
    _quiet_until = now + _QUIET_SECONDS
    _listener(text)


def tell(update: object) -> None:
    """Pass plain data, such as a step's loss, to whoever started the job."""
    if _listener:
        _listener(update)


def is_due() -> bool:
    """Whether a `report` without text would be passed on now."""
    return _listener is not None and time.monotonic() >= _quiet_until


def set_listener(listener: Listener | None) -> None:
    global _listener
    _listener = listener


def waiting(text: str, at_most: float = math.inf) -> contextlib.AbstractContextManager:
    """Count as making progress while the block runs. Work with no timeout of its own needs `at_most` seconds."""
    deadline = time.monotonic() + at_most
    return _reporting_while(lambda: time.monotonic() < deadline, text)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Count as making progress while the block takes more memory, as a library's loader does until it is done."""
    import psutil

    process, most = psutil.Process(), 0

    def has_grown() -> bool:
        nonlocal most
        before, most = most, max(most, process.memory_info().rss)
        return most > before

    with _reporting_while(has_grown):
        yield


@contextlib.contextmanager
def _reporting_while(is_advancing: Callable[[], bool], text: str | None = None) -> Iterator[None]:
    done = threading.Event()

    def keep_reporting() -> None:
        while not done.wait(1):
            if is_advancing():
                report()

    report(text)
    thread = threading.Thread(target=keep_reporting, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
