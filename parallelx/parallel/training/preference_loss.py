"""Makes DPO a split model's own loss. It is then a mean over micro-batches of whole pairs, and needs no logits."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils import ModelOutput

from parallelx.data.batch import IGNORED_LABEL, REFERENCE_SCORES
from parallelx.losses import DPO
from parallelx.parallel.comm.group import Group
from parallelx.parallel.padding_free.rows import JoinedRows

_ROW_NUMBERS = "row_numbers"


@dataclass
class PreferenceLoss:
    dpo: DPO
    # The entries that the running call was given, and that the model does not get.
    _taken: dict[str, Any] = field(default_factory=dict)
    # The numbers and the scores of the rows that have ended on this rank.
    _scored: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)

    def numbered(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The batch for one call of the split model. `scores` then has those of its rows."""
        self._scored = []
        return {**batch, _ROW_NUMBERS: torch.arange(len(batch["input_ids"]))}

    @contextlib.contextmanager
    def in_place_of_own(self, model: nn.Module, joined_rows: Callable[[], JoinedRows | None]) -> Iterator[None]:
        """Its hook must be the first on the model's output, since the others would have the logits computed.

        `joined_rows` gives those of the running call, if it has no padding.
        """
        with (
            model.register_forward_pre_hook(self._take_labels, with_kwargs=True),
            model.register_forward_hook(functools.partial(self._add_loss, joined_rows), prepend=True),
        ):
            yield

    def scores(self, world: Group) -> torch.Tensor:
        """Those of all rows of the last batch. All ranks call this together."""
        own: dict[int, float] = {}
        for rows, scores in self._scored:
            own |= zip(rows.tolist(), scores.tolist(), strict=True)
        found = {row: score for each in reversed(world.gather_objects(own)) for row, score in each.items()}
        return torch.tensor([found[row] for row in range(len(found))], dtype=torch.float64)

    def _take_labels(self, _module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        self._taken = {name: kwargs.get(name) for name in ("labels", REFERENCE_SCORES, _ROW_NUMBERS)}
        return args, {name: value for name, value in kwargs.items() if name not in self._taken}

    def _add_loss(
        self, joined_rows: Callable[[], JoinedRows | None], _module: nn.Module, _inputs: Any, output: Any
    ) -> CausalLMOutput | None:
        if not isinstance(output, ModelOutput):
            # A pipeline stage before the last.
            return None
        logits, labels = output["logits"], pad(self._taken["labels"][:, 1:], (0, 1), value=IGNORED_LABEL)
        if rows := joined_rows():
            labels = rows.join(labels, IGNORED_LABEL)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, 1)
        losses = cross_entropy(wide, labels.flatten(), ignore_index=IGNORED_LABEL, reduction="none").view(labels.shape)
        scores, reference = -(rows.padded(losses) if rows else losses).sum(1), self._taken[REFERENCE_SCORES]
        self._scored.append((self._taken[_ROW_NUMBERS], scores.detach()))
        # Before there are reference scores, the model is its own reference.
        loss: Any = self.dpo.of_scores(scores, scores.detach() if reference is None else reference)
        # Empty, as after any loss in chunks. A backward from it still reaches every layer.
        return CausalLMOutput(loss, loss.view(1)[:0].clone())
