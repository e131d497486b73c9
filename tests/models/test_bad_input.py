"""A mistake in a model's settings or files gets a sentence that names it, and never passes silently."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from parallelx.config.schema import AdapterConfig, Config, ModelConfig
from parallelx.errors import UserError
from parallelx.models import lora
from parallelx.models.spec import ModelSpec
from parallelx.models.whole import whole_model
from tests.helpers import twin_spec
from tests.models.loading import folder_spec, load_as_a_rank, saved_twin


@pytest.fixture
def folder(tmp_path):
    saved_twin("llama", tmp_path / "model")
    return tmp_path / "model"


def test_overrides_of_an_inner_config_are_checked_and_followed_like_the_outer_ones():
    with pytest.raises(UserError, match=r"Did you mean model\.config\.text_config\.hidden_size"):
        twin_spec("gemma3", text_config={"hiden_size": 32}).meta_model()
    assert len(twin_spec("gemma3", text_config={"num_hidden_layers": 2}).config.text_config.layer_types) == 2


@pytest.mark.parametrize("overrides", [{"rope_theta": 5.0}, {"rope_parameters": {"rope_thetta": 5.0}}])
def test_a_rotary_setting_that_would_change_nothing(overrides):
    with pytest.raises(UserError, match=r"Did you mean model\.config\.rope_parameters\.rope_theta\?"):
        twin_spec("llama", **overrides).meta_model()


def test_a_section_of_the_config_is_not_replaced_by_a_word():
    with pytest.raises(UserError, match="rope_parameters has keys of its own"):
        twin_spec("llama", rope_parameters="yarn").meta_model()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"architecture": "AutoModelForCausalLM"}, "not a model class. Set model.architecture to one such as LlamaFor"),
        ({"architecture": "BertModel"}, "BertModel cannot be built from this LlamaConfig"),
        ({"config": {"hidden_act": "sliu"}}, "KeyError: 'sliu'"),
        ({"config": {"attn_implementation": "spda"}}, "spda"),
        ({"weights": "random", "dimensions": {"model_type": "llama", "hidden_size": "wide"}}, "expected int, got str"),
    ],
)
def test_settings_that_give_no_model(folder, settings, words):
    with pytest.raises(UserError, match=words):
        folder_spec(folder, **settings).meta_model()


def test_a_tilde_that_names_no_user():
    with pytest.raises(UserError, match="There is no folder ~models/gpt2"):
        folder_spec("~models/gpt2").meta_model()


def test_a_glob_is_no_pattern_of_targets(folder):
    spec = ModelSpec(ModelConfig(name_or_path=str(folder)), adapter=AdapterConfig(name="lora", targets="*_proj"))
    with pytest.raises(UserError, match=r"Set adapter\.targets"):
        spec.meta_model()


@pytest.mark.parametrize(("file", "what"), [("tokenizer.json", "tokenizer"), ("preprocessor_config.json", "processor")])
def test_a_truncated_companion(folder, file, what):
    (folder / file).write_text("{")
    with pytest.raises(UserError, match=f"The {what} in .* cannot be loaded"):
        getattr(folder_spec(folder), what)()


def test_a_pickle_is_not_read_in_place_of_safetensors_that_transformers_does_not_find(folder, tmp_path, monkeypatch):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder / "model-best.safetensors")
    monkeypatch.delattr(torch, "load")
    with pytest.raises(UserError, match=r"no file named model\.safetensors"):
        load_as_a_rank(folder_spec(folder), torch.float32, tmp_path / "scratch")
    with pytest.raises(UserError, match=r"no file named model\.safetensors"):
        whole_model(folder_spec(folder), torch.float32)


def test_an_adapters_folder_cannot_make_its_base_trusted(folder, tmp_path):
    adapter = tmp_path / "adapter"
    peft.LoraConfig(target_modules=["q_proj"], base_model_name_or_path=str(folder)).save_pretrained(adapter)
    (adapter / "adapter_model.safetensors").touch()
    config = Config(model=ModelConfig(name_or_path=str(adapter)))
    settings = {"weights": "pretrained", "config": {"rms_norm_eps": 0.1}}
    trust = {"trust_remote_code": True, "allow_pickle": True}
    (adapter / lora.BASE_FILE).write_text(json.dumps({"format": 1, "model": settings | trust, "seed": 0}))
    assert lora.as_base_and_adapter(config).model == ModelConfig(name_or_path=str(folder), **settings)
    (adapter / lora.BASE_FILE).write_text("{")
    with pytest.raises(UserError, match="truncated or damaged"):
        lora.as_base_and_adapter(config)
