"""The check of a saved model sees every change to its folder that its user would feel, and it needs little memory."""

import json
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.checkpoint import files
from parallelx.checkpoint.replacing import complete_draft
from parallelx.config.schema import Config
from parallelx.jobs.phases import merge
from parallelx.jobs.resolve import resolve_job
from parallelx.models.deferred import Deferred
from parallelx.models.lora import PEFT_PREFIX
from parallelx.models.stored import StoredWeights
from parallelx.models.whole import whole_model
from parallelx.tasks.saved import check_saved, checksums_of
from parallelx.utils.trees import tensors


def saved_job(chat_model, folder, weights="pretrained", **settings):
    """A training job whose model/ transformers or peft has written, and the checksums of that model's weights."""
    task = {"name": "train", "_target_": "parallelx.tasks.train.Train", "save": True, "seq_len": 8}
    config = Config(model={"name_or_path": str(chat_model), "weights": weights}, task=task, device="cpu", **settings)
    threads = torch.get_num_threads()
    job, _ = resolve_job(config, folder, folder, [])
    torch.set_num_threads(threads)
    model = whole_model(job.model, job.weight_dtype)
    if job.model.adapter:
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                torch.nn.init.normal_(parameter, std=0.05)
        model.peft_config["default"].save_pretrained(job.saved_folder)
        stored = {PEFT_PREFIX + name: value for name, value in model.get_adapter_state_dict().items()}
        save_file(stored, job.saved_folder / "adapter_model.safetensors")
    else:
        model.save_pretrained(job.saved_folder)
    job.save_companions(job.saved_folder)
    return job, checksums_of(model.named_parameters())


def set_keys(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def swap_two_columns(path):
    stored = {name: value.clone() for name, value in load_file(path).items()}
    weight = stored[min(stored)]
    weight[:, :2] = weight[:, :2].flip(1)
    save_file(stored, path, {"format": "pt"})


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


def test_a_draft_is_checked_with_the_files_that_it_will_inherit(chat_model, tmp_path):
    job, checksums = saved_job(chat_model, tmp_path)
    draft = shutil.copytree(job.saved_folder, tmp_path / "draft")
    (job.saved_folder / "additional_chat_templates").mkdir()
    (job.saved_folder / "additional_chat_templates" / "earlier.jinja").write_text("{{ messages }}")
    assert check_saved(job, checksums, draft=draft).passed
    complete_draft(job.saved_folder, draft)
    assert check_saved(job, checksums, draft=draft).where == "tokenizer.chat_template"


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


class Allocations(TorchDispatchMode):
    """Counts the most bytes that the tensors made under it have held at once. Mapped files are not counted."""

    def __init__(self):
        super().__init__()
        self.peak, self._held, self._seen = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Deferred in types:
            # The operators that compute it come back here.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        for tensor in tensors(result):
            if not tensor.is_meta and (storage := tensor.untyped_storage()).resizable() and storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self._held += size
        self.peak = max(self.peak, self._held)


BLOCKS = 8


def job_to_merge(folder, monkeypatch, kind="llama", weights="pretrained", blocks=BLOCKS):
    """A bfloat16 LoRA job that has saved its adapter, and the checksums of its weights."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 2} if kind == "mixtral" else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, num_hidden_layers=blocks, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base")
    adapter = {"name": "lora", "r": 1, "merge": True}
    job, checksums = saved_job(folder / "base", folder, weights, adapter=adapter, dtype="bfloat16")
    monkeypatch.setattr(merge, "open_for_checking", lambda _: job)
    return job, checksums


@pytest.mark.sample("mixtral-*")
@pytest.mark.parametrize(("kind", "weights"), [("llama", "pretrained"), ("mixtral", "pretrained"), ("llama", "random")])
def test_the_check_and_the_merge_hold_about_one_block(tmp_path, monkeypatch, kind, weights):
    job, checksums = job_to_merge(tmp_path, monkeypatch, kind, weights)
    block = 4 * job.model.meta_model().num_parameters() // BLOCKS
    monkeypatch.setattr(files, "FILE_BYTES", block // 2)
    # So that no thread of the loader's can escape the count.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with Allocations() as checking:
        assert check_saved(job, checksums).passed
    with Allocations() as merging:
        assert merge.merge_adapter(None).passed
    assert block / 5 < checking.peak < 2 * block
    assert block < merging.peak < 4 * block
    # As other loaders expect them: transformers would read its own stacks of experts too.
    stored, original = (StoredWeights.in_folder(tmp_path / name).shapes for name in ("model", "base"))
    assert stored == original


def test_a_merge_that_fails_leaves_the_earlier_model(tmp_path, monkeypatch):
    job_to_merge(tmp_path, monkeypatch, blocks=1)
    assert merge.merge_adapter(None).passed
    earlier = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *_, **__: None)
    check = merge.merge_adapter(None)
    assert (check.passed, check.where) == (False, "logits")
    assert {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()} == earlier
    assert not list(tmp_path.glob(".model*"))


def test_a_write_to_a_view_of_a_deferred_tensor_is_kept():
    tensor = Deferred(torch.empty(2, 2), lambda: torch.ones(2, 2))
    tensor.data[0].zero_()
    assert torch.equal(tensor, torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
