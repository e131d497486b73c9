"""peft's options and added tokens train as in a plain script on each axis, and load again."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.finetune.documented import load_as_documented
from tests.finetune.samples import SIZES, chat_tokenizer, save_model, write_rows
from tests.finetune.scripts import assert_loads_as_trained, lora_losses
from tests.finetune.test_peft_adapters import decoder
from tests.helpers import failed_checks, passed
from tests.planted.tools import on_weight_gradient, zeroed

slow, breadth = pytest.mark.slow, pytest.mark.breadth
PLAIN = "task.dropout=false data.shuffle=false data.eval_path=${data.path}"
OPTIONS = "adapter=lora adapter.use_dora=true adapter.use_rslora=true adapter.modules_to_save=[norm,lm_head]"
OTHER_KINDS = {
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 257},
    "BartForConditionalGeneration": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
    "BertForSequenceClassification": SIZES,
}


@slow
@pytest.mark.sample("fsdp2")
@pytest.mark.parametrize("layout", ["single", "tp2", "pp2", "fsdp2", "cp2", "dp2 parallel.zero=1"])
def test_the_options_train_as_in_a_plain_script(tune, chat_model, layout):
    result = passed(tune(f"parallel={layout} {OPTIONS} {PLAIN} task.steps=4"))
    options = {"use_dora": True, "use_rslora": True, "modules_to_save": ["norm", "lm_head"]}
    expected = lora_losses(AutoModelForCausalLM.from_pretrained(chat_model), chat_model, 4, **options)
    assert result.output["losses"] == pytest.approx(expected, rel=1e-4)
    assert_loads_as_trained(result, *load_as_documented(result.folder / "model"))


@pytest.mark.slow
# In that case's second step the joined row is as long as the model is wide.
@pytest.mark.sample("*parallel=tp2 dtype=bfloat16")
@pytest.mark.parametrize(
    "overrides",
    [
        "@llama parallel=tp2 adapter.dropout=0.1 adapter.targets=[q_proj,down_proj]",
        "@llama parallel=tp2 parallel.sequence=true adapter.targets=[v_proj]",
        "@llama parallel=fsdp2 dtype=bfloat16",
        "@llama parallel=tp2 dtype=bfloat16",
        "@llama parallel=pp2 dtype=bfloat16 model.quantization=nf4",
        "@llama parallel=pp2 adapter.targets=[embed_tokens,q_proj] adapter.dropout=0.1",
        "gpt2 parallel=dp2 adapter.merge=true",
        "@mixtral parallel=ep2",
    ],
)
def test_dora_on_other_layers_and_axes(tiny, overrides):
    passed(tiny(f"{overrides} task=finetune task.steps=4 adapter=lora adapter.use_dora=true"))


@breadth
@pytest.mark.parametrize(
    ("tied", "overrides"),
    [
        (True, "adapter=lora parallel=pp2"),
        (True, "adapter=lora parallel=tp2 adapter.merge=true"),
        (True, "adapter=lora parallel=fsdp2 adapter.modules_to_save=[lm_head]"),
        (False, "adapter=lora parallel=tp2"),
        (False, "parallel=fsdp2"),
        (True, "parallel=tp2"),
    ],
)
def test_added_tokens_train_and_load_again(tune, tmp_path, tied, overrides):
    before = decoder(tmp_path / "base", tied=tied).get_input_embeddings().weight
    same = f"model={tmp_path}/base {overrides} {PLAIN} data.add_tokens=[It,is,a] hydra.run.dir={tmp_path}/run"
    passed(tune(f"{same} task.steps=2"))
    result = passed(tune(f"{same} task.steps=4"))
    model, tokenizer = load_as_documented(result.folder / "model")
    assert tokenizer("It is a")["input_ids"] == [259, 32, 260, 32, 97]
    assert not any("newly initialised" in note for note in result.notes)
    assert_loads_as_trained(result, model, tokenizer)
    rows = model.get_input_embeddings()(torch.tensor([259, 260]))
    assert 2e-3 < (rows - before.mean(0)).abs().amax(1).min() < 0.02
    assert torch.equal(model.get_output_embeddings()(torch.eye(32)).T[259:], rows) == tied


@slow
def test_added_tokens_stay_tied_under_any_name_and_in_their_order(tune, tmp_path):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 259, "bos_token_id": 256, "eos_token_id": 256}
    chat_tokenizer().save_pretrained(save_model(tmp_path / "base", "GPT2LMHeadModel", **sizes))
    same = f"model={tmp_path}/base adapter=lora task.steps=2"
    result = passed(tune(f"{same} data.add_tokens=[It,is]"))
    model, _ = load_as_documented(result.folder / "model")
    rows = model.get_input_embeddings()(torch.tensor([259, 260]))
    assert torch.equal(model.get_output_embeddings()(torch.eye(32)).T[259:], rows)
    assert "another order" in tune(f"{same} data.add_tokens=[is,It] task.resume={result.folder}").reason


@slow
def test_an_added_token_can_have_a_role_or_a_spare_row(tune):
    result = passed(tune("task.steps=1 data.add_tokens=[PAD] data.tokenizer.pad_token=PAD"))
    model, tokenizer = load_as_documented(result.folder / "model")
    assert (tokenizer.pad_token_id, model.generation_config.pad_token_id, model.config.vocab_size) == (259, 259, 260)


@breadth
@pytest.mark.parametrize(
    ("kind", "adapter", "refusal"),
    [
        ("BertForSequenceClassification", "lora", None),
        ("T5ForConditionalGeneration", "none", None),
        ("T5ForConditionalGeneration", "lora", "needs adapter=none"),
        ("BartForConditionalGeneration", "none", "final_logits_bias cannot grow"),
    ],
)
def test_added_tokens_reach_every_layer_that_reads_tokens_or_are_refused(job, tmp_path, kind, adapter, refusal):
    base = save_model(tmp_path / "base", kind, **OTHER_KINDS[kind], vocab_size=259, eos_token_id=256, pad_token_id=257)
    chat_tokenizer().save_pretrained(base)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "It is", "label": "It was"}, {"text": "Is It", "label": "no"}])
    data = f"data=dataset data.path={rows} data.add_tokens=[It]"
    result = job(f"model={base} task=finetune adapter={adapter} task.steps=2 task.lr=1e-2 {data}")
    if refusal:
        assert result.verdict == "unsupported" and refusal in result.reason
        return
    model, _ = load_as_documented(passed(result).folder / "model")
    stored = load_file(base / "model.safetensors")
    mean = next(value for value in stored.values() if value.shape == (259, 32)).mean(0)
    readers = [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else [model]
    for reader in readers:
        assert 5e-3 < (reader.get_input_embeddings()(torch.tensor(259)) - mean).abs().max() < 0.03


@breadth
def test_one_of_two_tied_layers_trains_alone_and_merges(tune, tmp_path):
    decoder(tmp_path / "base", tied=True)
    options = "adapter=lora adapter.modules_to_save=[embed_tokens] adapter.merge=true"
    result = passed(tune(f"model={tmp_path}/base {options} {PLAIN} parallel=pp2 task.steps=3"))
    assert_loads_as_trained(result, *load_as_documented(result.folder / "model"))


def magnitudes_start_at_one(model):
    model.model.layers[1].mlp.up_proj.lora_magnitude_vector.default.weight.data.fill_(1)


def rslora_is_forgotten(model):
    model.model.layers[1].mlp.up_proj.scaling["default"] = 16 / 8


def the_added_token_does_not_learn(model):
    on_weight_gradient(model.model.embed_tokens.modules_to_save.default.weight, lambda gradient: zeroed(gradient, 259))


@breadth
@pytest.mark.parametrize("fault", [magnitudes_start_at_one, rslora_is_forgotten, the_added_token_does_not_learn])
def test_a_planted_fault_fails(tune, fault):
    result = tune(f"{OPTIONS} data.add_tokens=[It,is] task.steps=3 patch={__name__}.{fault.__name__}")
    assert result.verdict == "fail" and failed_checks(result)


def test_a_misspelt_module_is_named(tune):
    assert "Did you mean lm_head?" in tune("adapter=lora adapter.modules_to_save=[lm_haed]").reason
    assert (
        "is trained in full"
        in tune("adapter=lora adapter.modules_to_save=[mlp] adapter.targets=[q_proj,up_proj]").reason
    )


@breadth
def test_tokens_are_refused_where_they_could_not_train(tune, tiny):
    assert "no tokenizer of its own" in tiny("gpt2 task=train data.add_tokens=[It]").reason
    first = passed(tune("adapter=lora task.steps=1"))
    assert "cannot get new embeddings" in tune(f"model={first.folder}/model data.add_tokens=[It]").reason
