"""The keys that name a file or folder for a job to read."""

import os
from pathlib import Path

from parallelx.config.schema import Config

DATA_PATH_KEYS = ("data.path", "data.eval_path")
PATH_KEYS = {"model.name_or_path", "parallel.plan", "task.resume", "adapter.path", "backend.ds_config"}
PATH_KEYS |= {"data.chat_template", *DATA_PATH_KEYS}


def is_input(path: Path, config: Config) -> bool:
    """Whether this file is the job's plan or DeepSpeed config, which the job must then not remove or overwrite.

    A user may edit either where an earlier job left it.
    """
    given = [config.parallel.plan, getattr(config.backend, "ds_config", None)]
    return any(Path(os.path.expanduser(name)).resolve() == path.resolve() for name in given if name)
