"""What W&B runs and Reports share: a quiet client with a deadline, a folder's link to its run, and what may be sent."""

import contextlib
import dataclasses
import io
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from parallelx.errors import first_line
from parallelx.jobs.reporting.labels import setting
from parallelx.jobs.reporting.text import one_line
from parallelx.result import Result
from parallelx.utils.files import write_atomically
from parallelx.utils.redaction import redact

LINK_FILE = Path("wandb", "run.json")
Value = TypeVar("Value")
_WITHHELD = "The reason may quote the data, so it is only in result.json."
# A classifier's classes are read from the data.
_CLASS_NAMES = ("id2label", "label2id")


class RunLink(BaseModel):
    """Which W&B run belongs to the result in a folder. A job that is run again gets a new one."""

    id: str
    project: str
    entity: str | None
    uploaded: bool = False
    # Relative to the job's folder, so that the folder can be moved.
    directory: str
    # The lowest number that W&B still takes for a row of the run's history.
    next_row: int = 0

    def save(self, folder: Path) -> None:
        write_atomically(folder / LINK_FILE, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "RunLink | None":
        try:
            return cls.model_validate_json((folder / LINK_FILE).read_bytes())
        except (OSError, ValueError):
            return None


def call_quietly(action: Callable[[], Value], *, seconds: float) -> Value:
    """Run `action` with W&B's messages dropped. Raises TimeoutError after `seconds`: some of its waits have no end."""
    # Otherwise even an offline run may contact W&B, to report the client's own errors.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Imported before the redirection, because it wraps whichever streams it finds.
    import wandb  # noqa: F401

    outcome: Future[Value] = Future()

    def work() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, name="wandb", daemon=True)
    with contextlib.redirect_stderr(io.StringIO()):
        worker.start()
        worker.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def client_settings() -> Any:
    """The client's own settings, from its environment variables and settings files."""
    import wandb

    return wandb.setup().settings


def has_key() -> bool:
    """Whether an API key is set up. `wandb.login` would tell too, but it calls the server."""
    from wandb.sdk.lib.wbauth import authenticate_session

    host = client_settings().base_url
    return authenticate_session(host=host, source="parallelx", prompt=False, update_session=False) is not None


def explain(error: BaseException) -> str:
    """The first line of an error, without anything as long and unbroken as a key."""
    return one_line(first_line(re.sub(r"[A-Za-z0-9_]{40,}", "***", str(error))) or type(error).__name__, 160)


def shareable(result: Result, *, with_data: bool) -> Result:
    """A copy of `result` for W&B: never a secret, and by default no text that may come from the user's data.

    Any library may quote a row in an exception, so the reason stays only for `fail`, where parallelx has worded it.
    """
    if with_data or not _reads_data(result):
        return redact(result)
    reason = _WITHHELD if result.verdict in ("error", "unsupported") else result.reason
    config = _without_classes(result.config)
    return redact(dataclasses.replace(result, reason=reason, config=config, output={}, notes=[], traceback=None))


def _reads_data(result: Result) -> bool:
    """Whether the job has a data set, or runs a script or task of the user's own, which may read anything."""
    has_own_task = not str(setting(result, "task._target_") or "parallelx.").startswith("parallelx.")
    return has_own_task or any(setting(result, key) for key in ("data.path", "data.eval_path", "task.script"))


def _without_classes(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: _without_classes(value) for key, value in section.items() if key not in _CLASS_NAMES}
