"""Compiled graphs call the kernels that the rank has chosen."""

import copy
from unittest import mock

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from parallelx.parallel.matmul import MatmulKernels, in_graphs
from parallelx.parallel.matmul.linear import use_our_linear
from tests.helpers import passed


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(256, 300), lambda: Conv1D(300, 256)], ids=["linear", "conv"])
def test_a_compiled_layer_has_the_plain_ones_values_and_gradients(make, autocast, monkeypatch):
    torch.manual_seed(0)
    plain, given, weights = make(), torch.randn(2, 9, 256), torch.randn(2, 9, 300)
    layer = copy.deepcopy(plain)
    layer.matmul = MatmulKernels(chooses=True)
    use_our_linear(layer)
    monkeypatch.setattr(in_graphs, "_kernels", None)
    in_graphs.use_in_graphs(layer.matmul)

    def run(module, forward):
        input = given.clone().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            output = forward(input)
        return output, *torch.autograd.grad((output * weights).sum(), [input, module.weight, module.bias])

    with mock.patch.object(layer.matmul, "_choose", return_value="widened") as choose:
        actual = run(layer, torch.compile(lambda input: layer(input), backend="aot_eager", fullgraph=True))
    torch._dynamo.reset()
    assert choose.call_count == 3
    for ours, expected in zip(actual, run(plain, plain), strict=True):
        assert ours.dtype == expected.dtype
        assert (ours - expected).norm() <= (1e-2 if autocast else 1e-5) * expected.norm()


@pytest.mark.slow
def test_inductor_trains_layers_that_are_large_enough_for_a_choice(job):
    small = "model.weights=random model.config.vocab_size=1000 model.config.num_hidden_layers=1"
    passed(job(f"model=smollm2 {small} task=train task.steps=1 parallel=tp2 compile=inductor"))
