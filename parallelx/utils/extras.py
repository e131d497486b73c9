"""Imports the libraries that only some jobs need."""

import importlib
from typing import Any

from parallelx.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """The module, or a UserError that says which of our extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs {error.name}. Install it with: pip install 'parallelx[{extra}]'") from error
