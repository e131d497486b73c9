"""Tensors that lie in chunks, in the safetensors files of many ranks.

The files are laid out as `torch.distributed.checkpoint` lays out sharded safetensors, so its reader and its
consolidation take them. `shapes.json` is added: without it, a lost file would pass for a smaller tensor. So is the id
that each file shares with `state.json`: without it, a file that a copy has left from another save would pass.
"""

import collections
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, metadata
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from parallelx.checkpoint import files
from parallelx.checkpoint.files import OPTIMIZER, SAVE_ID, SHAPES, STATE, TRAINING, write_file
from parallelx.errors import UserError
from parallelx.models.cut import Chunk, Shard, box
from parallelx.models.stored import StoredWeights
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.serialize import aligned
from parallelx.utils.files import flush_to_disk
from parallelx.utils.gpu import is_gpu, synchronize
from parallelx.utils.machine import map_huge_pages

_PLACES, _OFFSETS = "DCP_SHARDING_INFO", "saved_offsets"


def _write_chunks(path: Path, chunks: Mapping[str, Chunk], save_id: str) -> None:
    """Write one chunk of each named tensor, and wait until the disk has them."""
    places = json.dumps({name: {_OFFSETS: chunk.offsets} for name, chunk in chunks.items()})
    values = {name: chunk.values.cpu().contiguous() for name, chunk in chunks.items()}
    write_file(path, values, {"DCP_VERSION": "1.0", _PLACES: places, SAVE_ID: save_id})
    flush_to_disk(path)


def _shard_file(rank: int, number: int) -> str:
    return f"rank{rank:05}-{number:03}.safetensors"


def write_as_one_rank(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], save_id: str) -> None:
    """Write whole tensors, as they arrive, into the files that a single rank would write."""
    folder.mkdir(parents=True)
    shapes: dict[str, torch.Size] = {}
    for number, contents in enumerate(files.in_files(tensors)):
        shapes |= {name: tensor.shape for name, tensor in contents.items()}
        with files.writing(sum(tensor.nbytes for tensor in contents.values())):
            path = folder / _shard_file(0, number)
            _write_chunks(path, {name: Shard.of(tensor).stored for name, tensor in contents.items()}, save_id)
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
                        f"{path} and the {STATE} above it come from different saves. Copy the whole folder again."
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

    def read(self, name: str) -> torch.Tensor:
        whole = torch.empty(self.shapes[name], dtype=self.dtype(name))
        self.fill(name, Shard.of(whole))
        return whole

    def fill(self, name: str, shard: Shard) -> None:
        if self.shapes[name] != shard.shape:
            raise UserError(f"The checkpoint's {name} has shape {self.shapes[name]}, not {shard.shape}.")
        files, wanted = self._files[name], shard.chunks()
        saved = [_box(offsets, file.shapes[name]) for offsets, file in files.items()]
        tensor = metadata.TensorStorageMetadata(metadata.TensorProperties(), torch.Size(shard.shape), saved)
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


