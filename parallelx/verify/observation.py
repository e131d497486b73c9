"""What one run of a task produced: tensors on disk, small values, and a fingerprint of each tensor."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from parallelx.checkpoint.files import flush_to_disk
from parallelx.jobs.job import NamedTensors
from parallelx.utils import progress

_FINGERPRINT = 64
_LARGE_FILE_BYTES = 2**20


@dataclass
class Observation:
    """Ranks other than 0 have no folder: they keep only fingerprints, which show whether replicas agree."""

    folder: Path | None
    values: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, Any] = field(default_factory=dict)
    stored: dict[str, str] = field(default_factory=dict)

    def record(self, name: str, tensor: torch.Tensor, *, store: bool = True) -> None:
        tensor = tensor.detach().cpu().contiguous()
        self.fingerprints[name] = _fingerprint(tensor).numpy()
        if store and self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.stored[name] = f"{len(self.stored)}.safetensors"
            save_file({"tensor": tensor}, self.folder / self.stored[name])

    def record_all(self, prefix: str, tensors: NamedTensors, *, store: bool = True) -> None:
        for name, tensor in tensors:
            self.record(f"{prefix}.{name}", tensor, store=store)

    def flush(self) -> None:
        """Put the large files on disk now. The kernel would do so half a minute later, during the timing."""
        for path in self.folder.glob("*.safetensors") if self.folder else ():
            if path.stat().st_size >= _LARGE_FILE_BYTES:
                flush_to_disk(path)
                progress.report()

    def get(self, name: str) -> torch.Tensor | None:
        return self[name] if name in self.stored else None

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> torch.Tensor:
        assert self.folder is not None
        return load_file(self.folder / self.stored[name])["tensor"]

    def names(self, prefix: str) -> list[str]:
        """What was recorded under `prefix`, without it."""
        return [name.removeprefix(f"{prefix}.") for name in self.stored if name.startswith(f"{prefix}.")]


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A position-weighted checksum of each of 64 runs of values, so that a permutation changes it."""
    flat = tensor.view(-1).to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(1e4, 1e4, -1e4)
    length = max(1, math.ceil(len(flat) / _FINGERPRINT))
    whole = len(flat) - len(flat) % length
    weights = torch.arange(length, dtype=flat.dtype).mul_(0.7548776662).frac_().sub_(0.5)
    weights += weights.sign() * 0.5
    return torch.cat(
        [flat[:whole].view(-1, length) @ weights, (flat[whole:] @ weights[: len(flat) - whole]).view(1)]
    ).double()
