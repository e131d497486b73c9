"""What one run of a task produced: tensors on disk, small values, and a fingerprint of each tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parallelx.utils import progress
from parallelx.utils.files import flush_to_disk
from parallelx.verdict.record.tensor_file import Reader, StoredTensor, TensorFile, fingerprint

_LARGE_FILE_BYTES = 2**20
_SLOW_DISK_BYTES_PER_SECOND = 10e6


@dataclass
class Observation:
    """Tensors and values by name.

    Ranks other than 0 have no folder. They keep only fingerprints, which show whether replicas agree.
    """

    folder: Path | None
    values: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, Any] = field(default_factory=dict)
    stored: dict[str, StoredTensor] = field(default_factory=dict)
    # Without one, the file `tensors` in the folder.
    file: TensorFile | None = None

    def __post_init__(self) -> None:
        if self.folder and not self.file:
            self.file = TensorFile(self.folder / "tensors")

    def record(self, name: str, tensor: torch.Tensor, *, store: bool = True) -> None:
        tensor = tensor.detach().cpu().contiguous()
        progress.report()
        self.fingerprints[name] = fingerprint(tensor)
        if store:
            self.store(name, tensor)

    def store(self, name: str, tensor: torch.Tensor) -> None:
        """Keep a tensor that is not compared between ranks."""
        if self.file:
            self.stored[name] = self.file.keep(tensor)

    def store_rows(self, name: str, tensor: torch.Tensor, *, first: int, total: int) -> None:
        """Keep some rows of a tensor that has `total`. The first of them must come first."""
        if self.file and first:
            self.stored[name].write_rows(first, tensor)
        elif self.file:
            self.stored[name] = self.file.keep(tensor, total)

    def record_all(self, prefix: str, tensors: Iterable[tuple[str, torch.Tensor]], *, store: bool = True) -> None:
        for name, tensor in tensors:
            self.record(f"{prefix}.{name}", tensor, store=store)

    def flush(self) -> None:
        """Put a large file on disk now. The kernel would do so half a minute later, during the timing."""
        if self.file and self.file.size >= _LARGE_FILE_BYTES:
            with progress.waiting("writing the record to disk", at_most=self.file.size / _SLOW_DISK_BYTES_PER_SECOND):
                flush_to_disk(self.file.path)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.stored[name]()

    def outputs(self) -> dict[str, StoredTensor]:
        """The model's outputs, whose names are the value `outputs`."""
        return {name: self.stored[name] for name in self.values["outputs"]}

    def readers(self, prefix: str) -> dict[str, Reader]:
        """The tensors under `prefix`, each to be read when it is needed."""
        start = f"{prefix}."
        return {name.removeprefix(start): read for name, read in self.stored.items() if name.startswith(start)}
