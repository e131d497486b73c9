"""Replaces a checkpoint folder in one step, so that a save which does not finish leaves the earlier one whole."""

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from parallelx.checkpoint.checksums import has_checksum
from parallelx.checkpoint.files import MODEL, OPTIMIZER, SHAPES, STATE, TRAINING, writing
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Clock, Group
from parallelx.parallel.comm.together import raise_together
from parallelx.utils.files import flush_to_disk

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PICKLES = ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json")


class Draft:
    """A folder beside the checkpoint's, which all ranks create together. The first rank commits or discards it."""

    def __init__(self, folder: Path, world: Group, removes: tuple[str, ...] = ()) -> None:
        """`removes` are the patterns of the weights that the save takes away, with no file of that kind instead."""
        self.folder, self.world = folder.resolve(), world
        # What has gone wrong on this rank. It then attempts nothing more.
        self.failure: str | None = None
        self._working_folder: Path | None = None
        with contextlib.suppress(FileNotFoundError):
            self._working_folder = Path.cwd()
        # The name is new, so a machine that finds it must share the disk, and can have no stale cache of it.
        self.save_id: str = world.gather_objects(secrets.token_hex(8))[0]
        self.path = self.folder.with_name(f".{self.folder.name}.partial-{self.save_id}")
        self.on_first_rank(lambda: self._create(removes))
        raise_together(world, self.failure)
        self.is_shared = all(world.gather_objects(os.path.isdir(self.path)))

    def attempt(self, write: Callable[[], object], catching: Any = (OSError, SafetensorError)) -> None:
        """Call `write`, and keep its error as `failure`, since the other ranks still count on this one."""
        try:
            if not self.failure:
                write()
        except UserError as error:
            self.failure = str(error)
        except catching as error:
            self.failure = (
                f"The checkpoint could not be written to {self.folder} ({error}). Any earlier one there is intact."
            )

    def on_first_rank(self, write: Callable[[], object]) -> None:
        if self.world.rank == 0:
            self.attempt(write)

    @contextlib.contextmanager
    def committing(self) -> Iterator[Path]:
        """Commit after the block, or raise any rank's failure on all."""
        size = 0
        try:
            yield self.path
            raise_together(self.world, self.failure)
            if self.world.rank == 0:
                size = sum(path.stat().st_size for path in self.path.rglob("*"))
            size = self.world.gather_objects(size)[0]
            with writing(size):
                self.on_first_rank(self.commit)
                raise_together(self.world, self.failure)
        finally:
            with writing(size):
                self.discard()

    def commit(self) -> None:
        """Put the draft in the folder's place, once it is all on disk. The earlier one may be left at `path`."""
        if self.folder.exists():
            outdated = _outdated(self.folder, self.path)
            complete_draft(self.folder, self.path)
            _flush_folder(self.path)
            _exchange(self.path, self.folder)
            # The script runs on during a background save, and may have added files since.
            _carry_over(self.path, self.folder, outdated)
        else:
            _flush_folder(self.path)
            self.path.rename(self.folder)
        flush_to_disk(self.folder.parent)

    def discard(self) -> None:
        """Remove the draft or, once that is committed, the earlier checkpoint."""
        if self._working_folder and self._working_folder.is_relative_to(self.folder):
            # Or the process would stay in the folder that is removed.
            os.chdir(self._working_folder)
        if self.world.rank == 0:
            shutil.rmtree(self.path, ignore_errors=True)

    def _create(self, removes: tuple[str, ...]) -> None:
        """Make the empty draft, and remove those that killed saves have left."""
        folder = self.folder
        if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not _is_checkpoint(folder))):
            raise UserError(
                f"{folder} holds something other than a checkpoint, and saving would replace it. Choose another."
            )
        foreign = sorted(path for pattern in removes for path in folder.glob(pattern) if not has_checksum(path))
        if foreign and not (folder / TRAINING / STATE).exists():
            raise UserError(
                f"{foreign[0]} holds weights that another program saved, and this save would remove them. Choose "
                "another folder."
            )
        folder.parent.mkdir(parents=True, exist_ok=True)
        for path in folder.parent.iterdir():
            if path.name.startswith(f".{folder.name}.partial-"):
                shutil.rmtree(path, ignore_errors=True)
        self.path.mkdir()


