"""Divides a checkpoint's tensors among the ranks that hold them, so that each value is written once."""

import collections
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from parallelx.checkpoint import files
from parallelx.checkpoint.shards import shard_file, write_chunks
from parallelx.errors import UserError
from parallelx.models.shard import Chunk, Shard
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.serialize import aligned
from parallelx.utils.gpu import is_gpu, synchronize
from parallelx.utils.huge_pages import map_huge_pages

# For each part of a checkpoint, such as the optimizer, what this rank stores of each tensor.
Parts = Mapping[str, Mapping[str, Shard]]
Shapes = dict[str, dict[str, tuple[int, ...]]]


@dataclass
class RankFiles:
    """What one rank writes. Paths are relative to training/."""

    chunks: dict[str, dict[str, Chunk]]
    # Of every rank's tensors. The first rank writes them.
    shapes: Shapes
    is_first: bool
    # Of all ranks together.
    total_bytes: int

    def write(self, checkpoint: Path, save_id: str) -> None:
        training = checkpoint / files.TRAINING
        training.mkdir(exist_ok=True)
        for part, shapes in self.shapes.items():
            (training / part).mkdir(exist_ok=True)
            if self.is_first:
                (training / part / files.SHAPES).write_text(json.dumps(shapes))
        for path, chunks in self.chunks.items():
            write_chunks(training / path, chunks, save_id)


class _Offer(NamedTuple):
    """A chunk that a rank could write."""

    part: str
    name: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype


class ShardWriter:
    """Plans a rank's files, and copies them aside. It keeps the plan and the copy's memory for the next save."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._planned_for: tuple[list[_Offer], Shapes] | None = None
        self._buffers: dict[str, torch.Tensor] = {}

    def plan(self, parts: Parts) -> RankFiles:
        """This rank's files, whose chunks are views of the live tensors. All ranks call this together."""
        chunks = {
            _Offer(part, name, chunk.offsets, tuple(chunk.values.shape), chunk.values.dtype): chunk
            for part, shards in parts.items()
            for name, shard in shards.items()
            for chunk in shard.chunks(disjoint=True)
        }
        shapes = {part: {name: shard.shape for name, shard in shards.items()} for part, shards in parts.items()}
        if any(self._world.gather_objects(self._planned_for != (list(chunks), shapes))):
            self._divide(list(chunks), shapes)
        own = {path: {offer.name: chunks[offer] for offer in offers} for path, offers in self._files.items()}
        return RankFiles(own, self._shapes, self._world.rank == 0, self._total_bytes)

    def stage(self, live: RankFiles, device: torch.device) -> RankFiles:
        """The same files from a copy in host memory, so that training can continue. The next call overwrites it."""
        sizes = {path: [aligned(each.values.nbytes) for each in own.values()] for path, own in live.chunks.items()}
        self._buffers = {path: kept for path, kept in self._buffers.items() if len(kept) == sum(sizes.get(path, []))}
        staged: dict[str, dict[str, Chunk]] = {path: {} for path in live.chunks}
        for path, chunks in live.chunks.items():
            # One buffer for a whole file, since torch rounds every piece of pinned memory up to a power of two.
            if path not in self._buffers:
                self._buffers[path] = _host_buffer(sum(sizes[path]), device)
            for (name, chunk), room in zip(chunks.items(), self._buffers[path].split(sizes[path]), strict=True):
                copy = room[: chunk.values.nbytes].view(chunk.values.dtype).view(chunk.values.shape)
                staged[path][name] = Chunk(chunk.offsets, copy.copy_(chunk.values, non_blocking=True))
        synchronize(device)
        return replace(live, chunks=staged)

    def _divide(self, offers: list[_Offer], shapes: Shapes) -> None:
        """torch's planner gives each chunk to the least busy rank that has it, and proves that they tile the whole."""
        ranks = self._world.gather_objects((offers, shapes))
        self._shapes = {part: dict(collections.ChainMap(*(each[part] for _, each in ranks))) for part in shapes}
        plans = [SavePlan([self._item(offer) for offer in offered]) for offered, _ in ranks]
        try:
            plans, _ = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
        except ValueError as error:
            message = f"The ranks' parts do not make whole tensors ({error})."
            raise UserError(f"{message} Build and step the optimizer alike on every rank.") from error
        kept = [{item.index for item in plan.items} for plan in plans]
        own = [[each for each in offered if _index(each) in kept[rank]] for rank, (offered, _) in enumerate(ranks)]
        self._files = _pack(own[self._world.rank], self._world.rank)
        self._total_bytes = sum(map(_bytes, itertools.chain(*own)))
        self._planned_for = offers, shapes

    def _item(self, offer: _Offer) -> WriteItem:
        chunk = ChunkStorageMetadata(torch.Size(offer.offsets), torch.Size(offer.sizes))
        whole = torch.Size(self._shapes[offer.part][offer.name])
        tensor = TensorWriteData(chunk, TensorProperties(offer.dtype), whole)
        return WriteItem(_index(offer), WriteItemType.SHARD, tensor_data=tensor)


def _pack(offers: list[_Offer], rank: int) -> dict[str, list[_Offer]]:
    """Put each chunk in the first file with room. It goes by its tensor's name, so a file has one of each tensor."""
    packed: dict[str, dict[str, _Offer]] = collections.defaultdict(dict)
    sizes: collections.Counter[str] = collections.Counter()
    for offer in offers:
        for number in itertools.count():
            path = f"{offer.part}/{shard_file(rank, number)}"
            fits = not packed[path] or sizes[path] + aligned(_bytes(offer)) <= files.FILE_BYTES
            if fits and offer.name not in packed[path]:
                packed[path][offer.name] = offer
                sizes[path] += aligned(_bytes(offer))
                break
    return {path: list(named.values()) for path, named in packed.items()}


def _index(offer: _Offer) -> MetadataIndex:
    return MetadataIndex(f"{offer.part}/{offer.name}", offer.offsets)


def _bytes(offer: _Offer) -> int:
    return torch.Size(offer.sizes).numel() * offer.dtype.itemsize


def _host_buffer(size: int, device: torch.device) -> torch.Tensor:
    """Memory that `device` copies to fast, also the first time."""
    if is_gpu(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.frombuffer(map_huge_pages(size), dtype=torch.uint8)[:size]
