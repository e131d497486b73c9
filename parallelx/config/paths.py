"""The keys that name a file or folder for a job to read."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from parallelx.config.schema import Config

DATA_PATH_KEYS = ("data.path", "data.eval_path")
PATH_KEYS = {"model.name_or_path", "parallel.plan", "task.resume", "adapter.path", "backend.ds_config"}
PATH_KEYS |= {"data.chat_template", *DATA_PATH_KEYS}


def input_paths(values: Mapping[str, Any]) -> dict[str, Path]:
    """The files and folders that a job with these config values reads, by key, with links followed."""
    paths = {}
    for key in sorted(PATH_KEYS):
        name = setting(values, key)
        if name and isinstance(name, str) and os.path.exists(os.path.expanduser(name)):
            paths[key] = Path(name).expanduser().resolve()
    return paths


def input_stamps(values: Mapping[str, Any]) -> dict[str, dict[str, tuple[int, int]]]:
    """The stamps of each input's files, by key. Only data is read from the folders below its own."""
    return {
        key: stamps([path, *path.glob("**/*" if key in DATA_PATH_KEYS else "*")])
        for key, path in input_paths(values).items()
    }


def stamps(files: Iterable[Path]) -> dict[str, tuple[int, int]]:
    """Each file's size and modification time, by its path and in the order of those."""
    stats = {str(file): file.stat() for file in sorted(files) if file.is_file()}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def setting(values: Mapping[str, Any], key: str) -> Any:
    """The value of a dotted key, or None. The config may be of another release, or one that was refused."""
    section, _, name = key.rpartition(".")
    found = values.get(section) if section else values
    return found.get(name) if isinstance(found, Mapping) else None


def is_input(path: Path, config: Config) -> bool:
    """Whether this file is the job's plan or DeepSpeed config, which the job must then not remove or overwrite.

    A user may edit either where an earlier job left it.
    """
    given = [config.parallel.plan, getattr(config.backend, "ds_config", None)]
    return any(Path(os.path.expanduser(name)).resolve() == path.resolve() for name in given if name)
