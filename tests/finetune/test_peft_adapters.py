"""Adapters that peft wrote are trained further, and what is saved loads as the trained model."""

import json

import peft
import pytest
import torch
import transformers

from parallelx.config.schema import AdapterConfig, ModelConfig
from parallelx.models.kernels import Target
from parallelx.models.spec import ModelSpec
from parallelx.models.weights import weights_of
from parallelx.models.whole import whole_model
from tests.finetune.documented import load_as_documented
from tests.finetune.kinds import save_vision_language_model
from tests.finetune.samples import SIZES, chat_tokenizer, chatml_loss, conversations, save_model, write_rows
from tests.helpers import passed

slow = pytest.mark.slow
ROWS = [*conversations(3), [{"role": "user", "content": "More?"}, {"role": "assistant", "content": "<b><a>"}]]


def decoder(folder, *, tied=False):
    tokens = {"vocab_size": 259, "eos_token_id": 256, "bos_token_id": None, "tie_word_embeddings": tied}
    save_model(folder, "LlamaForCausalLM", **SIZES, **tokens, initializer_range=0.1)
    chat_tokenizer().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def adapt(model, folder, *, adds_tokens=False, saving=None, **settings):
    """Save an adapter that has moved away from its start."""
    tokenizer = chat_tokenizer()
    if adds_tokens:
        tokenizer.add_tokens(["<a>", "<b>"])
        model.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(folder)
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["v_proj", "down_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving or {})
    return model, tokenizer


def train_further(job, tmp_path, overrides=""):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages} for messages in ROWS])
    data = f"data=chat data.path={rows} data.eval_path={rows}"
    return job(f"model={tmp_path}/adapter task=finetune task.steps=2 task.lr=1e-2 {data} {overrides}")


def assert_goes_on_from(result, model, tokenizer):
    before, after = passed(result).output["eval_losses"]
    assert chatml_loss(model, tokenizer, ROWS).item() == pytest.approx(before, rel=2e-5)
    assert chatml_loss(*load_as_documented(result.folder / "model"), ROWS).item() == pytest.approx(after, rel=2e-5)
    assert after < before


TIED = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
TOKENS = {"trainable_token_indices": [259, 260], "adds_tokens": True}
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True, "use_dora": True}
KINDS = {
    "tied-added": (True, TIED | {"adds_tokens": True}, ""),
    "tied-merged": (True, TIED, "adapter.merge=true parallel=tp2"),
    "untied-by-training": (True, {"modules_to_save": ["lm_head"], "adds_tokens": True}, "adapter.merge=true"),
    "added": (False, {"modules_to_save": ["embed_tokens", "lm_head"], "adds_tokens": True}, "parallel=pp2"),
    "added-frozen": (False, {"target_modules": ["embed_tokens", "q_proj"], "adds_tokens": True}, ""),
    "tokens": (True, TOKENS | {"saving": {"save_embedding_layers": False}}, "parallel=tp2"),
    "patterns": (False, PATTERNS, "parallel=tp2"),
}


@pytest.mark.sample("tied-*", "tokens", "patterns")
@pytest.mark.parametrize("kind", [name if name == "tied-added" else pytest.param(name, marks=slow) for name in KINDS])
def test_training_goes_on_from_what_peft_saved(job, tmp_path, kind):
    tied, settings, overrides = KINDS[kind]
    model, tokenizer = adapt(decoder(tmp_path / "base", tied=tied), tmp_path / "adapter", **settings)
    assert_goes_on_from(train_further(job, tmp_path, overrides), model, tokenizer)


@slow
def test_an_adapter_of_a_checkpoints_text_part_stays_on_that(job, tmp_path):
    text_part = transformers.AutoModelForCausalLM.from_pretrained(save_vision_language_model(tmp_path / "base"))
    model, tokenizer = adapt(text_part, tmp_path / "adapter")
    assert_goes_on_from(train_further(job, tmp_path), model, tokenizer)


@slow
def test_a_classifiers_head_says_how_many_classes_it_has(job, tmp_path):
    base = save_model(tmp_path / "base", "BertForMaskedLM", **SIZES, vocab_size=259, initializer_range=0.2)
    chat_tokenizer().save_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    settings = {"task_type": "SEQ_CLS", "target_modules": ["query"], "modules_to_save": ["pooler"]}
    model, tokenizer = adapt(model, tmp_path / "adapter", **settings)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "up", "label": 2}, {"text": "by", "label": 0}])
    data = f"data=dataset data.path={rows} data.eval_path={rows}"
    result = passed(job(f"model={tmp_path}/adapter task=finetune task.steps=1 task.lr=1e-2 {data}"))
    batch = tokenizer(["up", "by"], return_tensors="pt") | {"labels": torch.tensor([2, 0])}
    losses = [each(**batch).loss.item() for each in (model, load_as_documented(result.folder / "model")[0])]
    assert losses == pytest.approx(result.output["eval_losses"], rel=2e-5)


def test_a_head_that_nothing_holds_is_not_made_up(job, tmp_path):
    adapt(decoder(tmp_path / "base"), tmp_path / "adapter")
    result = job(f"model={tmp_path}/adapter model.architecture=LlamaForSequenceClassification task=train")
    assert "nor its base has the score.weight" in result.reason


@pytest.mark.parametrize("key", ["alora_invocation_tokens", "a_later_variant"])
def test_a_variant_that_needs_more_than_its_layers_is_refused(job, tmp_path, key):
    adapt(decoder(tmp_path / "base"), tmp_path / "adapter")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: [5]}))
    assert f"has {key}, which jobs do not support" in train_further(job, tmp_path).reason


@pytest.mark.parametrize("start", ["adapter", "base"])
def test_in_sixteen_bits_the_ranks_and_the_reference_start_from_the_same_weights(tmp_path, start):
    adapt(decoder(tmp_path / "base", tied=True), tmp_path / "adapter", **TIED)
    if start == "adapter":
        settings, adapter = {}, AdapterConfig(name="lora", path=str(tmp_path / "adapter"))
    else:
        settings, adapter = {"architecture": "LlamaForSequenceClassification"}, AdapterConfig(name="lora")
    spec = ModelSpec(ModelConfig(name_or_path=str(tmp_path / "base"), **settings), adapter=adapter)
    spec = spec.on(Target(trains=True))
    on_ranks = weights_of(spec, spec.meta_model(torch.bfloat16), tmp_path)
    for name, parameter in whole_model(spec, torch.bfloat16).named_parameters():
        assert torch.equal(on_ranks.read(name).to(parameter.dtype), parameter), name


@slow
def test_tied_embeddings_train_in_float32_under_fsdp(job, tmp_path):
    adapt(decoder(tmp_path / "base", tied=True), tmp_path / "adapter", **TIED)
    passed(job(f"model={tmp_path}/adapter task=train task.steps=1 parallel=fsdp2 dtype=bfloat16"))
