"""Values that hold only while a block runs."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def temporarily(holder: Any, **values: Any) -> Iterator[None]:
    """Set the holder's attributes, and restore them afterwards."""
    before = {name: getattr(holder, name) for name in values}
    try:
        for name, value in values.items():
            setattr(holder, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(holder, name, value)


@contextlib.contextmanager
def binding(variable: contextvars.ContextVar, value: Any) -> Iterator[None]:
    """Set a context variable, and reset it afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
