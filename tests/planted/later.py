"""Faults that start after a run's first verification, when steps are replayed by module alone. FAULT_STEP says when."""

import torch

from parallelx.parallel.training.model_loss import ModelLoss
from tests.planted.finetune import _started
from tests.planted.tools import after_step, is_rank, on_gradient, on_input, on_output, on_weight_gradient, zeroed


def one_position(model):
    started = _started()
    on_output(model.model.layers[1].mlp, lambda output: zeroed(output, -1, 5), lambda: started() and is_rank(1))


def backward(model):
    on_gradient(model.model.layers[1].mlp, lambda gradient: gradient * 1.05, _started())


def one_gradient(model):
    on_weight_gradient(model.lm_head.weight, lambda gradient: gradient * 1.1, _started())


def one_row_of_a_gradient(model):
    def doubled(gradient):
        return gradient.index_add(0, row := gradient.norm(dim=1).argmax()[None], 3 * gradient[row])

    on_weight_gradient(model.lm_head.weight, doubled, _started())


def ranks_weighted_wrongly(model):
    """The weights still add up to one."""
    started, weight = _started(), ModelLoss.weight
    ModelLoss.weight = lambda self, *args: weight(self, *args) + started() * (0.02 if is_rank(0) else -0.02)


def one_rank_left_out(model):
    started, weight = _started(), ModelLoss.weight
    ModelLoss.weight = lambda self, *args: float(is_rank(0)) if started() else weight(self, *args)


def tokens_shifted(model):
    on_input(model.model.embed_tokens, lambda tokens: tokens.roll(1, 1), _started())


def labels_shifted(model):
    """The ranks' record of their own inputs has the wrong labels too."""
    started, weight = _started(), ModelLoss.weight

    def shifting(self, microbatch, total):
        if started():
            microbatch.batch["labels"].copy_(microbatch.batch["labels"].roll(1, 1))
        return weight(self, microbatch, total)

    ModelLoss.weight = shifting


def one_frozen_bit(model):
    bits = model.model.embed_tokens.weight.data.view(torch.int16)
    after_step(lambda _: bits[-1, 0].bitwise_xor_(1), _started())


def padding(model):
    started, given = _started(), {}
    model.register_forward_pre_hook(lambda _, __, inputs: given.update(inputs), with_kwargs=True)

    def shift(embeddings):
        return embeddings + (given["attention_mask"] == 0)[..., None]

    on_output(model.base_model.embeddings, shift, lambda: started() and model.training)
