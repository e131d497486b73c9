"""A base in 4 bits trains as under plain peft and bitsandbytes, is held in 4 bits, and is still verified."""

import functools

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from parallelx.models.four_bit import PackedWeight, packed_form
from tests.finetune.documented import load_as_documented
from tests.finetune.samples import SIZES, chat_tokenizer, save_model, write_rows
from tests.finetune.scripts import assert_loads_as_trained, lora_losses
from tests.helpers import check, failed_checks, passed
from tests.planted.tools import after_step, is_rank, on_gradient, steps_taken
from tests.verdict.optimizers import adamw_8bit

slow, breadth = pytest.mark.slow, pytest.mark.breadth
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
QLORA = "adapter=lora model.quantization=nf4"
PLAIN = "task.dropout=false data.shuffle=false data.eval_path=${data.path}"


@pytest.fixture(autouse=True)
def _offline_bitsandbytes(monkeypatch):
    """On import, it asks the hub for a kernel."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # On a CPU with this feature, its layers would evaluate in bfloat16 whatever the model's dtype.
    monkeypatch.setattr(pytest.importorskip("bitsandbytes").nn.modules, "has_avx512bf16", lambda: False)


def in_4_bits(folder, dtype=torch.float32, **settings):
    config = BitsAndBytesConfig(**NF4 | settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=dtype)


@slow
@pytest.mark.sample("pp2")
@pytest.mark.parametrize("layout", ["single", "dp2", "pp2", "dp2 parallel.zero=1", "cp2"])
def test_the_losses_are_those_of_peft_and_bitsandbytes_across_a_stop(tune, chat_model, tmp_path, layout):
    optimizer = "optimizer=adamw_8bit optimizer.min_8bit_size=64"
    same = f"parallel={layout} {QLORA} {PLAIN} {optimizer} hydra.run.dir={tmp_path}/run"
    passed(tune(f"{same} task.steps=3"))
    result = passed(tune(f"{same} task.steps=6"))
    make = functools.partial(adamw_8bit, lr=3e-3, min_8bit_size=64)
    assert result.output["losses"] == pytest.approx(lora_losses(in_4_bits(chat_model), chat_model, 6, make), rel=1e-4)
    assert check(result, "restored state").passed
    assert_loads_as_trained(result, *load_as_documented(result.folder / "model", in_4_bits=True))
    # Two blocks' matrices in 4.5 bits; and in float32 the embeddings, the head, the norms and the adapter.
    expected = 2 * 10240 * 4.5 / 8 + 4 * (2 * 260 * 32 + 5 * 32 + 2 * 8 * (4 * 64 + 3 * 96))
    held = [usage.parameter_bytes for usage in result.ranks]
    assert (sum(held) if layout == "pp2" else max(held)) == expected == result.metrics["model_parameter_bytes"]


def test_the_backward_keeps_no_dequantised_copy():
    packed = PackedWeight.quantise(torch.randn(48, 64), is_transposed=False)
    weight, saved = packed.as_tensor(torch.bfloat16, torch.device("cpu")), []
    inputs = torch.randn(2, 3, 64, requires_grad=True)
    watching = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
    with watching, torch.autocast("cpu", torch.bfloat16):
        torch.nn.functional.linear(inputs, weight).sum().backward()
    assert [packed_form(each) for each in saved] == [packed]
    torch.testing.assert_close(inputs.grad[0, 0].bfloat16(), packed().sum(0))


STORED = {
    "double": {"bnb_4bit_use_double_quant": True},
    "fp4": {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["lm_head", "down_proj"]},
    "in-bfloat16": {"dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16},
}


@slow
@pytest.mark.sample("double-*")
@pytest.mark.parametrize(("kind", "layout"), [("double", "single"), ("fp4", "pp2"), ("in-bfloat16", "dp2")])
def test_a_stored_checkpoint_needs_no_key(tune, chat_model, tmp_path, kind, layout):
    in_4_bits(chat_model, **STORED[kind]).save_pretrained(stored := tmp_path / "stored")
    chat_tokenizer().save_pretrained(stored)
    result = passed(tune(f"model={stored} adapter=lora parallel={layout} {PLAIN} task.steps=4"))
    base = peft.prepare_model_for_kbit_training(AutoModelForCausalLM.from_pretrained(stored), False)
    assert result.output["losses"] == pytest.approx(lora_losses(base, stored, 4), rel=1e-4)
    model, tokenizer = load_as_documented(result.folder / "model")
    # transformers leaves a stored checkpoint's other weights in their own dtype, and this widens them.
    assert_loads_as_trained(result, peft.prepare_model_for_kbit_training(model, False), tokenizer)


@breadth
@pytest.mark.parametrize("is_stored", [False, True])
def test_transposed_weights_and_a_merge(tune, tmp_path, is_stored):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 260, "eos_token_id": 256, "bos_token_id": 256}
    folder = save_model(tmp_path / "gpt2", "GPT2LMHeadModel", **sizes, initializer_range=0.1)
    base = in_4_bits(folder)
    if is_stored:
        base.save_pretrained(folder := tmp_path / "stored")
    chat_tokenizer().save_pretrained(folder)
    result = passed(tune(f"model={folder} {QLORA} {PLAIN} parallel=pp2 task.steps=3 adapter.merge=true"))
    assert result.output["losses"] == pytest.approx(lora_losses(base, folder, 3), rel=1e-4)
    assert_loads_as_trained(result, *load_as_documented(result.folder / "model"))


@breadth
def test_with_dora_and_added_tokens_and_then_as_a_model(tune, chat_model):
    first = passed(tune(f"{QLORA} {PLAIN} adapter.use_dora=true data.add_tokens=[It] parallel=dp2 task.steps=3"))
    assert_loads_as_trained(first, *load_as_documented(first.folder / "model", in_4_bits=True))
    second = passed(tune(f"model={first.folder}/model {PLAIN} task.steps=1"))
    assert second.output["eval_losses"][0] == pytest.approx(first.output["eval_losses"][-1], rel=2e-5)


@breadth
def test_a_classifiers_head_stays_out_of_4_bits(job, tmp_path):
    base = save_model(tmp_path / "base", "RobertaForMaskedLM", **SIZES, vocab_size=259, initializer_range=0.2)
    chat_tokenizer().save_pretrained(base)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "up", "label": 1}, {"text": "by", "label": 0}])
    data = f"data=dataset data.path={rows} data.eval_path={rows}"
    result = passed(job(f"model={base} task=finetune {QLORA} task.steps=2 task.lr=1e-2 {data}"))
    model, tokenizer = load_as_documented(result.folder / "model", in_4_bits=True)
    loss = model(**tokenizer(["up", "by"], return_tensors="pt"), labels=torch.tensor([1, 0])).loss.item()
    assert loss == pytest.approx(result.output["eval_losses"][-1], rel=2e-5)


@breadth
@pytest.mark.parametrize(
    "overrides",
    [
        "task=generate parallel=pp2",
        "task=forward parallel=dp2 dtype=bfloat16",
        "task=finetune task.steps=5 adapter=lora parallel=pp2 dtype=bfloat16 task.activation_checkpointing=true",
        "task=train adapter=lora dtype=float16 task.save=true",
        "task=train adapter=lora parallel=dp2 reference_memory_gb=0.0025",
        "task=hybrid adapter=lora",
        "task=checkpoint adapter=lora parallel=pp2 dtype=bfloat16",
        "task=train adapter=lora parallel=auto parallel.devices=2",
    ],
)
def test_other_tasks_and_dtypes(job, chat_model, overrides):
    passed(job(f"model={chat_model} model.quantization=nf4 {overrides}"))


@breadth
@pytest.mark.parametrize(
    "model", ["@mixtral parallel=ep2", "t5-small parallel=pp2 dtype=bfloat16", "bert parallel=dp2"]
)
def test_twins(tiny, model):
    passed(tiny(f"{model} task=train {QLORA} task.save=true"))


def layer_of(model):
    return model.model.layers[1].mlp.up_proj.base_layer


def one_scale_is_off(model):
    packed_form(layer_of(model).weight).state.absmax[5] *= 1.01


def halves_of_each_byte_are_swapped_on_one_rank(model):
    if is_rank(1):
        codes = packed_form(layer_of(model).weight).codes
        codes.copy_(codes << 4 | codes >> 4)


def a_code_changes_between_verifications(model):
    taken = steps_taken()
    after_step(lambda _: packed_form(layer_of(model).weight).codes[7].bitwise_xor_(1), lambda: taken() == 4)


def no_gradient_passes_the_4_bit_layer(model):
    on_gradient(layer_of(model), torch.zeros_like)


def the_8_bit_state_loses_its_scales(model):
    weight = model.model.layers[1].mlp.up_proj.lora_B.default.weight
    after_step(lambda optimizer: optimizer.state[weight]["absmax1"].mul_(0.5))


@slow
@pytest.mark.sample("one_scale_is_off-*")
@pytest.mark.parametrize(
    ("fault", "overrides"),
    [
        (one_scale_is_off, "parallel=single"),
        (halves_of_each_byte_are_swapped_on_one_rank, "parallel=dp2"),
        (halves_of_each_byte_are_swapped_on_one_rank, "parallel=pp2 dtype=bfloat16"),
        (a_code_changes_between_verifications, "parallel=single"),
        (no_gradient_passes_the_4_bit_layer, "parallel=single"),
        (the_8_bit_state_loses_its_scales, "optimizer=adamw_8bit optimizer.min_8bit_size=64"),
    ],
)
def test_a_planted_fault_fails(tune, fault, overrides):
    result = tune(f"{QLORA} task.steps=6 {overrides} patch={__name__}.{fault.__name__}")
    assert result.verdict == "fail" and any("layers." in str(place) for place in failed_checks(result).values())


def the_base_is_saved_as_fp4(model):
    from parallelx.models import four_bit

    settings = four_bit.nf4_settings
    four_bit.nf4_settings = lambda model: settings(model) | {"bnb_4bit_quant_type": "fp4"}


@breadth
def test_an_adapter_that_would_load_on_another_base_fails(tune):
    result = tune(f"{QLORA} task.steps=1 patch={__name__}.the_base_is_saved_as_fp4")
    assert "base_layer.weight" in failed_checks(result)["saved model"]


@pytest.mark.sample("*parallel=tp2*", "model.quantization=nf4")
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"{QLORA} parallel=tp2", "parallel.pipeline=2"),
        (f"{QLORA} parallel=fsdp2", "parallel.data=2"),
        (f"{QLORA} adapter.modules_to_save=[down_proj] adapter.targets=[q_proj]", "down_proj is in 4 bits"),
        ("model.quantization=nf4", "set adapter=lora"),
        ("model.quantization=nf4 task=checkpoint", "cannot save 4-bit weights, only an adapter"),
        ("model.quantization=nf4 task=forward backend=transformers", "set backend=torch"),
        ("model.quantization=nf4 task=forward compile=aot_eager", "set compile=none"),
        ("optimizer=adamw_8bit parallel=fsdp2", "choose dp2, pp2"),
    ],
)
def test_what_cannot_take_it_is_refused(job, chat_model, overrides, words):
    result = job(f"model={chat_model} {'' if 'task=' in overrides else 'task=finetune task.steps=1'} {overrides}")
    assert result.verdict == "unsupported" and words in result.reason


@breadth
def test_another_stored_format_is_named(job, chat_model, tmp_path):
    config = BitsAndBytesConfig(load_in_8bit=True)
    AutoModelForCausalLM.from_pretrained(chat_model, quantization_config=config).save_pretrained(tmp_path / "int8")
    assert "is stored in int8; use" in job(f"model={tmp_path}/int8").reason
    assert "int8 already" in job(f"model={tmp_path}/int8 model.quantization=nf4").reason


@breadth
def test_a_run_does_not_resume_on_another_base(tune, tmp_path):
    same = f"adapter=lora hydra.run.dir={tmp_path}/run"
    passed(tune(f"{same} task.steps=1"))
    assert "model.quantization was None and is nf4" in tune(f"{same} task.steps=2 model.quantization=nf4").reason
    assert "not those that" in tune(f"adapter=lora task.resume={tmp_path}/run model.quantization=nf4").reason


@breadth
def test_a_dry_run_counts_4_bits(job):
    def predicted(more):
        (rank,) = job(f"model=llama-68m model.weights=random task=train dtype=bfloat16 dry_run=true {more}").prediction
        return rank.weights_bytes

    in_blocks = 2 * (4 * 768 * 768 + 3 * 768 * 3072)
    assert predicted("adapter=lora") - predicted(QLORA) == pytest.approx(in_blocks * (16 - 4.5) / 8, rel=1e-3)
