"""Runs the model over rollouts: for each token's log-probability, and for how far 16-bit rounding moves it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from parallelx.diff.rollouts.rows import Rollout
from parallelx.models.calls import forward_parameters
from parallelx.models.structure import rescaled_past
from parallelx.utils import progress
from parallelx.verdict.reference.model import ReferenceModel
from parallelx.verdict.reference.reference import Reference

_TOKENS_AT_ONCE, _POSITIONS_AT_ONCE = 2048, 128
# The noise at a position is the error in the log-probabilities of so many of its likeliest tokens.
_RIVALS = 16


@dataclass
class Scores:
    """Each has one value for each completion token of one rollout."""

    truth: torch.Tensor
    # The plain model's own error in 16 bits: for the token itself, and the typical one at its position.
    error: torch.Tensor
    noise: torch.Tensor


def score(reference: Reference, rollouts: list[Rollout], temperature: float) -> list[Scores]:
    tokens, truths, scores = {}, {}, {}
    for at, logits in logits_of(reference.model(True), rollouts, "Scoring the rollouts in float32"):
        own = torch.tensor(rollouts[at].completion, device=logits.device)[:, None]
        tokens[at] = torch.cat([own, logits.topk(min(_RIVALS, logits.shape[1])).indices], 1)
        truths[at] = _log_probabilities(logits, tokens[at], temperature)
    for at, logits in logits_of(reference.model(False), rollouts, "Scoring them in 16 bits"):
        errors = _log_probabilities(logits, tokens.pop(at), temperature) - truths[at]
        noise = errors[:, 1:].nan_to_num(0, 0, 0).square().mean(1).sqrt()
        scores[at] = Scores(truths.pop(at)[:, 0].clone(), errors[:, 0].clone(), noise)
    return [scores[at] for at in range(len(rollouts))]


def _log_probabilities(logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
    parts = zip(logits.split(_POSITIONS_AT_ONCE), tokens.split(_POSITIONS_AT_ONCE), strict=True)
    return torch.cat([(part.float() / temperature).log_softmax(-1).gather(1, own) for part, own in parts]).cpu()


def logits_of(plain: ReferenceModel, rollouts: list[Rollout], doing: str) -> Iterator[tuple[int, torch.Tensor]]:
    """Each rollout's index and the logits that predict its completion."""
    for indices in _batches(rollouts, rescaled_past(plain.model)):
        progress.report(doing)
        own = [rollouts[at] for at in indices]
        with torch.no_grad():
            logits = plain.call(inputs := inputs_of(own, plain.model))["logits"]
        skipped = 0 if "labels" in inputs else inputs["input_ids"].shape[1] - logits.shape[1]
        for at, rollout, row in zip(indices, own, logits, strict=True):
            first = 0 if "labels" in inputs else len(rollout.prompt) - 1 - skipped
            yield at, row[first : first + len(rollout.completion)]


def inputs_of(rollouts: list[Rollout], model: Any) -> dict[str, Any]:
    """One batch, padded on the right."""

    def padded(rows: list[list[int]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    if model.config.is_encoder_decoder:
        rows, others = [each.prompt for each in rollouts], {"labels": padded([each.completion for each in rollouts])}
    else:
        rows, others = [each.prompt + each.completion[:-1] for each in rollouts], {}
    inputs: dict[str, Any] = {"input_ids": padded(rows), "attention_mask": padded([[1] * len(row) for row in rows])}
    if not others and "logits_to_keep" in forward_parameters(model):
        inputs["logits_to_keep"] = max(map(len, rows)) - min(len(each.prompt) for each in rollouts) + 1
    return inputs | others


def length_of(rollout: Rollout) -> int:
    return len(rollout.prompt) + len(rollout.completion)


def _batches(rollouts: list[Rollout], longest_shared: float) -> Iterator[list[int]]:
    """Rows of like length together. One past `longest_shared` would change the others' rotary frequencies."""
    order = sorted(range(len(rollouts)), key=lambda at: -length_of(rollouts[at]))
    start = 0
    while start < len(order):
        length = length_of(rollouts[order[start]])
        size = 1 if length > longest_shared else max(1, _TOKENS_AT_ONCE // length)
        yield order[start : start + size]
        start += size
