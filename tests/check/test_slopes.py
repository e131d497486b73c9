"""A hand-written backward is judged by the slope of its forward, and one that is meant to differ is not."""

import pytest
import torch

from parallelx.check.slopes import SlopeJudge


def slope_of(forward, backward, width=64, dtype=torch.float32):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(*context.saved_tensors, gradient)

    x, gradient = torch.randn(2, 8, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    judge = SlopeJudge()
    judge.applying(Kernel, Kernel.apply, (x.requires_grad_() * 1,)).backward(gradient)
    (slope,) = judge.judge({}, ())
    return slope


def _scale(x):
    return x.square().mean(-1, keepdim=True).rsqrt()


def _norm_backward(x, gradient):
    return _scale(x) * (gradient - x * _scale(x) ** 2 * (gradient * x).mean(-1, keepdim=True))


def _in_float32(function):
    return lambda x, *more: function(x.float(), *(each.float() for each in more)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 4096])
@pytest.mark.parametrize("inside", [lambda function: function, _in_float32])
def test_a_norm_that_forgets_its_scale_is_told_from_a_right_one(dtype, width, inside):
    forward = inside(lambda x: x * _scale(x))
    right = slope_of(forward, inside(_norm_backward), width, dtype)
    wrong = slope_of(forward, inside(lambda x, gradient: gradient * _scale(x)), width, dtype)
    assert right.outcome == wrong.outcome == "measured" and right.error <= right.limit and wrong.error > wrong.limit


def test_a_kink_is_no_error():
    slope = slope_of(torch.relu, lambda x, gradient: gradient * (x > 0), width=1024)
    assert slope.outcome == "measured" and slope.error <= slope.limit


def test_a_backward_that_only_passes_its_gradient_on_is_wrong_for_a_smooth_forward():
    slope = slope_of(torch.nn.functional.silu, lambda _, gradient: gradient)
    assert slope.outcome == "measured" and slope.error > slope.limit


@pytest.mark.parametrize(
    "forward",
    [
        torch.clone,
        torch.sign,
        torch.round,
        lambda x: x.sign() * x.abs().mean(),
        lambda x: (x / x.abs().max() * 7).round() * x.abs().max() / 7,
    ],
)
def test_a_reversal_or_a_straight_through_estimator_is_meant(forward):
    assert slope_of(forward, lambda _, gradient: -gradient).outcome == "meant"
