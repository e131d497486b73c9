"""Takes a batch a few rows at a time, for a reference that has no room for the activations of all."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from parallelx.data.batch import IGNORED_LABEL, ModelInputs


@dataclass
class RowParts:
    """Cuts a batch into parts of `size` rows. With `size` None, the batch stays whole."""

    size: int | None = None
    # Whether the first label of each row is no target, because the model predicts the next token.
    shifts_labels: bool = False
    # The rows of the part that is running.
    current: slice | None = None

    def of(self, batch: ModelInputs) -> Iterator[ModelInputs]:
        rows = count_rows(batch)
        try:
            for self.current in self.spans(rows):  # noqa: B020 (a routing replay reads it)
                yield take_rows(batch, self.current) if self.size else batch
        finally:
            self.current = None

    def spans(self, rows: int) -> list[slice]:
        size = self.size or rows
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]

    def share(self, part: ModelInputs, batch: ModelInputs) -> float:
        """How much of a mean over the batch's targets is the part's."""
        return self._targets(part) / max(1, self._targets(batch)) if self.size else 1.0

    def is_mean(self, loss_of: Callable[[ModelInputs], float], batch: ModelInputs, limit: float) -> bool:
        """Whether the loss is a mean over the targets, unlike one with a router's term. Two rows show it."""
        if count_rows(batch) < 2 or not is_by_rows(batch):
            return False
        pair = {name: value.clone() for name, value in take_rows(batch, slice(0, 2)).items()}
        if pair["labels"].ndim == 2 and not pair["labels"].is_floating_point():
            # Rows with equally many targets would hide a wrong count.
            targets = pair["labels"][0].ne(IGNORED_LABEL).nonzero()
            pair["labels"][0, targets[1 + 2 * len(targets) // 3 :]] = IGNORED_LABEL
            # So would a first label that is ignored, which counts only if the model does not shift them.
            pair["labels"][1, 0] = pair["labels"].max()
        rows, by_row = [take_rows(pair, slice(row, row + 1)) for row in range(2)], replace(self, size=1)
        summed = sum(share * loss_of(row) for row in rows if (share := by_row.share(row, pair)))
        return abs(summed - (whole := loss_of(pair))) <= limit * abs(whole)

    def _targets(self, batch: ModelInputs) -> int:
        labels = batch["labels"]
        return int((labels[..., 1:] if self.shifts_labels else labels).ne(IGNORED_LABEL).sum())


def rows_of(inputs: Mapping[str, Any]) -> torch.Tensor:
    """The input by which a batch's rows are told apart."""
    if inputs.get("input_ids") is not None:
        return inputs["input_ids"]
    return next(value for value in inputs.values() if isinstance(value, torch.Tensor))


def count_rows(inputs: Mapping[str, Any]) -> int:
    return len(rows_of(inputs))


def is_by_rows(inputs: Mapping[str, Any]) -> bool:
    """Whether every input has one entry for each row, so that `take_rows` can cut them all."""
    rows = count_rows(inputs)
    return all(len(value) == rows for value in inputs.values())


def take_rows(batch: ModelInputs, rows: slice | list[int]) -> ModelInputs:
    return {name: value[rows] if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
