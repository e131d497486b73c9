"""Reads tensors, or shares of them, from safetensors files."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from parallelx.errors import UserError
from parallelx.models.cut import Cut


class StoredWeights:
    """Tensors in safetensors files. Files are mapped, so only the pages of a share are read."""

    def __init__(self, files: list[Path]) -> None:
        self.places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        self.places[key] = (path, key)
                        self.shapes[key] = tuple(file.get_slice(key).get_shape())
            except (SafetensorError, OSError) as error:
                raise UserError(
                    f"{path} is missing, truncated or damaged ({error}). Download or copy it again."
                ) from error

    @classmethod
    def in_folder(cls, folder: Path, stem: str = "model") -> "StoredWeights":
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if single.exists() or not index.exists():
            return cls([single] * single.exists())
        return cls([folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))])

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def read(self, name: str, cut: Cut | None = None, rank: int = 0) -> torch.Tensor:
        path, key = self.places[name]
        with safe_open(path, "pt") as file:
            whole = file.get_tensor(key)
        return cut.take(whole, rank) if cut else whole
