"""Weight gradients that wait for more rows end up as autograd's."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from parallelx.parallel.matmul.deferred_weight_grads import DeferredWeightGrads
from parallelx.parallel.matmul.linear import use_our_linear


def models():
    torch.manual_seed(0)
    plain = nn.ModuleDict({"embedding": nn.Embedding(9, 6), "first": Conv1D(6, 6), "head": nn.Linear(6, 9)})
    plain.head.weight = plain.embedding.weight
    ours = copy.deepcopy(plain)
    for layer in (ours.first, ours.head):
        use_our_linear(layer)
    return plain, ours


def backward(model, rows):
    tokens = torch.randint(9, (rows,), generator=torch.Generator().manual_seed(rows))
    model.head(model.first(model.embedding(tokens)).relu_()).square().mean().backward()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("on_request", [False, True])
@pytest.mark.parametrize("sizes", [[3], [300, 300, 300], [600, 2]])
def test_the_gradients_are_complete_at_the_end(sizes, on_request):
    plain, ours = models()
    with DeferredWeightGrads(ours, on_request=on_request).collecting():
        for rows in sizes:
            backward(plain, rows)
            backward(ours, rows)
        assert (ours.first.weight.grad is None) == (on_request or sum(sizes) < 512)
    torch.testing.assert_close(gradients(ours), gradients(plain))


def test_a_frozen_weight_gets_none_and_a_hook_is_called():
    plain, ours = models()
    for model in (plain, ours):
        model.embedding.requires_grad_(False)
        model.first.weight.register_hook(lambda gradient: 2 * gradient)
    backward(plain, 4)
    with DeferredWeightGrads(ours, on_request=False).collecting():
        backward(ours, 4)
    torch.testing.assert_close(gradients(ours), gradients(plain))


def test_a_pause_outlasts_one_within_it():
    """A loss may call the model, and then take a gradient of its own."""
    _, ours = models()
    deferred, input = DeferredWeightGrads(ours, on_request=False), torch.ones(2, 6, requires_grad=True)
    with deferred.collecting(), deferred.paused():
        with deferred.paused():
            output = ours.first(input)
        torch.autograd.grad(output.sum(), input)
    assert ours.first.weight.grad is None
