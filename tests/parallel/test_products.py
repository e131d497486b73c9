"""Every kernel multiplies rightly, and the choice among them is made once, for all ranks, and recorded."""

import pytest
import torch

from parallelx.parallel.matmul import MatmulKernels, kernels
from parallelx.parallel.matmul.kernels import KERNELS, kernels_for, traced_matvec
from tests.helpers import passed

WIDE = "model.dimensions.model_type=gpt2 model.dimensions.n_embd=384 model.dimensions.n_layer=2"
WIDE = f"model=auto model.weights=random {WIDE} model.dimensions.vocab_size=1001"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_every_kernel_sums_in_float32(dtype, layout, rows):
    torch.manual_seed(0)
    # All positive, so that a sum in 16 bits would stall.
    left, right = torch.rand(rows, 2000).to(dtype), torch.rand(2000, 70).to(dtype)
    left, right = (
        each if way == "N" else each.T.contiguous().T for each, way in zip((left, right), layout, strict=True)
    )
    exact = left.double() @ right.double()
    products = [traced_matvec(left[0], right.T).expand(1, -1)]
    for name in kernels_for(dtype, rows, layout):
        try:
            products.append(KERNELS[name](left, right))
        except RuntimeError:
            assert name == "onednn" and dtype != torch.float32
    for product in products:
        torch.testing.assert_close(
            product.double(), exact[: len(product)], rtol=max(torch.finfo(dtype).eps, 1e-5), atol=0
        )


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, "onednn"), (0.95, "torch")])
def test_a_kernel_is_measured_once_and_must_be_clearly_faster(tmp_path, monkeypatch, seconds, chosen):
    monkeypatch.setenv("PARALLELX_CACHE", str(tmp_path))
    measured = []
    monkeypatch.setattr(kernels, "time_kernels", lambda kind: measured.append(kind) or {"torch": 1, "onednn": seconds})
    for rows in (100, 120):
        assert MatmulKernels(True).kernel_for(torch.ones(rows, 300), torch.ones(300, 300)) is KERNELS[chosen]
    assert list(map(str, measured)) == ["128x512x512 float32 NN"]
    assert MatmulKernels(False).kernel_for(torch.ones(100, 300), torch.ones(300, 300)) is torch.mm


def last_kernel(_model):
    """As on a machine where torch's default is always the slowest."""
    kernels._seconds = lambda kind: {"torch": 2, kernels_for(getattr(torch, kind.dtype), kind.rows, kind.layout)[-1]: 1}


@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=tp2 task=train task.steps=1",
        pytest.param("parallel=pp2 task=train task.steps=1 dtype=bfloat16", marks=pytest.mark.slow),
        pytest.param("parallel=tp2 task.batch_size=1 task.max_new_tokens=3 dtype=bfloat16", marks=pytest.mark.slow),
    ],
)
def test_other_kernels_pass_the_verdict_and_are_recorded(job, overrides):
    result = passed(job(f"{WIDE} {overrides} device=cpu patch=tests.parallel.test_products.last_kernel"))
    assert set(result.kernels.values()) - {"torch"}


@pytest.mark.slow
def test_the_choice_can_be_turned_off(job):
    assert passed(job(f"{WIDE} task=forward fastest_kernels=false")).kernels == {}


@pytest.mark.breadth
def test_inductor_writes_the_products_of_a_decoding_step(job):
    decoding = "task.batch_size=1 task.max_new_tokens=3 task.cache=static compile=inductor"
    passed(job(f"{WIDE} parallel=tp2 device=cpu {decoding}"))


def tall_matrices_lie_by_columns(model):
    block = model.transformer.h[0]
    assert [layer.weight.stride(0) == 1 for layer in (block.mlp.c_fc, block.mlp.c_proj)] == [False, True]


@pytest.mark.slow
def test_a_split_layers_weight_is_stored_for_decoding(job):
    passed(job(f"{WIDE} parallel=tp2 device=cpu task.max_new_tokens=2 patch={__name__}.tall_matrices_lie_by_columns"))
