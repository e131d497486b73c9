"""Failures that are explained in a sentence instead of a traceback."""

import errno
import importlib
from typing import Any

# The exit status that shells give a command which Ctrl-C has ended.
INTERRUPTED = 130


class UserError(Exception):
    """The request or one of its files is at fault. The message names the cause and the fix."""


class ConfigError(UserError):
    """Everything that is wrong with a config."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return " ".join(self.problems)


class NoLabels(UserError, ValueError):
    """A batch has nothing to train on."""


class OutOfStep(UserError):
    """The ranks made different calls, where all must make the same."""


class Unsupported(Exception):
    """The request is sound, but this backend or model cannot do it. Gives the verdict `unsupported`."""


class NoReference(Unsupported):
    """The plain model gave values that are not finite, in the job's dtype or in the wider one."""


class Refused(UserError, Unsupported):
    """What a job would report as `unsupported`, raised in a user's own script."""


class NotPassed(Exception):
    """A verdict that had to be `pass` is not. The message has the reason."""


def first_line(error: object) -> str:
    """Enough of a library's message to quote in a sentence of ours."""
    line = str(error).strip().partition("\n")[0]
    return f"{line[:200]}..." if len(line) > 200 else line.rstrip(".")


def cause_of(error: Exception) -> str:
    """An exception's class and the first line of its message."""
    return f"{type(error).__name__}: {first_line(error)}"


def cannot_write(error: OSError) -> str:
    """A sentence for a full disk or a read-only folder."""
    fix = "Make room there" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Allow writing there"
    place = error.filename or "The output folder"
    return f"{place} cannot be written ({error.strerror}). {fix}, or choose another folder."


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """The module, or a UserError that says which of our extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs {error.name}. Install it with: pip install 'parallelx[{extra}]'") from error
