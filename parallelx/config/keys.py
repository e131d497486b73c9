"""Lists the schema's keys, for `--help`, tab completion and suggestions."""

import ast
import functools
import inspect
import itertools
import typing
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from parallelx.config.schema import Config


class Key(NamedTuple):
    """A dotted key, with the class and the attribute that hold it."""

    name: str
    section: type[BaseModel]
    attribute: str

    @property
    def annotation(self) -> Any:
        return self.section.model_fields[self.attribute].annotation

    @property
    def default(self) -> Any:
        return self.section.model_fields[self.attribute].default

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
        yield (key := Key(prefix + (field.alias or attribute), section, attribute))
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
