"""Losses as people write them."""

import torch
from torch.nn import functional


def label_smoothing(output, batch):
    labels = batch["labels"][:, 1:]
    total = functional.cross_entropy(output.logits[:, :-1].mT, labels, label_smoothing=0.1, reduction="sum")
    return total, (labels != -100).sum()


def own_loss_by_count(output, batch):
    """NaN for a piece without labels."""
    count = int((batch["labels"][:, 1:] != -100).sum())
    return output.loss * count, count


def dpo(output, batch):
    """The first half of the rows are chosen, and the second rejected."""
    scores = -functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)
    chosen, rejected = (scores - batch.get("reference", 0)).view(2, -1)
    return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def contrastive(output, batch):
    """Each even row is to be nearest to the next. It reads hidden states where there are any."""
    states = output.hidden_states[-1] if output.get("hidden_states") else output.logits
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).unsqueeze(-1)
    vectors = functional.normalize((states * mask).sum(1), dim=-1)
    similarities = vectors[::2] @ vectors[1::2].T
    return functional.cross_entropy(similarities * 5, torch.arange(len(similarities)))


def own_loss_squared(output, batch):
    return output.loss**2


def weighted_by_confidence(output, batch):
    """Its count has a gradient too."""
    labels = batch["labels"][:, 1:]
    weights = output.logits[:, :-1].softmax(-1).amax(-1) * (labels != -100)
    return (functional.cross_entropy(output.logits[:, :-1].mT, labels, reduction="none") * weights).sum(), weights.sum()


def first_state_only(output, batch):
    return output.hidden_states[0].square().mean()
