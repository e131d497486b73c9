"""What a rank loads is what `from_pretrained` gives. benchmarks/loading.py shows that for every type."""

import dataclasses
import json
import pickle
import socket

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM

from parallelx.config.schema import ModelConfig
from parallelx.errors import UserError
from parallelx.models import hub
from parallelx.models.stored import StoredWeights
from parallelx.models.weights import weights_of
from parallelx.models.whole import whole_model
from tests.helpers import check, passed
from tests.models.loading import differences, folder_spec, load_as_a_rank, saved_twin


def rewritten(model_type, folder, change):
    """A saved twin whose tensors have been through `change`."""
    saved_twin(model_type, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder_spec(folder)


def untied_head(tensors):
    return tensors | {"lm_head.weight": tensors["shared.weight"].flip(0)}


def head_differs_in_its_last_bit(tensors):
    head = tensors["transformer.wte.weight"].clone()
    head.view(torch.int32)[-1, -1] ^= 1
    return tensors | {"lm_head.weight": head}


def renamed(*replacements):
    def change(tensors):
        for old, new in replacements:
            tensors = {key.replace(old, new): value for key, value in tensors.items()}
        return tensors

    return change


def mixed_dtypes(tensors):
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return {key: value.to(dtypes[at % 3]) for at, (key, value) in enumerate(tensors.items())}


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


# Frozen sinusoids, weights and buffers that stay in float32, fused experts, renamed keys, a tied bias; and an
# initialiser that runs after loading to compute a buffer, to freeze a parameter, or to write into a loaded tensor.
@pytest.mark.parametrize("model_type", ["marian", "t5", "deepseek_v3", "gpt_neox", "bert", "gptj", "hrm_text", "zaya"])
def test_a_saved_twin_loads_as_through_from_pretrained(model_type, tmp_path):
    saved_twin(model_type, tmp_path)
    for dtype in (torch.float32, torch.float16):
        assert differences(folder_spec(tmp_path), dtype, tmp_path / "scratch") == []


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("t5", untied_head),
        ("gpt2", head_differs_in_its_last_bit),
        ("gpt2", lambda tensors: tensors | {"lm_head.weight": tensors["transformer.wte.weight"].clone()}),
        ("gpt2", renamed(("transformer.wte", "lm_head"))),
        ("gpt2", renamed(("transformer.", ""))),
        ("bert", renamed(("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))),
        ("mixtral", mixed_dtypes),
    ],
    ids=["untied head", "tied in 16 bits only", "head stored twice", "head only", "no prefix", "gamma", "mixed"],
)
def test_checkpoints_as_people_save_them(model_type, change, tmp_path):
    spec = rewritten(model_type, tmp_path, change)
    for dtype in (torch.float32, torch.bfloat16):
        assert differences(spec, dtype, tmp_path / "scratch") == []
    assert not (tmp_path / "scratch").exists(), "the whole model was loaded"


def test_a_sharded_checkpoint(tmp_path):
    saved_twin("llama", tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert differences(folder_spec(tmp_path), torch.float32, tmp_path / "scratch") == []


def test_a_pickled_checkpoint_keeps_its_untied_head(tmp_path):
    rewritten("t5", tmp_path, untied_head)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    spec = folder_spec(tmp_path, allow_pickle=True)
    assert not is_tied(spec.meta_model())
    assert differences(spec, torch.float32, tmp_path / "scratch") == []


def test_what_a_checkpoint_lacks_comes_from_the_models_initialiser_on_both_sides(tmp_path):
    spec = rewritten("bert", tmp_path, lambda tensors: {key: v for key, v in tensors.items() if "cls." not in key})
    ours, reference = load_as_a_rank(spec, torch.float32, tmp_path / "scratch"), whole_model(spec, torch.float64)
    for name, parameter in ours.named_parameters():
        assert torch.equal(parameter.double(), reference.get_parameter(name)), name
    head = ours.cls.predictions
    assert not head.bias.any()
    assert (head.transform.LayerNorm.weight == 1).all()
    assert head.transform.dense.weight.std().item() == pytest.approx(spec.config.initializer_range, rel=0.1)


def test_a_tensor_of_another_shape_is_named(tmp_path):
    saved_twin("gpt2", tmp_path)
    spec = folder_spec(tmp_path, config={"n_positions": 32})
    with pytest.raises(UserError, match=r"such as transformer\.wpe\.weight, do not have the shapes"):
        weights_of(spec, spec.meta_model(), tmp_path / "scratch")


def test_a_rank_learns_the_ties_from_the_spec_and_reads_nothing_for_them(tmp_path, monkeypatch):
    spec = rewritten("t5", tmp_path, untied_head)
    spec.meta_model()
    monkeypatch.delattr(StoredWeights, "read")
    assert not is_tied(pickle.loads(pickle.dumps(spec)).meta_model())


def test_a_preview_has_the_checkpoints_ties_if_it_is_at_hand_and_else_the_configs(tmp_path):
    spec = rewritten("t5", tmp_path, untied_head)
    assert not is_tied(dataclasses.replace(spec, preview=True).meta_model())
    (tmp_path / "model.safetensors").unlink()
    assert is_tied(dataclasses.replace(spec, preview=True).meta_model())


def test_settings_that_an_old_checkpoint_keeps_in_its_config_are_read(tmp_path):
    saved_twin("gpt2", tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"no_repeat_ngram_size": 2}))
    assert folder_spec(tmp_path).meta_model().generation_config.no_repeat_ngram_size == 2


def test_chat_templates_are_downloaded_and_other_subfolders_are_not(tmp_path, monkeypatch):
    wanted = ["config.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "source.spm"]
    fetched = []

    def download(name, *, revision, **patterns):
        assert revision == "commit-of-the-config"
        fetched.extend(filter_repo_objects([*wanted, "onnx/config.json", "adapter/a.json", "model.bin"], **patterns))
        return tmp_path

    (tmp_path / "config.json").touch()
    monkeypatch.setattr(hub, "hf_hub_download", lambda name, file, revision: f"snapshots/commit-of-the-config/{file}")
    monkeypatch.setattr(hub, "snapshot_download", download)
    hub.local_folder(ModelConfig(name_or_path="nobody/chat"), weights=False)
    assert fetched == wanted


@pytest.mark.breadth
def test_flan_t5_keeps_the_head_that_its_config_ties(job):
    result = passed(job("model=auto model.name_or_path=google/flan-t5-small parallel=tp2"))
    plain = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    assert result.metrics["model_parameter_bytes"] == sum(parameter.nbytes for parameter in plain.parameters())


@pytest.mark.slow
def test_an_untied_head_is_trained_saved_and_loaded_back(job, tmp_path):
    rewritten("t5", tmp_path / "source", untied_head)
    result = passed(
        job(f"model=auto model.name_or_path={tmp_path}/source parallel=tp2 task=train task.steps=1 task.save=true")
    )
    assert check(result, "saved model").passed
    assert not is_tied(AutoModelForSeq2SeqLM.from_pretrained(result.folder / "model"))
    assert differences(folder_spec(result.folder / "model"), torch.float32, tmp_path / "scratch") == []


def test_a_repository_without_a_config_is_told_so(tmp_path, monkeypatch):
    def missing(*_, **__):
        raise EntryNotFoundError("config.json")

    monkeypatch.setattr(hub, "hf_hub_download", missing)
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: tmp_path)
    with pytest.raises(UserError, match=r"has no config\.json"):
        hub.local_folder(ModelConfig(name_or_path="nobody/no-config"), weights=False)


def test_a_later_phase_does_not_ask_the_hub_again(tmp_path, monkeypatch):
    asked, settings = [], ModelConfig(name_or_path="nobody/asked-once")
    (tmp_path / "config.json").touch()
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: "snapshots/commit/config.json")
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: asked.append(name) or tmp_path)
    hub.local_folder(settings, weights=False)
    handed_on = pickle.dumps(hub.Downloads())
    for host, count in ((socket.gethostname(), 1), ("another machine", 2)):
        monkeypatch.setattr(hub, "_fetched", {})
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        pickle.loads(handed_on)
        assert (hub.local_folder(settings, weights=False), len(asked)) == (tmp_path, count)
