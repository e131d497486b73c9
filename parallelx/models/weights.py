"""Sources of weights. Each hands out one tensor's share at a time, so no rank holds the whole model."""

import json
import math
import zlib
from pathlib import Path
from typing import Protocol

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from parallelx.errors import UserError
from parallelx.models.cut import Cut
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, output_dim, owner, stored_buffers


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, cut: Cut | None = None, rank: int = 0) -> torch.Tensor:
        """The tensor `name`, or rank's share of it. It may be a view of the source: copy it to keep it."""


class HeldWeights:
    """The weights of a model that is already in memory. Each is let go once it has been read."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, cut: Cut | None = None, rank: int = 0) -> torch.Tensor:
        whole = self._tensors.pop(name)
        return cut.take(whole, rank) if cut else whole


class RandomWeights:
    """Seeded by name, so every process draws the same values. No bias is zero and no norm is one: those hide bugs."""

    _CHUNK = 2**22

    def __init__(self, meta_model: nn.Module, seed: int) -> None:
        self._seed = seed
        self._shapes = {name: parameter.shape for name, parameter in meta_model.named_parameters()}
        self._moments = {name: _moments(*owner(meta_model, name)) for name in self._shapes}

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str, cut: Cut | None = None, rank: int = 0) -> torch.Tensor:
        shape = self._shapes[name]
        if cut is None or math.prod(shape) <= self._CHUNK:
            whole = self._rows(name, 0, shape[0] if shape else 1).view(shape)
            return cut.take(whole, rank) if cut else whole
        if cut.dim == 0 and len(cut.ranges[rank]) <= 4:
            pieces = [self._rows(name, start, stop) for start, stop in cut.ranges[rank]]
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return cut.take(self._rows(name, 0, shape[0]), rank)

    def _rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Rows come in chunks with a seed each, so a rank can draw its share of a large embedding alone."""
        shape = self._shapes[name] or (1,)
        step = max(1, self._CHUNK // max(1, math.prod(shape[1:])))
        first = start - start % step
        rows = torch.empty(min(shape[0], math.ceil(stop / step) * step) - first, *shape[1:], dtype=torch.float32)
        for offset, chunk in enumerate(rows.split(step)):
            seed = zlib.crc32(f"{self._seed} {name} {first // step + offset}".encode())
            chunk.normal_(*self._moments[name], generator=torch.Generator().manual_seed(seed))
        return rows[start - first : stop - first]


def _moments(module: nn.Module, attribute: str) -> tuple[float, float]:
    """A mean and deviation that keep activations near one, whatever the model's width."""
    shape = getattr(module, attribute).shape
    is_norm = "norm" in type(module).__name__.lower()
    if "bias" in attribute or is_norm or sum(size > 1 for size in shape) <= 1:
        return (1.0 if "bias" not in attribute and (is_norm or len(shape) <= 1) else 0.0), 0.1
    if isinstance(module, nn.modules.conv._ConvNd):
        return 0.0, math.prod(shape[1:]) ** -0.5
    fan_in = shape[0] if output_dim(module) == 1 else shape[-1]
    return 0.0, 0.6 * max(fan_in, 16) ** -0.5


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


class PretrainedWeights:
    """A checkpoint under the model's own parameter names. What it lacks, such as a new head, is drawn at random."""

    def __init__(self, spec: ModelSpec, meta_model: nn.Module, scratch: Path) -> None:
        stored = StoredWeights.in_folder(spec.folder(weights=True))
        self._random = RandomWeights(meta_model, spec.seed)
        self._sources: dict[str, tuple[StoredWeights, str]] = {}
        wanted = aliases(meta_model) | {name: [name] for name in stored_buffers(meta_model)}
        shapes = {name: tuple(tensor.shape) for name, tensor in meta_model.state_dict().items()}
        for name, names in wanted.items():
            keys = (key for alias in names for key in _spellings(alias, str(meta_model.base_model_prefix)))
            key = next((key for key in keys if stored.shapes.get(key) == shapes[name]), None)
            if key is not None:
                self._sources[name] = (stored, key)
        if unresolved := [name for name in aliases(meta_model) if name not in self._sources]:
            converted = StoredWeights([_convert(spec, [*wanted.keys() - self._sources.keys()], scratch)])
            self._sources |= {name: (converted, name) for name in converted.places}
        self.missing = [name for name in unresolved if name not in self._sources]

    def __contains__(self, name: str) -> bool:
        return name in self._sources or name in self._random

    def read(self, name: str, cut: Cut | None = None, rank: int = 0) -> torch.Tensor:
        source, key = self._sources.get(name, (self._random, name))
        return source.read(key, cut, rank)


def _spellings(name: str, prefix: str) -> list[str]:
    """The keys under which checkpoints store a parameter: with or without the base model's prefix, or as TF did."""
    old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
    return [key for form in (name, old) for key in (form, form.removeprefix(f"{prefix}."), f"{prefix}.{form}")]


def _convert(spec: ModelSpec, names: list[str], scratch: Path) -> Path:
    """Have transformers rename, fuse or unpickle the tensors that cannot be read in place, once per machine."""
    path = scratch / f"converted-{zlib.crc32(repr(spec).encode()):x}.safetensors"
    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            model, missing = spec.from_pretrained(dtype="auto")
            state = model.state_dict()
            partial = path.with_suffix(".partial")
            save_file({name: state[name].contiguous() for name in names if name not in missing}, partial)
            partial.replace(path)
    return path


def weights_of(spec: ModelSpec, meta_model: nn.Module, scratch: Path) -> Weights:
    return PretrainedWeights(spec, meta_model, scratch) if spec.pretrained else RandomWeights(meta_model, spec.seed)
