"""Reads a kept record, and refuses one that is damaged or from a later release."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from parallelx.check.folder import KEPT_INDEX, KEPT_TENSORS
from parallelx.check.kept import FORMAT, KeptRun, KeptStep, Ref, checksum_of, checksum_of_file
from parallelx.errors import UserError, first_line
from parallelx.verdict.record.tensor_file import StoredTensor, TensorFile


@dataclass
class Record:
    """`label` is what messages call it."""

    label: str
    run: KeptRun
    file: TensorFile

    @classmethod
    def load(cls, label: str, folder: Path) -> "Record":
        index, tensors = folder / KEPT_INDEX, folder / KEPT_TENSORS
        try:
            stored = json.loads(index.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise _damaged(index, first_line(error)) from error
        if not isinstance(stored, dict) or type(stored.get("format")) is not int:
            raise UserError(f"{index} is not a record of `parallelx check --keep-record`: it has no format number.")
        if stored["format"] > FORMAT:
            raise UserError(f"{index} has format {stored['format']}, from a later release. Upgrade parallelx.")
        checksums: Any = stored.get("checksums") if isinstance(stored.get("checksums"), dict) else {}
        if checksums.get("run") != checksum_of(stored.get("run")):
            raise _damaged(index, "its checksum is wrong")
        try:
            run = TypeAdapter(KeptRun).validate_python(stored["run"])
            if checksums.get("tensors") != checksum_of_file(tensors):
                raise _damaged(tensors, "its checksum is wrong")
        except ValidationError as error:
            raise _damaged(index, ".".join(map(str, error.errors()[0]["loc"]))) from error
        except OSError as error:
            raise _damaged(tensors, error.strerror) from error
        if not run.steps or not all(_fits(each, tensors.stat().st_size) for each in _refs_in(run)):
            raise _damaged(index, "it does not describe its tensors")
        return cls(label, run, TensorFile(tensors))

    @property
    def rounding(self) -> torch.dtype:
        return getattr(torch, self.run.rounding)

    def stored(self, ref: Ref) -> torch.Tensor:
        return StoredTensor(self.file, ref.offset, ref.shape, getattr(torch, ref.dtype))()

    def read(self, ref: Ref) -> torch.Tensor:
        return self.stored(ref).double()

    def overflow_in(self, step: KeptStep) -> str | None:
        """The last parameter whose gradient is NaN or infinite, which is where the backward first made one."""
        gradients = ((name, each.gradient) for name, each in reversed(step.parameters.items()) if each.gradient)
        return next((name for name, each in gradients if not self.read(each.sketch).isfinite().all()), None)

    def updates_before(self, step: KeptStep) -> int | None:
        """How many updates the optimizer has counted when the step starts, if it counts them."""
        updates = [each.update for each in step.parameters.values() if each.update]
        counts = [int(each.counters["step"]) for each in updates if "step" in each.counters]
        return max(counts, default=None)


def _damaged(path: Path, why: object) -> UserError:
    return UserError(f"{path} is damaged ({why}). Copy the record again, or check again with --keep-record.")


def _refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list | dict) or hasattr(value, "__dataclass_fields__"):
        inner = value if isinstance(value, list) else (value if isinstance(value, dict) else vars(value)).values()
        for each in inner:
            yield from _refs_in(each)


def _fits(ref: Ref, size: int) -> bool:
    dtype = getattr(torch, ref.dtype, None)
    if not isinstance(dtype, torch.dtype) or min(ref.offset, *ref.shape, 0) < 0:
        return False
    return ref.offset + math.prod(ref.shape) * dtype.itemsize <= size
