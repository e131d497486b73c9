"""A patch that the plain model cannot do without excuses no other, and no hand-written backward elsewhere."""

import pytest

from tests.helpers import passed

pytestmark = pytest.mark.slow

LOOP = "for batch in loader():\n    train(batch)\n"
ADAPTER_BY_PATCH = """
layer = model.model.layers[0].mlp.up_proj
layer.extra = torch.nn.Parameter(torch.ones(128))
layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight) * layer.extra
optimizer.add_param_group({"params": [layer.extra]})
"""
NORM = """
norm = model.model.norm
norm.forward = lambda x: norm.weight * x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()
"""
ONCE = """
class Once(torch.autograd.Function):
    calls = []
    @staticmethod
    def forward(context, x):
        assert x.dtype == torch.float32 and Once.calls.pop()
        return x * 2
    @staticmethod
    def backward(context, gradient):
        return gradient * 2
for batch in loader():
    Once.calls.append(True)
    (Once.apply(model(**batch).loss) / 2).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_wrong_kernel_beside_a_patch_with_parameters(checked):
    passed(checked(ADAPTER_BY_PATCH + NORM.replace("EPSILON", "1e-6") + LOOP))
    result = checked(ADAPTER_BY_PATCH + NORM.replace("EPSILON", "1e-4") + LOOP)
    (diagnosis,) = result.output["diagnoses"]
    assert diagnosis["fault"] == "changed forward" and "the forward of model.norm" in diagnosis["seen"]


def test_an_untried_backward_beside_a_patch(checked):
    result = checked(NORM.replace("EPSILON", "1e-6") + ONCE, "--own-loss")
    assert result.verdict == "partial" and "--accept untried-backward" in result.reason
