"""A batch: the keyword arguments of one call of a model, and which of them belong to which rows."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args

import torch

from parallelx.data import media
from parallelx.utils.trees import leaves, map_tensors

ModelInputs = dict[str, Any]
IGNORED_LABEL = -100
# The entry of a batch of preferences that has each row's score under the reference model.
REFERENCE_SCORES = "reference_scores"

# What a loss is the mean over. Most decoders shift their labels, and so never predict a row's first.
Targets = Literal["labels", "shifted labels", "rows"]
TARGETS: tuple[Targets, ...] = get_args(Targets)

# These run along the sequence and have no rows, whatever their length.
_POSITIONS = ("cache_position", "logits_to_keep")
_PLAIN = (type(None), bool, int, float, str, torch.dtype)


class Batch(dict[str, Any]):
    """Model inputs that can be sliced by rows.

    An entry either has a row for each example, belongs to images or audio, or is an option that every slice gets.
    `config` is the model's, whose placeholder tokens say which row each image belongs to.
    """

    def __init__(self, inputs: Mapping[str, Any], config: Any = None) -> None:
        super().__init__(inputs)
        self.config = config
        self.rows = batch_rows(self)

    def row_dim(self, name: str) -> int | None:
        """The dim along which the entry has one row for each example; None if it has none."""
        value = self[name]
        if name in _POSITIONS or name in self.media_names:
            return None
        if isinstance(value, torch.Tensor):
            dim = _row_dim(name, value)
            return dim if value.ndim and value.shape[dim] == self.rows else None
        # A list may hold an id or a weight for each row, for the user's loss; or the numbers of some layers.
        is_option = name.startswith("output_") or name.endswith("_layer")
        return 0 if isinstance(value, list) and len(value) == self.rows and not is_option else None

    def is_option(self, name: str) -> bool:
        """Whether the entry holds for any rows: a setting, a scalar, or one row that serves them all."""
        if name in self.media_names or self.row_dim(name) is not None:
            return False
        value = self[name]
        if isinstance(value, torch.Tensor):
            return name in _POSITIONS or not value.ndim or value.shape[_row_dim(name, value)] == 1
        return all(isinstance(leaf, _PLAIN) for leaf in leaves(value))

    @functools.cached_property
    def media_names(self) -> list[str]:
        return media.entry_names(self, self.config)

    @functools.cached_property
    def indivisible(self) -> str | None:
        """Why the batch cannot be sliced by rows; None if it can."""
        for name, value in self.items():
            if name.startswith("cu_seq") and value is not None:
                return f"{name} describes the batch as a whole"
            if self.row_dim(name) is None and not self.is_option(name) and name not in self._media_bounds:
                return f"{name} has neither one row nor one for each example"
        return None

    def take(self, start: int, stop: int) -> "Batch":
        """Rows [start, stop), with their images and with every option."""
        if (start, stop) == (0, self.rows):
            return self
        taken = {}
        for name, value in self.items():
            if bounds := self._media_bounds.get(name):
                # A model takes rows without images only if it is given no such argument.
                if bounds[start] < bounds[stop]:
                    taken[name] = value[bounds[start] : bounds[stop]]
            elif (dim := self.row_dim(name)) is None:
                taken[name] = value
            else:
                taken[name] = value[:, start:stop] if dim else value[start:stop]
        return Batch(taken, self.config)

    def reordered(self, order: list[int]) -> "Batch":
        """The same rows in another order, for a batch without images or audio."""
        entries = dict(self)
        for name, value in self.items():
            if (dim := self.row_dim(name)) is None:
                continue
            if isinstance(value, list):
                entries[name] = [value[row] for row in order]
            else:
                entries[name] = value.index_select(dim, torch.tensor(order).to(value.device, non_blocking=True))
        return Batch(entries, self.config)

    def count(self, targets: Targets) -> int:
        """How many terms a loss over `targets` has. Without class labels, it has one for each row."""
        labels = self.get("labels")
        if targets == "rows" or not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return self.rows
        if targets == "shifted labels" and labels.ndim > 1:
            labels = labels[..., 1:] if self.get("shift_labels") is None else self["shift_labels"]
        return int((labels != IGNORED_LABEL).sum())

    def to(self, device: torch.device) -> "Batch":
        return Batch(map_tensors(lambda value: value.to(device), dict(self)), self.config)

    def cloned(self) -> "Batch":
        """A copy for one call of a model or a loss, which may write into what it is given."""
        return Batch(map_tensors(torch.clone, dict(self)), self.config)

    def with_options(self, **options: Any) -> "Batch":
        return Batch({**self, **options}, self.config)

    def __getattr__(self, name: str) -> Any:
        """Entries are attributes too, as in the batches that transformers' tokenizers return."""
        if name not in self:
            raise AttributeError(name)
        return self[name]

    @functools.cached_property
    def _media_bounds(self) -> dict[str, list[int]]:
        return media.bounds_by_row(self, self.config) if self.media_names else {}


