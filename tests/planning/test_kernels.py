"""Kernels that the planner and the reference cannot run: flash attention, the hub's, and fused ones."""

import importlib
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.gpt_neo import modeling_gpt_neo
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mamba2 import modeling_mamba2

from parallelx.config.schema import Layout, ModelConfig
from parallelx.errors import UserError
from parallelx.models.kernels import Target, kernel_options, replace_kernels
from parallelx.models.spec import ModelSpec
from parallelx.models.whole import whole_model
from parallelx.planning.plan_file import to_yaml
from parallelx.planning.planner import make_plan
from tests.helpers import check, passed, twin_spec
from tests.parallelize.scripts import assert_same_step, on_ranks, refused, rows, small, split

FLASH, TP2 = "flash_attention_2", Layout(tensor=2)


def cuts_of(model):
    return make_plan(model, TP2, rows()).tensor.cuts()


@pytest.mark.parametrize(
    ("config", "target", "options"),
    [
        ({"attn_implementation": FLASH}, Target("cuda", torch.bfloat16), {}),
        ({"attn_implementation": FLASH}, Target("cuda", torch.float32), {"attn_implementation": None}),
        ({"attn_implementation": "org/kernel"}, Target("cpu", torch.bfloat16), {"attn_implementation": None}),
        ({"attn_implementation": "flex_attention"}, Target("cuda", torch.float32), {}),
        ({"attn_implementation": "flex_attention"}, Target("cpu", torch.float32), {"attn_implementation": None}),
        ({"attn_implementation": "my_own"}, Target("cpu", torch.float32), {}),
        ({"experts_implementation": "sonicmoe"}, Target("cuda", torch.bfloat16), {}),
        ({"experts_implementation": "sonicmoe"}, Target("cuda", torch.float32), {"experts_implementation": "eager"}),
    ],
)
def test_a_kernel_is_kept_exactly_where_it_can_run(config, target, options):
    assert kernel_options(twin_spec("mixtral", **config).config, target) == options


def test_a_checkpoint_that_asks_for_flash_attention_loads_on_the_cpu(tmp_path):
    small().save_pretrained(tmp_path)
    spec = ModelSpec(ModelConfig(name_or_path=str(tmp_path), config={"attn_implementation": FLASH}))
    assert whole_model(spec, torch.float32).config._attn_implementation == "sdpa"


def test_a_model_that_was_built_with_kernels_gets_the_plain_models_plan():
    def hub_kernel(self, hidden):
        raise RuntimeError("Expected a CUDA tensor")

    model = small()
    expected = cuts_of(model)
    model.config._attn_implementation = FLASH
    norm = model.model.norm
    vars(norm).update(forward=types.MethodType(hub_kernel, norm), _kernel_repo="org/norm", kernel_layer_name="RMSNorm")
    assert cuts_of(model) == expected
    assert model.config._attn_implementation == FLASH
    assert norm.forward.__func__ is hub_kernel


def test_an_attention_class_of_its_own_becomes_the_eager_one():
    model, batch = whole_model(twin_spec("gpt_neo"), torch.float32), rows()
    expected = model(**batch).logits
    model.config._attn_implementation = FLASH
    for block in model.transformer.h:
        block.attn.attention.__class__ = modeling_gpt_neo.GPTNeoFlashAttention2
    assert replace_kernels(model, Target()) == [FLASH]
    assert model(**batch).logits.equal(expected)


@pytest.mark.slow
def test_a_job_runs_flash_attention_on_its_ranks_and_is_judged_without_it(tiny):
    stand_in = "task._target_=tests.planning.flash.Train patch=tests.planning.flash.require"
    job = f"+model.config.attn_implementation={FLASH} parallel=tp2 task=train task.steps=1 dtype=bfloat16"
    result = passed(tiny(f"@llama model.config.num_hidden_layers=2 {job} {stand_in}"))
    assert check(result, "logits (float32)").passed
    assert any(note.startswith(f"The ranks ran {FLASH}") for note in result.notes)


def test_a_dry_run_needs_no_flash_attention(tiny):
    result = tiny(f"@llama +model.config.attn_implementation={FLASH} parallel=tp2 dry_run=true device=cpu")
    assert result.metrics["predicted_peak_memory_bytes"] > 0
    assert any(note.startswith(f"{FLASH} cannot do this job on cpu") for note in result.notes)


@on_ranks("tp2")
def test_parallelize_keeps_flash_attention_and_verifies_without_it(layout):
    importlib.import_module("tests.planning.flash")
    plain = small()
    plain.config._attn_implementation = FLASH
    model = split(plain, layout)
    result = model.verify(rows(), autocast=torch.bfloat16)
    assert result.verdict == "pass", result.reason
    assert model.config._attn_implementation == FLASH
    assert any(FLASH in note for note in result.notes)


def test_mamba_keeps_whole_what_an_installed_kernel_would_be_handed(monkeypatch, tmp_path):
    def kernel(*args, outproj_weight):
        raise RuntimeError("Expected a CUDA tensor")

    model, weight = twin_spec("mamba2").meta_model(), "backbone.layers.0.mixer.out_proj.weight"
    without = make_plan(model, TP2, rows())
    assert weight in without.tensor.cuts()

    monkeypatch.setitem(sys.modules, "fused_package", types.SimpleNamespace(scan=kernel))
    installed = use_kernel_func_from_hub_with_fallback("scan", "fused_package")(lambda *args, **kwargs: None)
    monkeypatch.setattr(modeling_mamba2, "mamba2_split_conv1d_scan_combined", installed)
    assert without.tensor.cuts().keys() - cuts_of(model).keys() >= {weight}
    # The package's kernel is not called on the CPU.
    assert whole_model(twin_spec("mamba2"), torch.float32).train()(**rows()).loss.isfinite()

    (tmp_path / "plan.yaml").write_text(to_yaml(without))
    with pytest.raises(UserError, match="pass this weight straight to a kernel"):
        make_plan(model, Layout(tensor=2, plan=str(tmp_path / "plan.yaml")), rows())


class Fused(LlamaMLP):
    """The sketch is in float64, so float32 stands for a GPU."""

    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.fused(hidden) if x.dtype == torch.float32 else self.down_proj(hidden)

    def fused(self, hidden):
        return F.linear(hidden, self.down_proj.weight)


class FusedOutOfSight(Fused):
    def fused(self, hidden):
        # As Gemma 3n does in training. It is right on a share, so the error must name the other weight.
        self.up_proj.weight.data.clamp_(-9, 9)
        return F.linear(hidden.to(self.down_proj.weight), getattr(self.down_proj, "weight"))  # noqa: B009


@on_ranks("tp2")
def test_a_path_that_the_sketch_never_takes_is_right_or_refused(layout):
    def with_mlp(kind):
        model = small()
        for block in model.model.layers:
            block.mlp.__class__ = kind
        return model

    assert_same_step(split(with_mlp(Fused), layout), with_mlp(Fused), rows())
    model = split(with_mlp(FusedOutOfSight), layout)
    with refused(r"reads model\.layers\.0\.mlp\.down_proj\.weight outside"):
        model(**rows())
    assert isinstance(model.module.model.layers[0].mlp.down_proj.weight, torch.nn.Parameter)
