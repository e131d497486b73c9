"""Faults in DPO's paths, for `patch`; and losses of a user's own."""

import contextlib

import torch

from parallelx.jobs.finetune import preferences
from parallelx.losses import DPO
from parallelx.parallel.chunked_loss import cross_entropy
from parallelx.parallel.training.model_loss import ModelLoss


def adapter_stays_on(model):
    """In the first step the adapter adds nothing, so this shows only later."""
    preferences.adapter_switched_off = lambda _: contextlib.nullcontext()


def pairs_swapped(model):
    own = DPO.margins
    DPO.margins = lambda self, scores, reference: -own(self, scores, reference)


def mean_over_targets(model):
    own = ModelLoss.__init__
    ModelLoss.__init__ = lambda self, model, batch, _="labels": own(self, model, batch)


def one_scale_for_all_tokens(model):
    own = cross_entropy._in_chunks
    cross_entropy._in_chunks = lambda *given: own(*given[:6], *(each.mean() for each in given[6:]))


def smoothed(output, batch, amount=0.1):
    logits, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=amount)
    return total, (labels != -100).sum()


class SquaredMean:
    """No sum over rows."""

    def __call__(self, output, batch):
        return (smoothed(output, batch)[0] / 100).square()


class Squared(DPO):
    def __call__(self, output, batch):
        return super().__call__(output, batch).square()
