"""Measurements that are made once for a machine, and that all its processes then share."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "parallelx"
    return Path(os.environ.get("PARALLELX_CACHE") or home).expanduser()


def measured_once(facts: list[Any], measure: Callable[[], Any]) -> Any:
    """What `measure` returned for the first process that asked with these `facts`. The others wait for it.

    Raises OSError, before measuring, if the cache cannot be written.
    """
    path = cache_folder() / f"{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # One lock for all, since two measurements at once would disturb each other.
        with FileLock(path.with_name("measuring.lock")):
            if not path.exists():
                partial = path.with_suffix(".partial")
                partial.write_text(json.dumps({"facts": facts, "value": measure()}))
                partial.replace(path)
    try:
        return json.loads(path.read_bytes())["value"]
    except (ValueError, KeyError, TypeError) as error:
        raise OSError(f"{path} is damaged. Delete it.") from error
