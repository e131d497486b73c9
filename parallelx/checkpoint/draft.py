"""The folder that all ranks write a checkpoint into, before it takes the earlier one's place."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from parallelx.checkpoint import replacing
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together


class Draft:
    """A folder beside the checkpoint's, which all ranks create together.

    The first rank alone commits or discards it. `is_shared` is whether every rank sees it.
    """

    def __init__(self, folder: Path, world: Group, removes: tuple[str, ...]) -> None:
        """`removes` are the patterns of the weights that the save takes away, with no file of that kind instead."""
        self.folder, self._is_first = folder.resolve(), world.rank == 0
        self._working_folder: Path | None = None
        with contextlib.suppress(FileNotFoundError):
            self._working_folder = Path.cwd()
        self.path = self.folder.with_name(world.gather_objects(replacing.partial_name(self.folder))[0])
        raise_together(world, self.on_first_rank(lambda: replacing.make_partial(self.folder, self.path, removes)))
        self.is_shared = all(world.gather_objects(os.path.isdir(self.path)))

    @property
    def save_id(self) -> str:
        return self.path.name.rpartition("-")[2]

    def attempt(self, write: Callable[[], object]) -> str | None:
        """Call `write`, and return what went wrong, if anything did."""
        try:
            write()
        except (OSError, SafetensorError) as error:
            return self.failure(error)
        except UserError as error:
            return str(error)
        return None

    def on_first_rank(self, write: Callable[[], object]) -> str | None:
        return self.attempt(write) if self._is_first else None

    def commit(self) -> str | None:
        return self.on_first_rank(lambda: replacing.commit(self.path, self.folder))

    def discard(self) -> None:
        """Remove the draft or, once that is committed, the earlier checkpoint."""
        if self._working_folder and self._working_folder.is_relative_to(self.folder):
            # Or the process would stay in the folder that is removed.
            os.chdir(self._working_folder)
        self.on_first_rank(lambda: replacing.remove(self.path))

    def failure(self, error: Exception) -> str:
        return f"The checkpoint could not be written to {self.folder} ({error}). Any earlier one there is whole."
