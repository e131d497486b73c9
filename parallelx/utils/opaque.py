"""Marks the functions that a captured decoding step must call as they are, since they do more than run operators."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable)

# While operators are being captured, what gets an opaque function and its arguments in place of the call.
ON_OPAQUE_CALL: contextvars.ContextVar[Callable | None] = contextvars.ContextVar("on_opaque_call", default=None)


def opaque(function: F) -> F:
    """Capture `function` as one operator. It returns one tensor, and writes to no argument other than that."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if capture := ON_OPAQUE_CALL.get():
            return capture(function, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, call)
