"""PEFT models train, generate and save as PEFT does."""

from pathlib import Path

import pytest
import torch

import parallelx
from parallelx.checkpoint.shards import open_tensors
from tests.parallelize import losses
from tests.parallelize.scripts import (
    EACH_AXIS,
    assert_same,
    assert_same_gradients,
    assert_same_step,
    on_ranks,
    refused,
    rows,
    small,
    split,
)

pytestmark = pytest.mark.slow


def adapted(kind, seed=0):
    import peft

    base, lora = small(), {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = {
        "lora": lambda: peft.LoraConfig(target_modules="all-linear", **lora),
        "dora": lambda: peft.LoraConfig(
            target_modules=["q_proj", "o_proj"], use_dora=True, modules_to_save=["lm_head"], **lora
        ),
        "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    }[kind]()
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config).eval()


@pytest.mark.sample("tp2-lora", "tp2-dora", "pp2-prompt", "fsdp2-lora")
@on_ranks(*EACH_AXIS, "fsdp2_tp2_pp2", kind=["lora", "dora", "prompt"])
def test_an_adapter(layout, kind):
    import peft

    plain, batch = adapted(kind), rows()
    model = split(plain, layout)
    assert_same_step(model, plain, batch, accumulate=2)
    assert_same(model(batch["input_ids"], gather=True).logits, plain(batch["input_ids"]).logits)
    prompts = {"input_ids": batch["input_ids"], "attention_mask": torch.ones(4, 10).long(), "max_new_tokens": 4}
    if kind == "prompt" and "pp" in layout:
        with refused("learned prompt"):
            model.generate(**prompts)
    else:
        assert_same(model.generate(**prompts), plain.generate(**prompts))

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    optimizer.step()
    parallelx.save_checkpoint(model, "out", optimizer)
    assert_same(peft.PeftModel.from_pretrained(small(), "out")(**batch).logits, plain(**batch).logits)
    other = split(adapted(kind, seed=1), layout)
    parallelx.load_checkpoint(other, "out", torch.optim.AdamW(other.parameters()))
    assert_same_step(other, plain, batch)


@pytest.mark.sample("pp2-", "fsdp2-")
@on_ranks()
def test_the_base_model_is_the_reference_of_dpo(layout):
    plain, batch = adapted("lora"), rows()
    model = split(plain, layout)
    with torch.no_grad(), model.disable_adapter():
        assert_same(model(**batch, gather=True).logits, small()(**batch).logits)
    assert_same_step(model, plain, batch, losses.dpo)
    if layout != "dp2":
        with refused("merge it into the unsplit model"):
            model.merge_and_unload()


def with_lora(base=None, **settings):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "init_lora_weights": False, "target_modules": ["q_proj"]} | settings)
    return peft.get_peft_model(base or small(), config).eval()


@on_ranks("pp2", "tp2")
def test_switching_to_modules_that_the_example_did_not_run(layout):
    plain, batch = with_lora(modules_to_save=["embed_tokens"]), rows()
    other = with_lora(target_modules=["v_proj", "down_proj", "lm_head"]).peft_config["default"]
    plain.add_adapter("other", other)
    plain.get_input_embeddings().modules_to_save["default"].weight.data.mul_(2)
    model = split(plain, layout)
    with torch.no_grad(), model.disable_adapter():
        assert_same(model(**batch, gather=True).logits, small()(**batch).logits)
    for each in (model, plain):
        each.set_adapter("other")
    assert_same_step(model, plain, batch)


@pytest.mark.sample("tp2-", "fsdp2-")
@on_ranks()
def test_a_loss_that_calls_the_model_without_its_adapter(layout):
    plain, batch = adapted("lora"), rows()
    model = split(plain, layout)

    def distance(caller):
        def loss_fn(output, batch):
            with torch.no_grad(), caller.disable_adapter():
                reference = caller(input_ids=batch["input_ids"]).logits
            return (output.logits - reference).square().sum(), reference.numel()

        return loss_fn

    total, count = distance(plain)(plain(**batch), batch)
    (total / count).backward()
    assert_same(model.step(batch, distance(model)), total / count)
    assert_same_gradients(model, plain)


@pytest.mark.sample("tp2-")
@on_ranks("tp2", "pp2", "fsdp2")
def test_a_loss_that_reads_a_frozen_share_is_refused(layout):
    model = split(with_lora(small(vocab_size=68)), layout)
    head = model.get_output_embeddings()

    def loss_fn(output, batch):
        return (output.hidden_states[-1] @ head.weight.T).logsumexp(-1).sum(), len(batch["input_ids"])

    with refused("reaches the model's weights"):
        model.step(rows() | {"output_hidden_states": True}, loss_fn)
    assert model.step(rows(), lambda output, _: output.logits.to(head.weight.dtype).mean()).isfinite()


@pytest.mark.sample("tp2-thawed norms", "pp2-prompt encoder")
@on_ranks("tp2", "pp2", kind=["thawed norms", "prompt encoder"])
def test_a_resumed_run_has_what_peft_does_not_save(layout, kind):
    import peft

    def build():
        encoder = peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=8, task_type="CAUSAL_LM")
        plain = with_lora() if kind == "thawed norms" else peft.get_peft_model(small(), encoder).eval()
        plain.get_base_model().model.norm.requires_grad_(True)
        model = split(plain, layout)
        return model, torch.optim.AdamW(model.parameters(), lr=0.05)

    model, optimizer = build()
    model.step(rows())
    optimizer.step()
    for save in (parallelx.save_checkpoint, parallelx.start_checkpoint):
        save(model, "out", optimizer)
        resumed, fresh = build()
        parallelx.load_checkpoint(resumed, "out", fresh)
        assert_same(resumed.step(rows()), model.step(rows()), limit=1e-6)
    assert not any(Path("out").glob("adapter_model.*")), "PEFT would load the earlier save's"
    assert not any("k_proj" in name for name in open_tensors(Path("out"), "model").shapes)


@on_ranks("tp2", "fsdp2")
def test_an_adapter_from_transformers_own_add_adapter(layout):
    def build(seed):
        base, config = small(), with_lora().peft_config["default"]
        torch.manual_seed(seed)
        base.add_adapter(config, "mine")
        return base

    plain, batch, reloaded = build(1), rows(), small()
    split(plain, layout).save_pretrained("out")
    reloaded.load_adapter("out")
    assert_same(reloaded(**batch).logits, plain(**batch).logits)
    other = split(build(2), layout)
    parallelx.load_checkpoint(other, "out")
    assert_same_step(other, plain, batch)
