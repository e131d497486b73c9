"""Finds and loads the results under some folders."""

import os
from collections.abc import Iterable
from pathlib import Path

from parallelx.errors import UserError
from parallelx.result import FILE_NAME, Result

# What a job writes beside its result. These can be large, and hold no results.
JOB_FOLDERS = {"wandb", "logs", "model", ".hydra"}


def find_results(folders: Iterable[Path]) -> list[Path]:
    """Every result.json at or below `folders`, once each, in job order."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.exists():
            raise UserError(f"{folder} does not exist.")
        if folder.is_file():
            found.setdefault(folder.resolve(), folder)
        for parent, children, files in os.walk(folder):
            if FILE_NAME in files:
                path = Path(parent, FILE_NAME)
                found.setdefault(path.resolve(), path)
                children[:] = set(children) - JOB_FOLDERS
            children.sort(key=lambda name: name.zfill(12) if name.isdigit() else name)
    return list(found.values())


def load_results(paths: Iterable[Path]) -> tuple[list[Result], list[str]]:
    """The results that can be read, and a sentence for each that cannot."""
    results, unreadable = [], []
    for path in paths:
        try:
            results.append(Result.load(path))
        except UserError as error:
            unreadable.append(str(error))
    return results, unreadable
