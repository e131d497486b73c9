"""A plan that a user hands in is proved backward as well as forward, for every kind of split."""

import copy
import functools

import pytest
import yaml
from torch import nn

from parallelx.config.schema import DataConfig, Layout
from parallelx.data.inputs import Inputs
from parallelx.errors import UserError
from parallelx.planning.plan_file import to_yaml
from parallelx.planning.planner import make_plan
from tests.helpers import twin_spec

CONFIGS = {"llama": {"num_key_value_heads": 1, "attention_bias": True}}


@functools.cache
def derived(model_type):
    spec = twin_spec(model_type, **CONFIGS.get(model_type, {}))
    model = spec.meta_model()
    example = Inputs(spec, model, DataConfig(), []).batch(2, 16, labels=False)
    return model, example, yaml.safe_load(to_yaml(make_plan(model, Layout(tensor=2), example)))


@pytest.fixture
def use(tmp_path):
    """Hands back a twin's derived plan after `change` to the first split whose first scope ends with `scope`."""

    def run(model_type, scope="", change=lambda split: None, model=None):
        own, example, document = derived(model_type)
        document = copy.deepcopy(document)
        splits = document["tensor"]["splits"]
        change(next(split for split in splits if split["scopes"][0].endswith(scope)))
        document["tensor"]["splits"] = [split for split in splits if split]
        (tmp_path / "plan.yaml").write_text(yaml.safe_dump(document))
        return make_plan(model or own, Layout(tensor=2, plan=str(tmp_path / "plan.yaml")), example)

    return run


def setting(**fields):
    return lambda split: split.update(fields)


def adding(name):
    return lambda split: split.setdefault("shared", []).append(name)


def cutting(ranges, *names):
    return lambda split: [split["cuts"][name].update(ranges=ranges) for name in names]


def uncut(name):
    return lambda split: split["cuts"].pop(name)


def keys_whole(split, **fields):
    split["columns"].remove("k_proj")
    split.update(fields, cuts={name: cut for name, cut in split["cuts"].items() if "k_proj" not in name})


def sharing_the_whole_latent(split):
    split["shared_outputs"]["kv_a_proj_with_mqa"][0] = 0


def experts_at(boundary):
    def change(split):
        size = split["cuts"]["down_proj"]["size"]
        halves = [[0, boundary], [boundary, size]]
        split["cuts"]["down_proj"]["ranges"] = [[half] for half in halves]
        split["cuts"]["gate_up_proj"]["ranges"] = [[half, [size + end for end in half]] for half in halves]

    return change


def experts_naively(split):
    size = split["cuts"]["down_proj"]["size"]
    split["cuts"]["gate_up_proj"]["ranges"] = [[[0, size]], [[size, 2 * size]]]


@pytest.mark.parametrize("model_type", ["qwen3", "llama", "deepseek_v3", "t5", "gpt_oss", "bert"])
def test_a_derived_plan_is_accepted(use, model_type):
    assert yaml.safe_load(to_yaml(use(model_type)))["tensor"]["splits"] == derived(model_type)[2]["tensor"]["splits"]


@pytest.mark.parametrize(
    ("model_type", "scope", "change"),
    [
        ("llama", "self_attn", functools.partial(keys_whole, shared_outputs={"k_proj": [0, 16]})),
        ("llama", "mlp", dict.clear),
        ("deepseek_v3", ".experts", experts_at(3)),
        ("llama", "lm_head", cutting([[[0, 3], [3, 7]], [[7, 101]]], "weight")),
        ("llama", "embed_tokens", cutting([[[7, 101]], [[0, 7]]], "weight")),
    ],
)
def test_other_right_plans_are_accepted(use, model_type, scope, change):
    use(model_type, scope, change)


