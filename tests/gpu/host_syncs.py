"""Counts how often a rank's host waits for the simulated device, beside the plain model's."""

import collections
import copy
from unittest import mock

import torch

from parallelx.parallel.passes import SplitPasses
from tests.parallelize.scripts import rows, small, split
from tests.simulated import NAME
from tests.simulated.syncs import counting


def summed_loss(output, batch):
    logits, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()


def count(layout, kind="llama"):
    """For each kind of work, ours and the plain model's synchronisations, by the line that caused them."""
    plain = small(kind, num_hidden_layers=4).eval()
    model, plain = split(plain, layout, device="auto"), copy.deepcopy(plain).to(NAME)
    batch = {name: value.to(NAME) for name, value in rows(8).items()}
    with counting() as theirs:
        plain(**batch, use_cache=False).loss.backward()
    found = {
        "step": (_in_passes(model, batch), theirs),
        "step in bfloat16, accumulated, own loss": (
            _in_passes(model, batch, loss_fn=summed_loss, accumulate=2, autocast=torch.bfloat16),
            theirs,
        ),
    }
    for cache in ("dynamic", "static"):
        found[f"token, {cache} cache"] = tuple(_per_token(each, batch["input_ids"], cache) for each in (model, plain))
    return found


def _in_passes(model, batch, **options):
    """Those from the first forward of a step to the end of its last backward, for each call of the model."""
    counted, train = collections.Counter(), SplitPasses.train

    def counting_train(passes, pieces, loss):
        with counting() as syncs:
            train(passes, pieces, loss)
        calls = len(pieces) * (len(model.stages.own) if model.stages else 1)
        counted.update({line: number / calls for line, number in syncs.items()})

    # The first step also finds out what the stages send.
    model.step(batch, **options)
    with mock.patch.object(SplitPasses, "train", counting_train):
        model.step(batch, **options)
    return counted


def _per_token(model, prompts, cache):
    counts = []
    for tokens in (2, 2, 3):
        options = {"max_new_tokens": tokens, "eos_token_id": 1000, "cache_implementation": cache}
        with counting() as syncs:
            model.generate(prompts, attention_mask=torch.ones_like(prompts), disable_compile=True, **options)
        counts.append(syncs)
    return counts[2] - counts[1]
