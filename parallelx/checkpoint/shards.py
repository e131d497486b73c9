"""Tensors that lie in chunks, in the safetensors files of many ranks.

The files are laid out as `torch.distributed.checkpoint` lays out sharded safetensors, so its reader and its
consolidation take them. `shapes.json` is ours: without it, a lost file would pass for a smaller tensor. So is the id
that each file shares with `state.json`: without it, a file that a copy has left from another save would pass.
"""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from parallelx.checkpoint.files import (
    OPTIMIZER,
    SAVE_ID,
    SHAPES,
    STATE,
    TRAINING,
    flush_to_disk,
    in_files,
    write_file,
    writing,
)
from parallelx.errors import UserError
from parallelx.models.cut import Cut
from parallelx.models.shard import Chunk, Shard, box
from parallelx.models.stored import StoredWeights

_PLACES, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


def write_chunks(path: Path, chunks: Mapping[str, Chunk], save_id: str) -> None:
    """Write one chunk of each named tensor, and wait until the disk has them."""
    places = json.dumps({name: {_OFFSETS: chunk.offsets} for name, chunk in chunks.items()})
    values = {name: chunk.values.cpu().contiguous() for name, chunk in chunks.items()}
    write_file(path, values, {"DCP_VERSION": "1.0", _PLACES: places, SAVE_ID: save_id})
    flush_to_disk(path)


def shard_file(rank: int, number: int) -> str:
    return f"rank{rank:05}-{number:03}.safetensors"


def write_as_one_rank(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], save_id: str) -> None:
    """Write whole tensors, as they arrive, into the files that a single rank would write."""
    folder.mkdir(parents=True)
    shapes: dict[str, torch.Size] = {}
    for number, contents in enumerate(in_files(tensors)):
        shapes |= {name: tensor.shape for name, tensor in contents.items()}
        with writing(sum(tensor.nbytes for tensor in contents.values())):
            write_chunks(
                folder / shard_file(0, number), {name: Shard.of(contents[name]).stored for name in contents}, save_id
            )
    (folder / SHAPES).write_text(json.dumps(shapes))


class ShardedTensors:
    """Reads any part of the tensors in a folder of shards, whatever layout wrote them."""

    def __init__(self, folder: Path) -> None:
        try:
            self.shapes = {name: tuple(shape) for name, shape in json.loads((folder / SHAPES).read_bytes()).items()}
            # For each tensor, the file that has the chunk at each offset.
            self._files: dict[str, dict[tuple[int, ...], StoredWeights]] = {name: {} for name in self.shapes}
            save_id = json.loads((folder.parent / STATE).read_bytes())[SAVE_ID]
            for path in folder.glob("*.safetensors"):
                file = StoredWeights([path])
                if file.metadata[SAVE_ID] != save_id:
                    raise UserError(
                        f"{path} and the {STATE} above it are of different saves. Copy the whole folder again."
                    )
                for name, place in json.loads(file.metadata[_PLACES]).items():
                    self._files[name][tuple(place[_OFFSETS])] = file
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"{folder} is damaged ({error!r}). Copy the whole folder again.") from error
        for name, shape in self.shapes.items():
            if sum(math.prod(file.shapes[name]) for file in self._files[name].values()) != math.prod(shape):
                raise UserError(f"{folder} has lost a file with a part of {name}. Copy the whole folder again.")

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def dtype(self, name: str) -> torch.dtype | None:
        """None for a tensor without elements, which has no chunk."""
        return next((file.read(name).dtype for file in self._files[name].values()), None)

    def read(self, name: str, cut: Cut | None = None, rank: int = 0) -> torch.Tensor:
        whole = torch.empty(self.shapes[name], dtype=self.dtype(name))
        self.fill(name, Shard.of(whole))
        return cut.take(whole, rank) if cut else whole

    def fill(self, name: str, shard: Shard) -> None:
        if self.shapes[name] != shard.shape:
            raise UserError(f"The checkpoint's {name} has shape {self.shapes[name]}, not {shard.shape}.")
        files, wanted = self._files[name], shard.chunks()
        saved = [_box(offsets, file.shapes[name]) for offsets, file in files.items()]
        tensor = TensorStorageMetadata(TensorProperties(), torch.Size(shard.shape), saved)
        for item in create_read_items_for_chunk_list(name, tensor, [_box(at, each.shape) for at, each in wanted]):
            assert item.dest_index.index is not None and item.storage_index.offset is not None
            values = box(wanted[item.dest_index.index].values, item.dest_offsets, item.lengths)
            files[tuple(item.storage_index.offset)].fill_chunk(name, Chunk(tuple(item.storage_offsets), values))


CheckpointTensors = ShardedTensors | StoredWeights


def stored_dtype(stored: CheckpointTensors, name: str) -> torch.dtype | None:
    return stored.dtype(name) if isinstance(stored, ShardedTensors) else stored.read(name).dtype


def open_tensors(checkpoint: Path, part: str) -> CheckpointTensors:
    """A checkpoint's weights or its optimizer's tensors, be they in shards or whole."""
    if (checkpoint / TRAINING / part).is_dir():
        return ShardedTensors(checkpoint / TRAINING / part)
    return StoredWeights.in_folder(checkpoint / TRAINING if part == OPTIMIZER else checkpoint, part)


def _box(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