def batch_rows(batch: Mapping[str, Any]) -> int:
    """How many examples the batch has. A tensor with one row, such as position ids, may serve them all."""
    for name in ("input_ids", "inputs_embeds"):
        if isinstance(batch.get(name), torch.Tensor):
            return len(batch[name])
    sizes = [
        value.shape[_row_dim(name, value)]
        for name, value in batch.items()
        if isinstance(value, torch.Tensor) and value.ndim and name not in _POSITIONS
    ]
    return max(sizes, default=0)


def batch_tokens(batch: ModelInputs) -> int:
    """Tokens that are not padding; 0 for images and audio."""
    if "input_ids" not in batch:
        return 0
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def sum_of_labels(batch: ModelInputs) -> int:
    """The sum of the target ids: a checksum that batching, padding and packing leave as it is."""
    labels = batch.get("labels")
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return 0
    return int(labels[labels != IGNORED_LABEL].sum())


def place(batch: ModelInputs, device: torch.device, dtype: torch.dtype) -> ModelInputs:
    """The batch on `device`, with the model's floating-point inputs in `dtype`. Scores need more than 16 bits."""
    placed = map_tensors(lambda value: value.to(device, dtype if value.is_floating_point() else None), batch)
    if REFERENCE_SCORES in batch:
        placed[REFERENCE_SCORES] = batch[REFERENCE_SCORES].to(device, torch.promote_types(dtype, torch.float32))
    return placed


def without_scores(batch: Mapping[str, Any]) -> ModelInputs:
    return {name: value for name, value in batch.items() if name != REFERENCE_SCORES}


def _row_dim(name: str, value: torch.Tensor) -> int:
    """The dim of the rows: 0, except in M-RoPE's position ids, whose shape is (3, rows, length)."""
    return 1 if name == "position_ids" and value.ndim == 3 else 0


def pack(rows: list[list[dict[str, torch.Tensor]]], pad_token_id: int) -> ModelInputs:
    """A batch with several documents in each row, which transformers keeps apart by their restarting positions.

    It has no attention mask: the padding is one more document.
    """
    lengths = [sum(len(document["input_ids"]) for document in row) for row in rows]
    batch: dict[str, list[torch.Tensor]] = {"input_ids": [], "position_ids": [], "labels": []}
    for row, length in zip(rows, lengths, strict=True):
        missing = (max(lengths) - length,)
        row = [*row, {"input_ids": torch.full(missing, pad_token_id), "labels": torch.full(missing, IGNORED_LABEL)}]
        for name in ("input_ids", "labels"):
            batch[name].append(torch.cat([document[name] for document in row]))
        batch["position_ids"].append(torch.cat([torch.arange(len(document["labels"])) for document in row]))
    return {name: torch.stack(values) for name, values in batch.items()}
