"""Writes a checkpoint folder so that a save which does not finish leaves the earlier one whole."""

import contextlib
import copy
import ctypes
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from parallelx.errors import UserError
from parallelx.utils import progress

# Of the training state, which lies in this subfolder. What needs no shards is written as the first release did.
WHOLE_FORMAT, SHARDED_FORMAT = 1, 2
TRAINING = "training"
# The two sets of tensors: the stem of their files if they are whole, and their folder in training/ if in shards.
MODEL, OPTIMIZER = "model", "optimizer"
SHAPES = "shapes.json"
# The writer holds one file's tensors at a time.
FILE_BYTES = 2**30
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
# A disk that is slower than this, after a first minute, is taken to hang.
_SLOWEST_BYTES_PER_SECOND = 2**20


def writing(size: int) -> contextlib.AbstractContextManager[None]:
    """Count as a job's progress for as long as `size` bytes may take, since neither a write nor fsync reports any."""
    return progress.waiting("writing the checkpoint", at_most=60 + size / _SLOWEST_BYTES_PER_SECOND)


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Write tensors to safetensors as transformers lays them out: one file, or several and an index."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    total = 0

    def flush() -> None:
        with writing(sum(tensor.nbytes for tensor in pending.values())):
            save_file(pending, folder / f"{stem}-{len(files)}.partial", metadata={"format": "pt"})
        files.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and total // FILE_BYTES < (total + tensor.nbytes) // FILE_BYTES:
            flush()
        pending[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        total += tensor.nbytes
    flush()
    weight_map: dict[str, str] = {}
    for number, names in enumerate(files):
        file = f"{stem}-{number + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else f"{stem}.safetensors"
        (folder / f"{stem}-{number}.partial").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(files) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_description(folder: Path, model: Any, dtype: torch.dtype) -> None:
    """Write the config files that `from_pretrained` reads."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype
    config.save_pretrained(folder)
    if model.can_generate():
        # Not save_pretrained, which refuses the odd settings that some published models carry.
        model.generation_config.to_json_file(folder / "generation_config.json")


def read_training_state(folder: Path) -> dict[str, Any]:
    path = folder / TRAINING / "state.json"
    try:
        state = json.loads(path.read_bytes())
        version = state["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder} has no training state ({error}). Save one with task=train task.save=true."
        ) from error
    if version > SHARDED_FORMAT:
        raise UserError(f"{path} has format {version}, from a later release. Upgrade parallelx.")
    return state


def folder_checksum(folder: Path) -> int:
    """Of the training state and the end of each file of weights: enough to tell one save from another."""
    total = 0
    for pattern in ("model*.safetensors", "adapter_model*.safetensors", f"{TRAINING}/state.json"):
        for path in sorted(folder.glob(pattern)):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**20))
                total = zlib.crc32(file.read(), total)
    return total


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


def partial_name(folder: Path) -> str:
    """A name that no save has had, so a machine that finds it shares the disk, and has no stale cache of it."""
    return f".{folder.name}.partial-{secrets.token_hex(8)}"


def make_partial(folder: Path, partial: Path) -> None:
    """Make the empty folder `partial`, and remove those that killed saves to `folder` have left."""
    marks = ("config.json", "adapter_config.json", "*/adapter_model.*", f"{TRAINING}/{MODEL}/{SHAPES}")
    is_checkpoint = any(any(folder.glob(mark)) for mark in marks)
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not is_checkpoint)):
        raise UserError(
            f"{folder} holds something other than a checkpoint, and saving would replace it. Choose another."
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    for path in folder.parent.iterdir():
        if path.name.startswith(f".{folder.name}.partial"):
            remove(path)
    partial.mkdir()


def commit(partial: Path, folder: Path) -> None:
    """Put `partial` in the place of `folder`, once it is all on disk. The earlier one may be left as `partial`."""
    _carry_over(folder, partial)
    for path in [*partial.rglob("*"), partial]:
        flush_to_disk(path)
    _swap(partial, folder)
    flush_to_disk(folder.parent)


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _carry_over(old: Path, new: Path) -> None:
    """Keep what else the user has in the folder, such as a tokenizer, but no weights of the earlier save."""
    stale = [old / TRAINING]
    # An adapter that is saved beside its base model does not replace that.
    if (new / "config.json").exists():
        stale += old.glob("model*.safetensors*")
    elif (new / TRAINING / MODEL).is_dir():
        stale += [*old.glob("adapter_model.*"), *(path.parent for path in old.glob("*/adapter_model.*"))]
    for path in old.iterdir() if old.exists() else ():
        if path not in stale and not (new / path.name).exists():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, new / path.name)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(partial: Path, folder: Path) -> None:
    if not folder.exists():
        partial.rename(folder)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(partial), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0:
        return
    # Without an atomic exchange (NFS, macOS), a kill between these two renames leaves the earlier save here.
    earlier = folder.with_name(f"{folder.name}.earlier")
    shutil.rmtree(earlier, ignore_errors=True)
    folder.rename(earlier)
    partial.rename(folder)
    shutil.rmtree(earlier)
