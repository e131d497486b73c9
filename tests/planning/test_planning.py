import copy

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelx.config.schema import DataConfig, Layout
from parallelx.data.inputs import Inputs
from parallelx.errors import UserError
from parallelx.models.cut import Cut
from parallelx.planning.plan_file import to_yaml
from parallelx.planning.planner import make_plan
from parallelx.planning.tensor.proof import close
from tests.helpers import twin_spec


def plan_of(model_type, config=None, **layout):
    spec = twin_spec(model_type, **config or {})
    model = spec.meta_model()
    return make_plan(model, Layout(**layout), Inputs(spec, model, DataConfig(), []).batch(2, 16, labels=False))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sets(st.integers(0, 3), min_size=1), min_size=1, max_size=30), st.integers(0, 1))
def test_join_is_the_exact_inverse_of_take(holders, dim):
    held = [indices for rank in range(4) if (indices := [at for at, ranks in enumerate(holders) if rank in ranks])]
    cut = Cut.of_indices(dim, len(holders), held)
    whole = torch.randn(len(holders), 3).movedim(0, dim)
    assert torch.equal(cut.join([cut.take(whole, rank) for rank in range(len(held))]), whole)
    assert cut.overlaps == any(len(ranks) > 1 for ranks in holders)


@pytest.mark.parametrize(
    ("model_type", "config", "weight", "first_rank"),
    [
        ("gpt2", {}, "transformer.h.0.attn.c_attn.weight", ((0, 32), (64, 96), (128, 160))),
        ("gpt2", {"add_cross_attention": True}, "transformer.h.3.crossattention.c_attn.weight", ((0, 32), (64, 96))),
        ("gpt2", {"n_head": 3, "n_embd": 48}, "transformer.h.0.attn.c_proj.weight", ((0, 32),)),
        ("bloom", {}, "transformer.h.0.self_attention.query_key_value.weight", ((0, 96),)),
        (
            "phi3",
            {"num_key_value_heads": 2},
            "model.layers.0.self_attn.qkv_proj.weight",
            ((0, 32), (64, 80), (96, 112)),
        ),
        ("phi3", {"num_key_value_heads": 1}, "model.layers.0.self_attn.qkv_proj.weight", ((0, 32), (64, 96))),
        ("t5", {}, "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight", ((0, 2),)),
    ],
)
def test_packings_are_found_from_the_data_flow(model_type, config, weight, first_rank):
    assert plan_of(model_type, config, tensor=2).tensor.cuts()[weight].ranges[0] == first_rank


def test_what_cannot_be_paired_says_why():
    plan = plan_of("gpt2", tensor=8).tensor
    assert "transformer.h.0.attn.c_attn" in plan.unpaired["its 4 heads are too few for 8 ranks"]
    assert ["transformer.wpe.weight"] in plan.replicated.values()


def test_a_large_head_leaves_the_last_stage_fewer_layers():
    assert [stage.blocks for stage in plan_of("gpt2", {"vocab_size": 2000}, pipeline=2).pipeline.stages] == [3, 1]


def test_a_users_plan_is_proved_before_it_is_used(tmp_path):
    derived, path = plan_of("gpt2", tensor=2), tmp_path / "plan.yaml"
    document = yaml.safe_load(to_yaml(derived))

    def use(change):
        changed = copy.deepcopy(document)
        change(changed["tensor"]["splits"][0])
        path.write_text(yaml.safe_dump(changed))
        return plan_of("gpt2", tensor=2, plan=str(path))

    def cut_naively(split):
        for name in ("c_attn.weight", "c_attn.bias"):
            split["cuts"][name]["ranges"] = [[[0, 96]], [[96, 192]]]

    assert use(lambda split: None).tensor.splits == derived.tensor.splits
    with pytest.raises(UserError, match=r"transformer\.h\.0\.attn is wrong"):
        use(cut_naively)
    with pytest.raises(UserError, match="must cover"):
        use(lambda split: split["cuts"]["c_proj.weight"].update(ranges=[[[0, 32]], [[33, 64]]]))
    with pytest.raises(UserError, match="does not have"):
        use(lambda split: split.update(scopes=["transformer.h.9.attn"]))


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min, torch.finfo(torch.float64).min])
def test_masked_entries_hide_no_error_from_a_proof(mask):
    expected, wrong, unmasked = torch.tensor([[1, mask, mask], [2, mask, mask], [1, 1, mask]], dtype=torch.float64)
    assert close(expected.clone(), expected)
    assert not close(wrong, expected)
    assert not close(unmasked, expected)
