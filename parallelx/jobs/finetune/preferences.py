"""What DPO adds to a run: each row's score under the reference model, and each step's margins."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from parallelx.backends.base import ResumableEngine
from parallelx.data.batch import IGNORED_LABEL, REFERENCE_SCORES, ModelInputs
from parallelx.data.stream import Drawn
from parallelx.errors import UserError
from parallelx.losses import DPO
from parallelx.models.structure import adapter_switched_off
from parallelx.utils import progress
from parallelx.utils.trees import raw_bytes


class Preferences:
    """The reference is the first model. Unless a new adapter can be switched off, all rows are scored in advance."""

    def __init__(self, engine: ResumableEngine, dpo: DPO, *, scores_in_advance: bool) -> None:
        self._engine, self._dpo, self._has_new_adapter = engine, dpo, not scores_in_advance
        # By a digest of the row.
        self._known: dict[bytes, float] = {}

    def score_in_advance(self, next_batch: Callable[[], Any]) -> None:
        """Call it at every start of the run, before a checkpoint is loaded."""
        while isinstance(drawn := next_batch(), Drawn):
            progress.report("scoring the rows under the reference model")
            for key, score in zip(_keys(drawn.batch), self._scores(drawn.batch).tolist(), strict=True):
                self._known.setdefault(key, score)

    def with_reference_scores(self, batch: ModelInputs) -> ModelInputs:
        if self._has_new_adapter:
            return batch | {REFERENCE_SCORES: self._scores(batch)}
        if not self._known.keys() >= set(keys := _keys(batch)):
            raise UserError("A row has changed since the run began, and has no reference score. Start the run again.")
        return batch | {REFERENCE_SCORES: torch.tensor([self._known[key] for key in keys], dtype=torch.float64)}

    def margins(self, batch: ModelInputs) -> torch.Tensor:
        """Those of each pair, in the step or the evaluation that the engine has just run on this batch."""
        return self._dpo.margins(self._engine.scores(), batch[REFERENCE_SCORES])

    def _scores(self, batch: ModelInputs) -> torch.Tensor:
        engine = self._engine
        engine.switch_dropout(on=False)
        engine.set_training(False)
        with adapter_switched_off(engine.model) if self._has_new_adapter else contextlib.nullcontext():
            engine.loss(batch)
        return engine.scores()


def margin_and_accuracy(margins: torch.Tensor) -> tuple[float, float]:
    """Their mean, and the share of the pairs whose chosen answer is ahead."""
    return float(margins.mean()), float((margins > 0).double().mean())


def _keys(batch: ModelInputs) -> list[bytes]:
    """A digest of each row up to its last target."""
    keys = []
    for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
        end = int((labels != IGNORED_LABEL).nonzero()[-1]) + 1
        keys.append(hashlib.blake2b(raw_bytes(torch.cat([ids[:end], labels[:end]])), digest_size=12).digest())
    return keys
