"""Captured operators, run again on other inputs, beside the code that they stand for."""

import pytest
import torch
from torch.nn import functional

from parallelx.backends.capturing.operators import Capture
from parallelx.backends.capturing.program import Program
from parallelx.utils.opaque import opaque
from parallelx.utils.trees import map_tensors

WEIGHT = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


def captured(function, given):
    capture = Capture()
    with torch.no_grad(), capture.running():
        output = function(given)
    return capture, map_tensors(capture.view_of, output)


def counter_in_a_literal(x):
    return x * torch.tensor([1.0]).add_(1)


def scatter_into_zeros(x):
    return torch.zeros(4, 8).index_add_(0, x[:, 0].argsort(), x)


def write_through_a_view(x):
    y = x * 2
    y[:, 2:4] += x[:, :2]
    return y.unsqueeze_(0), y.mT


def view_outlives_its_base(x):
    first = (x + 1)[1:]
    return ((x + 2) * (x + 3))[1:] + first


def attention(x):
    heads = functional.layer_norm(x @ WEIGHT, [8]).view(1, 4, 2, 4).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, torch.arange(4) <= torch.arange(4)[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        counter_in_a_literal,
        write_through_a_view,
        view_outlives_its_base,
        lambda x: scatter_into_zeros(x.float()),
        lambda x: attention(x.float()),
        lambda x: WEIGHT[x.topk(2).indices],
        lambda x: (x.bfloat16() * 0.3 + 1e-3, x * 0.3 - 1e-3, x / 0.7),
        lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 4, 2)) * 1j),
    ],
)
def test_a_program_gives_the_same_bits_on_other_inputs(function, dtype):
    draws = torch.randn(4, 4, 8, dtype=dtype, generator=torch.Generator().manual_seed(1))
    given = draws[0].clone()
    capture, output = captured(function, given)
    assert capture.obstacle is None
    program = Program(capture.operators, output)
    for other in draws[1:]:
        given.copy_(other)
        program.run()
        torch.testing.assert_close(program.output, function(other), rtol=0, atol=0)


def test_views_constants_and_unread_results_cost_no_call():
    def function(x):
        x.exp()
        return x.view(-1).unsqueeze(0).T + torch.arange(3).cos().sum()

    capture, output = captured(function, torch.ones(4, 8))
    assert len(Program(capture.operators, output)) == 1


def test_random_operators_draw_again():
    capture, output = captured(lambda x: x + torch.rand(4, 8), torch.zeros(4, 8))
    program = Program(capture.operators, output)
    torch.manual_seed(0)
    program.run()
    torch.manual_seed(0)
    assert torch.equal(program.output, torch.rand(4, 8))


def test_an_opaque_function_is_called_though_nothing_reads_its_result():
    seen = []

    @opaque
    def send(tensor):
        seen.append(tensor.tolist())
        return tensor

    given = torch.ones(1)
    capture, output = captured(lambda x: (send(x * 2), x + 1)[1], given)
    given.fill_(5)
    Program(capture.operators, output).run()
    assert (capture.obstacle, seen) == (None, [[2], [10]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[: x.argmax()],
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.equal(x, x),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: (x.to_sparse() * 2).to_dense(),
    ],
)
def test_code_that_learns_a_value_is_not_captured(function):
    assert captured(function, torch.ones(3))[0].obstacle
