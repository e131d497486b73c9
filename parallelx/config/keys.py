"""Lists the schema's keys, for `--help`, tab completion and suggestions."""

import ast
import functools
import inspect
import itertools
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from parallelx.config.schema import Config


class Key(NamedTuple):
    """A dotted key, with the class and the attribute that hold it."""

    name: str
    section: type[BaseModel]
    attribute: str
    annotation: Any
    default: Any

    @property
    def is_section(self) -> bool:
        return isinstance(self.default, BaseModel)

    @property
    def choices(self) -> list[str]:
        """Its values, if they are few."""
        if typing.get_origin(self.annotation) is Literal:
            return list(typing.get_args(self.annotation))
        return ["true", "false"] if self.annotation is bool else []

    @property
    def meaning(self) -> str:
        """The docstring under the attribute, or else that of a section's class."""
        own = _docstrings(self.section).get(self.attribute)
        return own or inspect.cleandoc(self.default.__doc__ if self.is_section else "")


def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[Key]:
    """Each section comes before its own keys."""
    for attribute, field in section.model_fields.items():
        key = Key(prefix + (field.alias or attribute), section, attribute, field.annotation, field.default)
        yield key
        if key.is_section:
            yield from all_keys(type(key.default), f"{key.name}.")


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    """pydantic can read these too, but would do so in every process that imports the schema."""
    definition: Any = ast.parse(inspect.getsource(section)).body[0]
    return {
        ast.unparse(field.target): ast.literal_eval(text.value)
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


DATA_PATH_KEYS = ("data.path", "data.eval_path")
PATH_KEYS = {"model.name_or_path", "parallel.plan", "task.resume", "adapter.path", "backend.ds_config"}
PATH_KEYS |= {"data.chat_template", *DATA_PATH_KEYS}


def input_paths(values: Mapping[str, Any]) -> dict[str, Path]:
    """The files and folders that a job with these config values reads, by key, with links followed."""
    names = {key: setting(values, key) for key in sorted(PATH_KEYS)}
    paths = {key: os.path.expanduser(name) for key, name in names.items() if isinstance(name, str)}
    return {key: Path(path).resolve() for key, path in paths.items() if os.path.exists(path)}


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
    found: Any = values
    for part in key.split("."):
        found = found.get(part) if isinstance(found, Mapping) else None
    return found


def is_input(path: Path, config: Config) -> bool:
    """Whether this file is the job's plan or DeepSpeed config, which the job must then not remove or overwrite.

    A user may edit either where an earlier job left it.
    """
    given = [config.parallel.plan, getattr(config.backend, "ds_config", None)]
    return any(Path(os.path.expanduser(name)).resolve() == path.resolve() for name in given if name)