def replacing(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """For one process: an empty folder that takes the place of `folder`, in one step, if the block ends well."""
    cpu = torch.device("cpu")
    return Draft(folder, Group(None, cpu, Clock(cpu))).committing()


def complete_draft(folder: Path, draft: Path) -> None:
    """Add the files that a commit keeps of `folder`, so that the draft can be checked as its user will find it."""
    if not folder.exists():
        return
    # peft writes a blank model card, and the folder may have the user's.
    if (folder / "README.md").exists():
        (draft / "README.md").unlink(missing_ok=True)
    _carry_over(folder, draft, _outdated(folder, draft))


def final_name(folder: Path) -> str:
    """The folder's name, or for a draft the one that it has once it is committed."""
    name, is_draft, _ = folder.name.partition(".partial-")
    return name.removeprefix(".") if is_draft else name


@contextlib.contextmanager
def unreplaced(folder: Path, world: Group) -> Iterator[None]:
    """Around all ranks' reading of `folder`. Raises if a save replaced it meanwhile, as they then have parts of two."""
    before = _write_times(folder)
    yield
    error = f"A save replaced {folder} while it was being read, so the weights may be a mix of two. Load it again."
    raise_together(world, error if _write_times(folder) != before else None)


def removed_weights(*, is_adapter: bool, in_shards: bool) -> tuple[str, ...]:
    """The weights that a save removes, lest a loader take them for its own, and that it puts nothing in place of."""
    if is_adapter:
        return ("adapter_model.*",) if in_shards else ()
    whole = (f"{MODEL}.safetensors", f"{MODEL}-?????-of-*.safetensors", "model.safetensors-*", *_PICKLES)
    return ("adapter_model.*", *whole) if in_shards else ("adapter_model.*",)


def _is_checkpoint(folder: Path) -> bool:
    marks = (*_tensor_files(MODEL), "adapter_config.json", "*/adapter_model.*", f"{TRAINING}/{MODEL}/{SHAPES}")
    config = folder / "config.json"
    return any(any(folder.glob(mark)) for mark in marks) or (config.is_file() and b"model_type" in config.read_bytes())


def _tensor_files(stem: str) -> tuple[str, ...]:
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json", f"{stem}-?????-of-*.safetensors"


def _outdated(old: Path, new: Path) -> set[Path]:
    """The files of the earlier save that a loader would take for part of the new one, relative to the folder."""
    patterns = [f"{TRAINING}/{name}" for name in (STATE, MODEL, OPTIMIZER)]
    for stem in (OPTIMIZER, "generators", "trained"):
        patterns += _tensor_files(f"{TRAINING}/{stem}")
    # An adapter that is saved beside its base model does not replace that.
    if (new / "config.json").exists():
        patterns += [*_tensor_files(MODEL), "model.safetensors-*", "adapter_config.json", "adapter_model.*"]
        if (new / TRAINING / MODEL).is_dir():
            patterns += _PICKLES
    found = [path for pattern in patterns for path in old.glob(pattern)]
    for config in new.rglob("adapter_config.json"):
        found += (old / config.parent.relative_to(new)).glob("adapter_model.*")
    return {path.relative_to(old) for path in found}


def _carry_over(old: Path, new: Path, outdated: set[Path], within: Path = Path()) -> None:
    """Keep what else the user has in the folder, such as a tokenizer. Hard links keep a log that is open going."""
    for name in {within / path.name for path in (old / within).iterdir()} - outdated:
        source, target = old / name, new / name
        if source.is_dir() and not source.is_symlink():
            # A training/ that held only outdated files is not kept.
            if name != Path(TRAINING) or {name / path.name for path in source.iterdir()} - outdated:
                target.mkdir(source.stat().st_mode | 0o700, exist_ok=True)
                _carry_over(old, new, outdated, name)
        elif not os.path.lexists(target):
            try:
                os.link(source, target, follow_symlinks=False)
            except OSError:
                shutil.copy2(source, target, follow_symlinks=False)


def _flush_folder(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            flush_to_disk(path)


def _exchange(partial: Path, folder: Path) -> None:
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(partial), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0:
        return
    # Without an atomic exchange (NFS, macOS), a kill between the first two renames leaves the earlier save here.
    earlier = folder.with_name(f"{folder.name}.earlier")
    if os.path.lexists(earlier):
        earlier = earlier.with_name(f"{earlier.name}-{secrets.token_hex(4)}")
    folder.rename(earlier)
    partial.rename(folder)
    earlier.rename(partial)


def _write_times(folder: Path) -> dict[Path, int]:
    times = {}
    for pattern in ("*.safetensors", "*/adapter_model.*", f"{TRAINING}/{STATE}"):
        for path in folder.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                times[path] = path.stat().st_mtime_ns
    return times
