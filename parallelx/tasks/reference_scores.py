"""The witness of DPO's reference scores. The ranks and the plain model both take those from the batch."""

import functools

import torch
from torch.nn.functional import cross_entropy

from parallelx.data.batch import REFERENCE_SCORES, ModelInputs
from parallelx.result import Check, worst_of
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.judge import Judge
from parallelx.verdict.reference.model import Mode, ReferenceModel

_WRONG = "it is not the score of the model that the run started from"


def check_reference_scores(judge: Judge, batch: ModelInputs, mode: Mode) -> Check:
    truth, noisy = judge.replayer.twice(functools.partial(_token_scores, batch, mode))
    sizes, errors = truth.sum(1).abs().clamp(min=1), noisy - truth
    # The errors of a row's tokens add up at random, so the sum of one run's may be small by luck.
    by_chance = errors.norm() * (truth.count_nonzero(1) / truth.count_nonzero().clamp(min=1)).sqrt()
    noises = torch.maximum(by_chance, errors.sum(1).abs()) / sizes
    distances = (batch[REFERENCE_SCORES] - truth.sum(1)).abs() / sizes
    checks = [
        verdict_on("reference scores", distance, judge.tolerance.limit(noise), f"row {number}", _WRONG)
        for number, (distance, noise) in enumerate(zip(distances.tolist(), noises.tolist(), strict=True), 1)
    ]
    return worst_of(checks)


@torch.no_grad()
def _token_scores(batch: ModelInputs, mode: Mode, plain: ReferenceModel) -> torch.Tensor:
    """`plain` has the first weights, with which a new adapter adds nothing."""
    plain.set_mode(mode)
    logits = plain.call(batch)["logits"]
    rows = zip(logits[:, :-1], batch["labels"][:, 1:].to(logits.device), strict=True)
    return -torch.stack([cross_entropy(own.double(), labels, reduction="none") for own, labels in rows]).cpu()
