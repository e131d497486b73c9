"""What of a result may go to W&B: never a secret, and by default no text that may come from the user's data."""

import dataclasses
from typing import Any

from parallelx.reporting.labels import setting
from parallelx.result import Result
from parallelx.utils.redaction import redact

_WITHHELD = "The reason may quote the data, so it is only in result.json."
# A classifier's classes are read from the data.
_CLASS_NAMES = ("id2label", "label2id")


def shareable(result: Result, *, with_data: bool) -> Result:
    """A copy of `result` for W&B.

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