def _box(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


# For each part of a checkpoint, such as the optimizer, the whole shape of each tensor.
_Shapes = dict[str, dict[str, tuple[int, ...]]]


class _Offer(NamedTuple):
    """A chunk that a rank could write."""

    part: str
    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype


class ShardWriter:
    """Plans a rank's files, copies them aside and writes them. It keeps the plan and the memory for the next save."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._planned_for: tuple[list[_Offer], _Shapes] | None = None
        self._buffers: dict[str, torch.Tensor] = {}

    def plan(self, parts: Mapping[str, Mapping[str, Shard]]) -> None:
        """Choose this rank's chunks, as views of its shards of each part's tensors. All ranks call this together."""
        chunks = {
            _Offer(part, name, chunk.offsets, tuple(chunk.values.shape), chunk.values.dtype): chunk
            for part, shards in parts.items()
            for name, shard in shards.items()
            for chunk in shard.chunks(disjoint=True)
        }
        shapes = {part: {name: shard.shape for name, shard in shards.items()} for part, shards in parts.items()}
        if any(self._world.gather_objects(self._planned_for != (list(chunks), shapes))):
            self._divide(list(chunks), shapes)
        self._chunks = {path: {offer.name: chunks[offer] for offer in offers} for path, offers in self._files.items()}

    def stage(self, device: torch.device) -> None:
        """Replace the views by copies in host memory, so that training can continue."""
        sizes = {path: [aligned(_bytes(offer)) for offer in offers] for path, offers in self._files.items()}
        self._buffers = {path: kept for path, kept in self._buffers.items() if len(kept) == sum(sizes.get(path, []))}
        for path, chunks in self._chunks.items():
            # One buffer for a whole file, since torch rounds every allocation of pinned memory up to a power of two.
            if path not in self._buffers:
                self._buffers[path] = _host_buffer(sum(sizes[path]), device)
            for (name, chunk), room in zip(chunks.items(), self._buffers[path].split(sizes[path]), strict=True):
                copy = room[: chunk.values.nbytes].view(chunk.values.dtype).view(chunk.values.shape)
                chunks[name] = Chunk(chunk.offsets, copy.copy_(chunk.values, non_blocking=True))
        synchronize(device)

    def write(self, checkpoint: Path, save_id: str) -> None:
        training = checkpoint / TRAINING
        training.mkdir(exist_ok=True)
        for part, shapes in self._shapes.items():
            (training / part).mkdir(exist_ok=True)
            if self._world.rank == 0:
                (training / part / SHAPES).write_text(json.dumps(shapes))
        for path, chunks in self._chunks.items():
            _write_chunks(training / path, chunks, save_id)

    def _divide(self, offers: list[_Offer], shapes: _Shapes) -> None:
        """torch's planner gives each chunk to the least busy rank that has it, and proves that they tile the whole."""
        ranks = self._world.gather_objects((offers, shapes))
        self._shapes = {part: dict(collections.ChainMap(*(each[part] for _, each in ranks))) for part in shapes}
        plans = [SavePlan([self._item(offer) for offer in offered]) for offered, _ in ranks]
        try:
            plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
        except ValueError as error:
            message = f"The ranks' shards do not add up to whole tensors ({error})."
            raise UserError(f"{message} Build and step the optimizer alike on every rank.") from error
        kept = [{item.index for item in plan.items} for plan in plans]
        own = [[each for each in offered if _index(each) in kept[rank]] for rank, (offered, _) in enumerate(ranks)]
        self._files = _pack(own[self._world.rank], self._world.rank)
        self.total_bytes = sum(map(_bytes, itertools.chain(*own)))
        self._planned_for = offers, shapes

    def _item(self, offer: _Offer) -> WriteItem:
        whole = torch.Size(self._shapes[offer.part][offer.name])
        tensor = TensorWriteData(_box(offer.offsets, offer.sizes), metadata.TensorProperties(offer.dtype), whole)
        return WriteItem(_index(offer), WriteItemType.SHARD, tensor_data=tensor)


def _pack(offers: list[_Offer], rank: int) -> dict[str, list[_Offer]]:
    """Put each chunk in the first file with room. It goes by its tensor's name, so a file has one of each tensor."""
    packed: dict[str, dict[str, _Offer]] = collections.defaultdict(dict)
    sizes: collections.Counter[str] = collections.Counter()
    for offer in offers:
        for number in itertools.count():
            path = f"{offer.part}/{_shard_file(rank, number)}"
            fits = not packed[path] or sizes[path] + aligned(_bytes(offer)) <= files.FILE_BYTES
            if fits and offer.name not in packed[path]:
                packed[path][offer.name] = offer
                sizes[path] += aligned(_bytes(offer))
                break
    return {path: list(named.values()) for path, named in packed.items()}


def _index(offer: _Offer) -> metadata.MetadataIndex:
    return metadata.MetadataIndex(f"{offer.part}/{offer.name}", offer.offsets)


def _bytes(offer: _Offer) -> int:
    return torch.Size(offer.sizes).numel() * offer.dtype.itemsize


def _host_buffer(size: int, device: torch.device) -> torch.Tensor:
    """Memory that `device` copies to fast, also the first time."""
    if is_gpu(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.frombuffer(map_huge_pages(size), dtype=torch.uint8)[:size]
