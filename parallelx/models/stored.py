"""Reads tensors, or shards of them, from safetensors files."""

import json
import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from parallelx.errors import UserError, first_line
from parallelx.models.cut import Chunk, Shard
from parallelx.utils import progress

# A mapped file's pages count as this process's memory, so a tensor is mapped anew for about this many values.
_SLAB = 2**22


def damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is missing, truncated or damaged ({first_line(error)}). Download or copy it again.")


class StoredWeights:
    """Tensors in safetensors files. Files are mapped, so only the pages of a shard are read."""

    def __init__(self, files: list[Path]) -> None:
        self.places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    self.metadata |= file.metadata() or {}
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        self.places[key] = (path, key)
                        self.shapes[key] = tuple(file.get_slice(key).get_shape())
            except (SafetensorError, OSError) as error:
                raise damaged(path, error) from error

    @classmethod
    def in_folder(cls, folder: Path, stem: str = "model") -> "StoredWeights":
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if single.exists():
            return cls([single])
        if not index.exists() and not any(folder.glob(f"{stem}-*-of-*.safetensors")):
            return cls([])
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(index, error) from error
        return cls([folder / name for name in sorted(names)])

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def read(self, name: str) -> torch.Tensor:
        path, key = self.places[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def fill(self, name: str, shard: Shard) -> None:
        if self.shapes[name] != shard.shape:
            raise UserError(f"{name} in {self.places[name][0]} has shape {self.shapes[name]}, not {shard.shape}.")
        for chunk in shard.chunks():
            self.fill_chunk(name, chunk)

    def fill_chunk(self, name: str, chunk: Chunk) -> None:
        """Copy a box of the stored tensor into `chunk`, a few rows at a time."""
        if not chunk.offsets:
            chunk.values.copy_(self.read(name))
            return
        first, *others = chunk.offsets
        rows = max(1, _SLAB // math.prod(self.shapes[name][1:]))
        for number, slab in enumerate(chunk.values.split(rows)):
            stored = Chunk((first + number * rows, *others), slab).within(self.read(name))
            if slab.ndim == 2 and slab.stride(1) > 1:
                # torch transposes in blocks only into contiguous memory, which is three times as fast.
                slab.T.copy_(stored.T.contiguous())
            else:
                slab.copy_(stored)
            progress.report()