@pytest.mark.parametrize(
    ("model_type", "scope", "change", "fix"),
    [
        ("qwen3", "self_attn", setting(shared=["q_norm.weight"]), r"k_norm\.weight\. Add it to `shared`"),
        ("qwen3", "self_attn", adding("q_proj.weight"), "Take it out of `shared`"),
        ("llama", "self_attn", adding("o_proj.bias"), r"o_proj\.bias.*Take it out of `shared`"),
        ("deepseek_v3", "self_attn", adding("kv_a_layernorm.weight"), "Take it out of `shared`"),
        ("deepseek_v3", "self_attn", setting(shared_outputs={}), "kv_a_proj_with_mqa.*`shared_outputs`"),
        ("deepseek_v3", "self_attn", sharing_the_whole_latent, "Keep in `shared_outputs` only"),
        ("llama", "self_attn", setting(shared_outputs={"k_proj": [0, 16]}), "`shared_outputs`"),
        ("llama", "self_attn", setting(columns=["q_proj", "v_proj"]), "k_proj.*Add it to `columns`"),
        ("llama", "self_attn", keys_whole, "k_proj.*add it to `columns`"),
        ("llama", "self_attn", cutting([[[32, 64]], [[0, 32]]], "q_proj.bias"), "not cut like q_proj.weight"),
        ("llama", "self_attn", uncut("q_proj.bias"), "not cut like q_proj.weight"),
        ("llama", "self_attn", lambda split: split["cuts"]["q_proj.weight"].update(dim=1), "Set its dim to 0"),
        ("llama", "lm_head", cutting([[[51, 101]], [[0, 51]]], "weight"), "joined in order"),
        ("llama", "lm_head", setting(kind="embedding"), "not an embedding"),
        ("llama", "embed_tokens", cutting([[[0, 60]], [[50, 101]]], "weight"), "each token must be on one rank"),
        ("gpt2", "lm_head", dict.clear, "is tied to lm_head.weight"),
        ("gpt2", "lm_head", cutting([[[0, 7]], [[7, 101]]], "weight"), "Cut both alike"),
        ("gpt2", "mlp", lambda split: split["scopes"].append(split["scopes"][0]), "in the plan twice"),
        ("deepseek_v3", ".experts", experts_naively, r"Cut gate_up_proj at \[\[\["),
        ("gpt_oss", "experts", experts_at(16), "give a rank different features"),
        ("gpt_oss", "experts", setting(shared=[]), r"Set `shared` to \[down_proj_bias\]"),
        ("gpt_oss", "experts", uncut("gate_up_proj_bias"), "gate_up_proj_bias along dim 1"),
    ],
)
def test_a_wrong_plan_is_refused_with_its_fix(use, model_type, scope, change, fix):
    with pytest.raises(UserError, match=fix):
        use(model_type, scope, change)


class GatedMlp(nn.Module):
    """Multiplies all its inner features by an argument that has a gradient."""

    def __init__(self, mlp):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.register_forward_pre_hook(_add_gate)

    def forward(self, input, gate):
        return self.down_proj(self.gate_proj(input) * self.up_proj(input) * gate)


def _add_gate(_, args):
    return args[0], args[0][..., :1]


def test_an_argument_whose_gradient_is_not_summed_is_refused(use):
    model = copy.deepcopy(derived("llama")[0])
    for layer in model.model.layers:
        layer.mlp = GatedMlp(layer.mlp)
    with pytest.raises(UserError, match=r"gate, which it gets as arguments.* a cut under `arguments`"):
        use("llama", model=model)
    everywhere = {"cut": {"dim": 2, "size": 1, "ranges": [[[0, 1]], [[0, 1]]]}}
    use("llama", "mlp", setting(arguments={"gate": everywhere}), model)


def test_a_gathered_layer_whose_weight_the_model_reads_is_refused(use):
    model = copy.deepcopy(derived("llama")[0])
    model.register_forward_hook(lambda model, _, output: output.logits * model.lm_head.weight.mean())
    with pytest.raises(UserError, match="lm_head is wrong, for the model reads its weight itself"):
        use("llama", model=model)
