"""Has a split model run each micro-batch as one joined row, while its callers and the verdict see the padded rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from parallelx.data.batch import IGNORED_LABEL, REFERENCE_SCORES, Batch
from parallelx.parallel.padding_free.attention import attending_by_row, call_joined
from parallelx.parallel.padding_free.balance import balanced_order
from parallelx.parallel.padding_free.rows import JoinedRows
from parallelx.parallel.training.model_loss import ModelLoss
from parallelx.utils.gpu import is_gpu
from parallelx.utils.hooks import Watched, forward_of, replace_forward

# The entry of a batch that has a `RowSize` for each row. The model does not get it.
ROW_SIZES = "row_sizes"
_TEXT = {"input_ids", "attention_mask", "labels"}


class RowSize(NamedTuple):
    tokens: int
    labels: int


def row_sizes(batch: Mapping[str, Any]) -> list[RowSize] | None:
    """None unless the batch is only text, padded on the right and with no label on its padding."""
    if batch.keys() - {REFERENCE_SCORES} != _TEXT or len({batch[name].shape for name in _TEXT}) > 1:
        return None
    mask, has_label = batch["attention_mask"].cpu().bool(), batch["labels"].cpu() != IGNORED_LABEL
    if not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any() or (has_label > mask).any():
        return None
    return list(map(RowSize, mask.sum(1).tolist(), has_label.sum(1).tolist()))


class RowJoiner:
    """Joins the rows inside the model's `forward`, after its hooks have seen the padded ones."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # A job turns it on, once the model is proved to keep joined rows apart.
        self.is_enabled = False
        # Those of the model's last call, if it was joined; and how many labels they have.
        self.rows: JoinedRows | None = None
        self.labels: int | None = None

    def prepared(self, batch: Batch, original: Mapping[str, Any], *, ranks: int, microbatches: int, unit: int) -> Batch:
        """If its rows are to be joined, the batch with `ROW_SIZES` and in an order that balances their tokens.

        `original` is the batch without the model's options. Each `unit` of consecutive rows stays together.
        """
        sizes = row_sizes(original) if self.is_enabled else None
        # A patch may have put in a `loss_function`, which gets all rows at once.
        if not sizes or ModelLoss(self._model, batch).needs_whole_batch:
            return batch
        tokens = [sum(size.tokens for size in sizes[first : first + unit]) for first in range(0, len(sizes), unit)]
        order = [index * unit + row for index in balanced_order(tokens, ranks, microbatches) for row in range(unit)]
        return batch.with_options(**{ROW_SIZES: sizes}).reordered(order)

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Around calls of which only the loss is wanted, and their backward. Those that get `ROW_SIZES` are joined."""
        model = self._model
        with (
            attending_by_row(),
            model.register_forward_pre_hook(self._take_sizes, with_kwargs=True, prepend=True),
            replace_forward(model, functools.partial(self._forward, forward_of(model))),
            model.register_forward_hook(self._drop_logits, prepend=True),
        ):
            try:
                yield
            finally:
                self.rows = self.labels = None

    def as_padded(self, watched: Watched, output: torch.Tensor) -> Watched:
        """A module's output as it would lie in the padded rows, which the reference runs."""
        if (rows := self.rows) is None:
            return watched
        if output.shape[:-1] == (1, rows.length):
            leading: tuple[int, ...] = (len(rows.lengths), rows.width)
        elif output.shape[:-1] == (rows.length,) and rows.length not in self._weight_sizes:
            leading = (len(rows.lengths) * rows.width,)
        else:
            # The judge cannot tell the padding in other shapes, such as one with heads. The next output speaks for it.
            return Watched(lambda: None)

        def padded(values: torch.Tensor) -> torch.Tensor:
            values = values.detach()
            return rows.padded(values[None]).flatten(0, 1) if values.ndim == 2 else rows.padded(values)

        def values() -> torch.Tensor | None:
            return None if (joined := watched.values()) is None else padded(joined)

        def some(select: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            assert watched.some is not None
            return watched.some(lambda joined: select(padded(joined)))

        return dataclasses.replace(
            watched,
            values=values,
            gradient=lambda own: padded(watched.gradient(own)),
            some=some if watched.some else None,
            outline=torch.empty(*leading, output.shape[-1], device="meta"),
        )

    @functools.cached_property
    def _weight_sizes(self) -> set[int]:
        """A matrix with so many rows need not be of tokens: DoRA, for one, runs its layers on an identity matrix."""
        return {size for parameter in self._model.parameters() for size in parameter.shape}

    def _take_sizes(self, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self.rows = self.labels = None
        if sizes := kwargs.get(ROW_SIZES):
            tokens, lengths = kwargs["input_ids"], [size.tokens for size in sizes]
            self.rows = JoinedRows(lengths, tokens.shape[1], tokens.device, not is_gpu(tokens.device))
            self.labels = sum(size.labels for size in sizes)
        return args, {name: value for name, value in kwargs.items() if name != ROW_SIZES}

    def _forward(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        return call_joined(forward, self.rows, kwargs) if self.rows else forward(*args, **kwargs)

    def _drop_logits(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        """They are not the padded rows'. What is left is empty, as after a loss in chunks."""
        if self.rows and hasattr(output, "to_tuple"):
            output["logits"] = output["loss"].view(1)[:0].clone()
