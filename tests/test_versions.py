"""What a new version of torch, transformers or peft is most likely to break. `-m versions` runs this sample."""

import subprocess
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from transformers import PreTrainedModel
from transformers.utils import output_capturing

from parallelx.errors import Unsupported
from parallelx.utils import internals
from tests.helpers import ROOT
from tests.parallelize.scripts import on_ranks, rows, small, split

pytestmark = pytest.mark.versions


def test_the_libraries_with_private_names_are_bounded_on_both_sides():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [project["dependencies"], *project["optional-dependencies"].values()]
    ranges = {each.name: each.specifier for texts in listed for each in map(Requirement, texts)}
    for name in ("torch", "transformers", "peft", "deepspeed"):
        assert {bound.operator for bound in ranges[name]} >= {">=", "<"}, name


@pytest.mark.parametrize("library", ["torch", "transformers", "peft"])
def test_the_private_names_hold_and_trying_them_draws_no_random_number(library):
    before = torch.get_rng_state()
    with torch.inference_mode():
        internals.prove.__wrapped__(library)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("library", "holder", "name", "value", "named"),
    [
        ("torch", torch._C, "_current_graph_task_id", lambda: -1, "_current_graph_task_id"),
        ("torch", torch._C, "_is_fwd_grad_enabled", None, "_is_fwd_grad_enabled"),
        ("transformers", PreTrainedModel, "loss_function", property(id, lambda *_: None), "_loss_function"),
        ("transformers", output_capturing, "install_output_capuring_hook", lambda *_: None, "_active_collector"),
        ("peft", internals, "ADAPTER_STATE", ("scaling",), "_active_adapter"),
    ],
)
def test_a_private_name_that_has_changed_is_refused(monkeypatch, library, holder, name, value, named):
    monkeypatch.setattr(holder, name, value)
    with pytest.raises(Unsupported, match=f"{library}'s `{named}`"):
        internals.prove.__wrapped__(library)


@on_ranks("fsdp2")
def test_fsdp_that_goes_past_our_hook_is_noticed(layout):
    model = split(small(), layout)
    for module in model.module.modules():
        if hasattr(module, "_get_fsdp_state") and (group := module._get_fsdp_state()._fsdp_param_group):
            del group.post_backward
    with pytest.raises(Unsupported, match="post_backward"):
        model.step(rows())


EARLY_REFERENCES = """
import functools, torch

class Twice(torch.autograd.Function):
    forward = staticmethod(lambda _, values: values * 2)
    backward = staticmethod(lambda _, gradient: gradient * 2)

class Holder:
    of_class = Twice.apply

def closure(apply):
    return lambda values: apply(values)

holder, twice, listed = Holder(), Twice.apply, [Twice.apply]
holder.of_instance = Twice.apply
callers = [
    lambda values: twice(values),
    lambda values: listed[0](values),
    lambda values: holder.of_class(values),
    lambda values: holder.of_instance(values),
    lambda values, apply=Twice.apply: apply(values),
    closure(Twice.apply),
]
out_of_reach = functools.partial(Twice.apply)

from parallelx.errors import Refused
from parallelx.utils.lazy import LazyTensor

class Squares(LazyTensor):
    compute = lambda self: self.carrier.square()
    defer = lambda *_: None

def gradient(caller):
    leaf = torch.tensor([3.0], requires_grad=True)
    caller(Squares.around(leaf * 1, (1,), leaf.dtype)).sum().backward()
    return leaf.grad.item()

assert [gradient(caller) for caller in callers] == [12.0] * len(callers)
try:
    assert gradient(out_of_reach) == 12.0
except Refused:
    pass
"""


def test_an_autograd_function_gets_the_whole_through_a_reference_that_was_taken_earlier():
    subprocess.run([sys.executable, "-c", EARLY_REFERENCES], check=True, cwd=ROOT)


@pytest.mark.slow
@pytest.mark.sample("*parallel=tp2_sp", "*parallel=cp2", "*parallel=ep2")
@pytest.mark.parametrize(
    "overrides",
    [
        "gpt2 parallel=tp2",
        *(f"@llama task=train dtype=bfloat16 parallel={name}" for name in ("dp2", "fsdp2", "tp2_sp", "pp2", "cp2")),
        "@mixtral task=train dtype=bfloat16 parallel=ep2",
        "@llama task=finetune task.steps=2 adapter=lora parallel=tp2",
        "@llama task=train parallel=dp2_zero2 backend=deepspeed",
    ],
)
def test_each_axis_passes(tiny, overrides):
    result = tiny(overrides)
    assert result.verdict == "pass", result.reason
