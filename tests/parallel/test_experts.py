"""Stacked experts keep the alignment that `grouped_mm` needs, and follow autocast."""

import collections

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.models.kernels import Target
from parallelx.models.structure import ExpertStack
from parallelx.models.whole import whole_model
from parallelx.planning.plan_file import to_yaml
from tests.helpers import passed, plan, twin_spec
from tests.planning.test_planning import plan_of


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(1, 200), st.integers(2, 8), st.booleans())
def test_shares_are_aligned_in_every_dtype_in_which_the_whole_is(width, ranks, interleaved):
    stack = ExpertStack(width, {"up": (1, 2), "down": (2, 1)})
    cuts = stack.cuts(width, ranks, interleaved=interleaved, unit=stack.unit)
    assert all(torch.all(cut.holders() == 1) for cut in cuts.values())
    for itemsize in (2, 4):
        assert width * itemsize % 16 or not any(share * itemsize % 16 for share in cuts["down"].widths)


@pytest.mark.parametrize(
    "overrides",
    [
        "@qwen3_moe task=forward dtype=bfloat16 parallel=tp2",
        "@mixtral task=forward parallel.tensor=3",
        pytest.param("@gpt_oss task=train task.steps=2 parallel.tensor=3", marks=pytest.mark.slow),
    ],
)
def test_experts_are_split_unevenly_rather_than_off_the_alignment(tiny, overrides):
    assert "experts" in [split["kind"] for split in plan(passed(tiny(overrides)))["tensor"]["splits"]]


def test_experts_that_are_too_narrow_stay_whole_and_say_why():
    replicated = plan_of("qwen3_moe", {"moe_intermediate_size": 16}, tensor=3).tensor.replicated
    (names,) = (names for reason, names in replicated.items() if "alignment" in reason)
    assert "model.layers.0.mlp.experts.down_proj" in names


def test_a_users_plan_off_the_alignment_is_refused(tiny, tmp_path):
    document, path = yaml.safe_load(to_yaml(plan_of("qwen3_moe", tensor=2))), tmp_path / "plan.yaml"
    (cuts,) = (split["cuts"] for split in document["tensor"]["splits"] if split["kind"] == "experts")
    cuts["down_proj"]["ranges"] = [[[0, 21]], [[21, 40]]]
    cuts["gate_up_proj"]["ranges"] = [[[0, 21], [40, 61]], [[21, 40], [61, 80]]]
    path.write_text(yaml.safe_dump(document))
    result = tiny("@qwen3_moe task=forward parallel=tp2", f"parallel.plan={path}")
    assert "grouped_mm needs multiples of 4" in result.reason


class MatmulDtypes(TorchDispatchMode):
    """The dtypes in which each kind of matmul ran."""

    def __init__(self):
        super().__init__()
        self.seen = collections.defaultdict(set)

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator._opname.endswith("mm"):
            self.seen[operator._opname].add(args[1].dtype)
        return operator(*args, **kwargs or {})


def training_step(width, dtype, **settings):
    """The matmuls and gradients of a one-layer Mixtral with float32 weights, as a job in `dtype` builds it."""
    spec = twin_spec("mixtral", num_hidden_layers=1, intermediate_size=width, **settings)
    model, tokens = whole_model(spec.on(Target(dtype=dtype)), torch.float32), torch.arange(3, 27).view(2, 12)
    with MatmulDtypes() as matmuls:
        with torch.autocast("cpu", dtype):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
    return matmuls.seen, {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_experts_compute_in_autocasts_dtype(dtype):
    matmuls, gradients = training_step(32, dtype)
    assert matmuls["_grouped_mm"] == {dtype}
    _, expected = training_step(32, dtype, experts_implementation="eager")
    for name, gradient in gradients.items():
        assert gradient.dtype == torch.float32
        assert (gradient - expected[name]).norm() <= 2 * torch.finfo(dtype).eps * expected[name].norm(), name


def test_experts_that_are_aligned_only_in_float32_run_one_by_one_in_16_bits():
    matmuls, _ = training_step(36, torch.bfloat16)
    assert "_grouped_mm" not in matmuls and matmuls["mm"] == {torch.bfloat16}


def test_a_kernel_that_was_asked_for_stays():
    matmuls, _ = training_step(32, torch.bfloat16, experts_implementation="grouped_mm")
    assert matmuls["_grouped_mm"] == {torch.float32}
