"""PEFT models train, generate and save as PEFT does."""

import torch

import parallelx
from tests.frontend import losses
from tests.frontend.scripts import EACH_AXIS, assert_same, assert_same_step, on_ranks, refused, rows, small, split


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


@on_ranks()
def test_the_base_model_is_the_reference_of_dpo(layout):
    plain, batch = adapted("lora"), rows()
    model = split(plain, layout)
    with torch.no_grad(), model.disable_adapter():
        assert_same(model(**batch, gather=True).logits, small()(**batch).logits)
    assert_same_step(model, plain, batch, losses.dpo)
    if layout != "dp2":
        with refused("merge it into a plain model"):
            model.merge_and_unload()
