"""Replaces a checkpoint folder in one step, so that a save which does not finish leaves the earlier one whole."""

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError

from parallelx.checkpoint.checksums import has_checksum
from parallelx.checkpoint.files import MODEL, OPTIMIZER, SHAPES, STATE, TRAINING, flush_to_disk, writing
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PICKLES = ("pytorch_model.bin", "pytorch_model-*-of-*.bin", "pytorch_model.bin.index.json")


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
        self.path = self.folder.with_name(world.gather_objects(partial_name(self.folder))[0])
        raise_together(world, self.on_first_rank(lambda: make_partial(self.folder, self.path, removes)))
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
        return self.on_first_rank(lambda: commit(self.path, self.folder))

    def discard(self) -> None:
        """Remove the draft or, once that is committed, the earlier checkpoint."""
        if self._working_folder and self._working_folder.is_relative_to(self.folder):
            # Or the process would stay in the folder that is removed.
            os.chdir(self._working_folder)
        self.on_first_rank(lambda: remove(self.path))

    def failure(self, error: Exception) -> str:
        return f"The checkpoint could not be written to {self.folder} ({error}). Any earlier one there is whole."


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder`, in one step, if the block ends well."""
    folder = folder.resolve()
    partial = folder.with_name(partial_name(folder))
    make_partial(folder, partial)
    try:
        yield partial
        with writing(sum(path.stat().st_size for path in partial.rglob("*"))):
            commit(partial, folder)
            remove(partial)
    finally:
        remove(partial)


@contextlib.contextmanager
def unreplaced(folder: Path, world: Group) -> Iterator[None]:
    """Around all ranks' reading of `folder`. Raises if a save replaced it meanwhile, as they then have parts of two."""
    before = _write_times(folder)
    yield
    error = f"A save replaced {folder} while it was being read, so the weights may be a mix of two. Load it again."
    raise_together(world, error if _write_times(folder) != before else None)


def partial_name(folder: Path) -> str:
    """A new name for a draft. A machine that finds it must share the disk, and can have no stale cache of it."""
    return f".{folder.name}.partial-{secrets.token_hex(8)}"


def removed_weights(*, is_adapter: bool, in_shards: bool) -> tuple[str, ...]:
    """The weights that a save removes, lest a loader take them for its own, and that it puts nothing in place of."""
    if is_adapter:
        return ("adapter_model.*",) if in_shards else ()
    whole = (f"{MODEL}.safetensors", f"{MODEL}-?????-of-*.safetensors", "model.safetensors-*", *_PICKLES)
    return ("adapter_model.*", *whole) if in_shards else ("adapter_model.*",)


def make_partial(folder: Path, partial: Path, removes: tuple[str, ...] = ()) -> None:
    """Make the empty folder `partial`, and remove those that killed saves to `folder` have left."""
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not _is_checkpoint(folder))):
        raise UserError(
            f"{folder} holds something other than a checkpoint, and saving would replace it. Choose another."
        )
    weights = sorted(path for pattern in removes for path in folder.glob(pattern))
    if (foreign := [path for path in weights if not has_checksum(path)]) and not (folder / TRAINING / STATE).exists():
        raise UserError(
            f"{foreign[0]} holds weights that another program saved, and this save would remove them. Choose another "
            "folder."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    for path in folder.parent.iterdir():
        if path.name.startswith(f".{folder.name}.partial-"):
            remove(path)
    partial.mkdir()


def commit(partial: Path, folder: Path) -> None:
    """Put `partial` in the place of `folder`, once it is all on disk. The earlier one may be left as `partial`."""
    if folder.exists():
        outdated = _outdated(folder, partial)
        # peft writes a blank model card, and the folder may have the user's.
        if (folder / "README.md").exists():
            (partial / "README.md").unlink(missing_ok=True)
        _carry_over(folder, partial, outdated)
        _flush_folder(partial)
        _exchange(partial, folder)
        # The script runs on during a background save, and may have added files since.
        _carry_over(partial, folder, outdated)
    else:
        _flush_folder(partial)
        partial.rename(folder)
    flush_to_disk(folder.parent)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _is_checkpoint(folder: Path) -> bool:
    marks = (*_tensor_files(MODEL), "adapter_config.json", "*/adapter_model.*", f"{TRAINING}/{MODEL}/{SHAPES}")
    config = folder / "config.json"
    return any(any(folder.glob(mark)) for mark in marks) or (config.is_file() and b"model_type" in config.read_bytes())


def _tensor_files(stem: str) -> tuple[str, ...]:
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json", f"{stem}-?????-of-*.safetensors"


def _outdated(old: Path, new: Path) -> set[Path]:
    """The files of the earlier save that a loader would take for part of the new one, relative to the folder."""
    training = [
        STATE,
        MODEL,
        OPTIMIZER,
        *_tensor_files(OPTIMIZER),
        *_tensor_files("generators"),
        *_tensor_files("trained"),
    ]
    patterns = [f"{TRAINING}/{name}" for name in training]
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
