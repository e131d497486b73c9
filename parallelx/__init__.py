"""Split a Hugging Face model across devices, prove it equals one device, and measure it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parallelx.api.parallelize import parallelize
    from parallelx.api.run import run
    from parallelx.checkpoint.reader import load_checkpoint
    from parallelx.checkpoint.state import save_checkpoint, start_checkpoint
    from parallelx.config.schema import Layout
    from parallelx.result import Result

__version__ = "0.2.0"
__all__ = ["Layout", "Result", "load_checkpoint", "parallelize", "run", "save_checkpoint", "start_checkpoint"]

_HOMES = {
    "Layout": "config.schema",
    "Result": "result",
    "load_checkpoint": "checkpoint.reader",
    "parallelize": "api.parallelize",
    "run": "api.run",
    "save_checkpoint": "checkpoint.state",
    "start_checkpoint": "checkpoint.state",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the process which only starts jobs never loads torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'parallelx' has no attribute {name!r}")
    return getattr(importlib.import_module(f"parallelx.{_HOMES[name]}"), name)
