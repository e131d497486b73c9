"""The names of a checkpoint's files, and the writing and reading of those that hold no shards."""

import contextlib
import copy
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors.torch import save_file

from parallelx.checkpoint import checksums
from parallelx.errors import UserError
from parallelx.utils import progress
from parallelx.utils.trees import raw_bytes

# Of the training state. Format 1, which is still read, had the optimizer's tensors whole.
FORMAT = 2
TRAINING = "training"
# The two sets of tensors: the stem of their files if they are whole, and their folder in training/ if in shards.
MODEL, OPTIMIZER = "model", "optimizer"
SHAPES, STATE = "shapes.json", "state.json"
# The key, in the state and in each file of shards, of a text that only the files of one save share.
SAVE_ID = "save id"
# The key, in the state, of the names of the files beside it.
BESIDE_STATE = "files"
# The writer holds one file's tensors at a time.
FILE_BYTES = 2**30
# A disk that is slower than this, after a first minute, is taken to hang.
_SLOWEST_BYTES_PER_SECOND = 2**20


@dataclass
class _ParameterGroup:
    settings: dict[str, Any]
    parameters: list[str]


_STATE_KEYS: dict[str, TypeAdapter] = {
    "optimizer": TypeAdapter(str),
    "groups": TypeAdapter(list[_ParameterGroup]),
    "counters": TypeAdapter(dict[str, dict[str, Any]]),
    "updates": TypeAdapter(dict[str, int]),
    "extra": TypeAdapter(dict[str, Any]),
}


def writing(size: int) -> contextlib.AbstractContextManager[None]:
    """Count as a job's progress for as long as `size` bytes may take, since neither a write nor fsync reports any."""
    return progress.waiting("writing the checkpoint", at_most=60 + size / _SLOWEST_BYTES_PER_SECOND)


def write_file(path: Path, tensors: dict[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> None:
    """Write one safetensors file. Its checksum is taken from the tensors in memory, so a bad write shows too."""
    metadata = {"format": "pt", **(metadata or {})}
    raw = [(name, tensor.shape, [raw_bytes(tensor)]) for name, tensor in tensors.items()]
    save_file(tensors, path, metadata=metadata | {checksums.CHECKSUM: checksums.of_tensors(raw, metadata)})
    checksums.sort_metadata(path)


def in_files(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    """Copy tensors to the host, one file's worth at a time. Each dict is emptied before the next is filled."""
    pending: dict[str, torch.Tensor] = {}
    total = 0
    for name, tensor in tensors:
        if pending and total // FILE_BYTES < (total + tensor.nbytes) // FILE_BYTES:
            yield pending
            pending.clear()
        pending[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        total += tensor.nbytes
    yield pending


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Write tensors to safetensors as transformers lays them out: one file, or several and an index."""
    folder.mkdir(parents=True, exist_ok=True)
    files: list[list[str]] = []
    total = 0
    for contents in in_files(tensors):
        size = sum(tensor.nbytes for tensor in contents.values())
        with writing(size):
            write_file(folder / f"{stem}-{len(files)}.partial", contents)
        files.append(list(contents))
        total += size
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


def read_training_state(folder: Path, *needed: str) -> dict[str, Any]:
    """state.json, which must have the `needed` keys. Raises UserError if it is missing or damaged."""
    path = folder / TRAINING / STATE
    try:
        state = json.loads(path.read_bytes())
        is_later = state["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{folder} has no training state ({error}). Save one with task=train task.save=true."
        ) from error
    if is_later:
        raise UserError(f"{path} has format {state['format']}, from a later release. Upgrade parallelx.")
    if "groups" in state:
        needed += ("optimizer", "counters")
    for key in [*needed, *state.keys() & _STATE_KEYS.keys()]:
        try:
            _STATE_KEYS[key].validate_python(state.get(key))
        except ValidationError as error:
            problem = "is not as it was saved" if key in state else "is missing"
            raise UserError(
                f'In {path}, "{key}" {problem}. Copy the file again, or load the weights alone with model={folder}.'
            ) from error
    checksums.verify_state(state, path)
    return state


def folder_checksum(folder: Path) -> int:
    """A checksum of the training state and of the end of each weights file: enough to tell one save from another."""
    total = 0
    for pattern in ("model*.safetensors", "adapter_model*.safetensors", f"{TRAINING}/{STATE}"):
        for path in sorted(folder.glob(pattern)):
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**20))
                total = zlib.crc32(file.read(), total)
    return total
