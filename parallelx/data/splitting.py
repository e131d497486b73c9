"""Divides a batch among data ranks and micro-batches, so that every row counts exactly once."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, NoReturn

import torch

from parallelx.data.batch import IGNORED_LABEL, Batch, ModelInputs, Targets, batch_rows
from parallelx.errors import UserError
from parallelx.models.cut import spans


@dataclass(frozen=True)
class MicroBatch:
    """A micro-batch: the rows of one forward pass."""

    batch: Batch
    # All ranks run as many micro-batches, to make the same collective calls. A filler's rows do not count.
    is_filler: bool = False


@dataclass(frozen=True)
class DividedBatch:
    """A global batch as one data rank sees it."""

    # This rank's rows, or borrowed ones if it has none.
    own: Batch
    has_rows: bool
    # The most micro-batches that any rank's rows can form.
    most_microbatches: int
    # The number of targets in all ranks' rows.
    count: Callable[[Targets], int]
    # Returns all ranks' rows as one batch, and this rank's part of that. Local batches are gathered and padded for it.
    join: Callable[[], tuple[Batch, "DividedBatch"]]
    # Every data rank holds the whole batch, and that of the first counts.
    is_whole: bool = False
    # Each data rank was given its own rows, so only micro-batches cut them.
    is_local: bool = False
    # So many consecutive rows always stay together, as a preference pair's do.
    unit: int = 1

    def microbatches(self, count: int) -> list[MicroBatch]:
        """Copies of this rank's rows, in `count` micro-batches of nearly equal size. Fillers make up the count."""
        own, unit = self.own, self.unit
        real: list[MicroBatch] = []
        if self.has_rows and (filled := min(count, self.most_microbatches, 1 if own.indivisible else own.rows // unit)):
            real = [MicroBatch(own.take(a * unit, b * unit).cloned()) for a, b in spans(own.rows // unit, filled)]
        if len(real) == count:
            return real
        borrowed = own if self.is_whole or own.indivisible else own.take(0, unit)
        return real + [MicroBatch(borrowed.cloned(), is_filler=True) for _ in range(count - len(real))]


def split_batch(batch: Batch, *, rank: int, ranks: int, sizes: list[int] | None = None, unit: int = 1) -> DividedBatch:
    """Give each data rank consecutive units of rows: as many as the others, or `sizes[rank]`."""
    if batch.indivisible:
        return keep_whole(batch, rank=rank)
    sizes = sizes or [stop - start for start, stop in spans(batch.rows // unit, ranks)]
    start, stop = unit * sum(sizes[:rank]), unit * sum(sizes[: rank + 1])
    own = batch.take(start, stop) if start < stop else batch.take(0, unit)
    divided: DividedBatch = DividedBatch(
        own, start < stop, max(sizes), batch.count, lambda: (batch, divided), unit=unit
    )
    return divided


def keep_whole(batch: Batch, *, rank: int) -> DividedBatch:
    """Give the first data rank all rows, as one micro-batch. The others run the same rows as a filler."""
    divided: DividedBatch = DividedBatch(batch, rank == 0, 1, batch.count, lambda: (batch, divided), is_whole=True)
    return divided


def own_rows(rows: int, *, rank: int, ranks: int) -> slice:
    """The rows that `split_batch` gives a rank."""
    start, stop = spans(rows, ranks)[rank]
    return slice(start, stop) if start < stop else slice(0, 1)


def most_rows(batch: ModelInputs, ranks: int) -> int:
    return math.ceil(batch_rows(batch) / ranks)


# Outputs that a model may have kept from an earlier call, and so say nothing about a micro-batch. In older
# transformers, Qwen-VL and its kin return the position offsets of the last batch that had images.
STALE_OUTPUTS = ("rope_deltas",)


def join_outputs(outputs: list[Any], path: tuple[str, ...] = ()) -> Any:
    """Concatenate the tensors of like nested outputs along their rows. Of anything else, the first is kept."""
    present = [output for output in outputs if output is not None]
    first: Any = present[0] if present else None
    if isinstance(first, torch.Tensor):
        return torch.cat(present) if first.ndim and len(present) > 1 else first
    if isinstance(first, dict):
        # Only the micro-batches with images have their features.
        names = dict.fromkeys(name for output in present for name in output if name not in STALE_OUTPUTS)
        items = {name: join_outputs([dict(each).get(name) for each in present], (*path, name)) for name in names}
        kind: Any = type(first)
        return kind(**items) if is_dataclass(first) else items
    if type(first) in (tuple, list):
        # Most sequences have an entry for each layer, but an image tower's features have one for each image.
        is_tower_output = bool(path) and path[0].startswith(("image_", "video_", "audio_"))
        if is_tower_output and path[-1] not in ("hidden_states", "attentions"):
            return type(first)(item for output in present for item in output)
        return type(first)(join_outputs(list(column)) for column in zip(*present, strict=True))
    return first


def join_batches(batches: list[Batch], *, pad_left: bool | None = None) -> Batch:
    """The rows of all batches, in order. Shorter ones are padded on the side where the batches have padding."""
    batches = [batch for batch in batches if batch.rows]
    if len(batches) == 1:
        return batches[0]
    if pad_left is None:
        pad_left = is_left_padded(batches)
    batches = _with_masks(batches)
    names = dict.fromkeys(name for batch in batches for name in batch)
    return Batch({name: _join_entry(name, batches, pad_left) for name in names}, batches[0].config)


def _join_entry(name: str, batches: list[Batch], pad_left: bool) -> Any:
    values = [batch[name] for batch in batches if batch.get(name) is not None]
    if not values:
        return None
    if any(name in batch.media_names for batch in batches):
        return _concatenate(name, values, 0)
    if len(values) < len(batches):
        _refuse(f"only some have {name}")
    if name.startswith("cu_seq"):
        _refuse(f"each is packed, with its own {name}")
    # A batch of one row cannot tell a row from an option, so the largest decides.
    dim = max(batches, key=lambda batch: batch.rows).row_dim(name)
    if dim is None and all(_same(value, values[0]) for value in values):
        return values[0]
    dims = {batch.row_dim(name) for batch in batches} - {None}
    if dims and isinstance(values[0], list):
        return [item for value in values for item in value]
    if not isinstance(values[0], torch.Tensor) or not values[0].ndim:
        _refuse(f"they differ in {name}")
    if dims or all(batch.is_option(name) for batch in batches):
        dim = dims.pop() if dims else 0
        values = [_with_rows(name, value, dim or 0, batch.rows) for value, batch in zip(values, batches, strict=True)]
    elif len({len(value) / batch.rows for value, batch in zip(values, batches, strict=True)}) > 1:
        # One entry for each pair of rows, say, would be in proportion.
        _refuse(f"{name} does not have one entry for each row")
    return _concatenate(name, _padded(name, values, (dim or 0) + 1, batches[0].config, pad_left), dim or 0)


def _with_rows(name: str, value: torch.Tensor, dim: int, rows: int) -> torch.Tensor:
    if value.shape[dim] not in (1, rows):
        _refuse(f"{name} does not have one entry for each row")
    return value.expand(*value.shape[:dim], rows, *value.shape[dim + 1 :])


def _padded(name: str, values: list[torch.Tensor], dim: int, config: Any, pad_left: bool) -> list[torch.Tensor]:
    if values[0].ndim <= dim:
        return values
    filling = IGNORED_LABEL if name.endswith("labels") and not values[0].is_floating_point() else 0
    if name.endswith("input_ids") and config is not None:
        filling = getattr(config.get_text_config(), "pad_token_id", None) or 0
    length = max(value.shape[dim] for value in values)

    def padded(value: torch.Tensor) -> torch.Tensor:
        padding = value.new_full((*value.shape[:dim], length - value.shape[dim], *value.shape[dim + 1 :]), filling)
        return torch.cat([padding, value] if pad_left else [value, padding], dim)

    return [padded(value) for value in values]


def _with_masks(batches: list[Batch]) -> list[Batch]:
    """Give each batch an attention mask if it lacks one and the join will need it."""
    tokens: list[Any] = [batch.get("input_ids", batch.get("inputs_embeds")) for batch in batches]
    lengths = [each.shape[1] for each in tokens if each is not None]
    has_masks = [batch.get("attention_mask") is not None for batch in batches]
    if len(lengths) < len(batches) or all(has_masks) or (len(set(lengths)) == 1 and not any(has_masks)):
        return batches
    for batch in batches:
        # transformers finds packed documents by their positions only when it is given no mask.
        if batch.get("position_ids") is not None and (batch["position_ids"].diff() != 1).any():
            _refuse("they are packed to different lengths")
    return [
        batch if has_mask else batch.with_options(attention_mask=each.new_ones(each.shape[:2], dtype=torch.long))
        for batch, each, has_mask in zip(batches, tokens, has_masks, strict=True)
    ]


def is_left_padded(batches: list[Batch]) -> bool:
    masks = [batch["attention_mask"] for batch in batches if getattr(batch.get("attention_mask"), "ndim", 0) == 2]
    return all(mask[:, -1].all() for mask in masks) and not all(mask[:, 0].all() for mask in masks)


def _concatenate(name: str, values: list[torch.Tensor], dim: int) -> torch.Tensor:
    if len({(*value.shape[:dim], *value.shape[dim + 1 :]) for value in values}) > 1:
        _refuse(f"their {name} have different shapes")
    return torch.cat(values, dim)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) or isinstance(other, torch.Tensor):
        return torch.as_tensor(one).cpu().equal(torch.as_tensor(other).cpu())
    return dict(one) == dict(other) if isinstance(one, Mapping) else one == other


def _refuse(cause: str) -> NoReturn:
    raise UserError(
        f"This call must concatenate the data ranks' batches, but {cause}. Make the batches match, or use a loss_fn "
        "that returns (total, count), which each rank computes on its own rows."
    )
