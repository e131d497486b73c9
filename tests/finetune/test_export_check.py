"""The check of a saved model sees every change to its folder that its user would feel."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from parallelx.config.schema import Config
from parallelx.jobs.resolve import resolve_job
from parallelx.models.lora import PEFT_PREFIX
from parallelx.models.whole import whole_model
from parallelx.tasks.saved import check_saved, checksums_of


def saved_job(chat_model, folder, **settings):
    """A training job whose model/ transformers or peft has written, and the checksums of that model's weights."""
    task = {"name": "train", "_target_": "parallelx.tasks.train.Train", "save": True}
    config = Config(model={"name_or_path": str(chat_model)}, task=task, device="cpu", **settings)
    threads = torch.get_num_threads()
    job, _ = resolve_job(config, folder, folder, [])
    torch.set_num_threads(threads)
    model = whole_model(job.model, job.weight_dtype)
    if job.model.adapter:
        model.peft_config["default"].save_pretrained(job.saved_folder)
        tensors = {PEFT_PREFIX + name: value for name, value in model.get_adapter_state_dict().items()}
        save_file(tensors, job.saved_folder / "adapter_model.safetensors")
    else:
        model.save_pretrained(job.saved_folder)
    job.save_companions(job.saved_folder)
    return job, checksums_of(model.named_parameters())


def set_keys(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def swap_two_columns(path):
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    weight = tensors[min(tensors)]
    weight[:, :2] = weight[:, :2].flip(1)
    save_file(tensors, path, {"format": "pt"})


WHOLE = [
    ("config.json", set_keys(rms_norm_eps=0.1), "config.rms_norm_eps"),
    ("config.json", set_keys(architectures=["LlamaModel"]), "config.architectures"),
    ("config.json", set_keys(dtype="bfloat16"), "model.embed_tokens.weight"),
    ("generation_config.json", set_keys(eos_token_id=3), "generation_config.eos_token_id"),
    ("model.safetensors", swap_two_columns, "lm_head.weight"),
    ("chat_template.jinja", lambda path: path.write_text("{{ messages }}"), "tokenizer.chat_template"),
    ("tokenizer_config.json", set_keys(padding_side="left"), "tokenizer.padding_side"),
    ("tokenizer.json", set_keys(normalizer={"type": "Lowercase"}), "tokenizer"),
    ("tokenizer.json", lambda path: path.write_text("{"), "model"),
]
ADAPTER = [
    ("adapter_config.json", set_keys(lora_alpha=32), "adapter_config.lora_alpha"),
    ("adapter_config.json", set_keys(use_rslora=True), "adapter_config.use_rslora"),
    ("adapter_config.json", set_keys(base_model_name_or_path="other"), "adapter_config.base_model_name_or_path"),
    ("base/config.json", set_keys(rms_norm_eps=0.1), "config.rms_norm_eps"),
    ("adapter_model.safetensors", swap_two_columns, "model.layers.0.mlp.down_proj.lora_A.default.weight"),
]


@pytest.mark.parametrize(("adapter", "changes"), [("none", WHOLE), ("lora", ADAPTER)], ids=["whole", "adapter"])
def test_each_change_is_named(chat_model, tmp_path, adapter, changes):
    job, checksums = saved_job(chat_model, tmp_path, adapter={"name": adapter})
    assert check_saved(job, checksums).passed
    intact = shutil.copytree(job.saved_folder, tmp_path / "intact")
    for name, change, where in changes:
        change(job.saved_folder / name)
        check = check_saved(job, checksums)
        assert (check.passed, check.where) == (False, where)
        shutil.copyfile(intact / name, job.saved_folder / name)


def test_a_loader_that_builds_another_model_from_the_right_files_is_seen(chat_model, tmp_path, monkeypatch):
    job, checksums = saved_job(chat_model, tmp_path)
    load = job.model.model_class.from_pretrained

    def load_with_other_frequencies(*args, **kwargs):
        model, info = load(*args, **kwargs)
        model.model.rotary_emb.inv_freq *= 2
        return model, info

    monkeypatch.setattr(job.model.model_class, "from_pretrained", load_with_other_frequencies)
    assert check_saved(job, checksums).where == "logits"


def test_a_problem_type_that_the_loss_has_filled_in_is_no_change(chat_model, tmp_path):
    job, checksums = saved_job(chat_model, tmp_path)
    set_keys(problem_type="single_label_classification")(job.saved_folder / "config.json")
    assert check_saved(job, checksums).passed


def test_a_float64_jobs_adapter_is_in_float64_on_the_ranks_too(chat_model, tmp_path):
    job, checksums = saved_job(chat_model, tmp_path, adapter={"name": "lora"}, dtype="float64")
    assert {parameter.dtype for parameter in job.model.meta_model(torch.float64).parameters()} == {torch.float64}
    assert check_saved(job, checksums).passed
