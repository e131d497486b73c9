"""adapter=lora, in every task."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetune.samples import chatml_loss, conversations
from tests.helpers import check, passed, plan, tensors

slow = pytest.mark.slow


@pytest.fixture
def saved_adapter(chat_model, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(chat_model), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model, tmp_path / "adapter"


@pytest.mark.slow
@pytest.mark.sample("tp2", "pp2 *")
@pytest.mark.parametrize("layout", ["tp2", "pp2 adapter.merge=true", "fsdp2"])
def test_what_is_saved_has_learned(tune, chat_model, tmp_path, layout):
    result = passed(tune(f"parallel={layout} adapter=lora task.steps=9 data.eval_path={tmp_path}/chat.jsonl"))
    tokenizer, folder = AutoTokenizer.from_pretrained(result.folder / "model"), result.folder / "model"
    base = AutoModelForCausalLM.from_pretrained(chat_model)
    before = chatml_loss(base, tokenizer, conversations(10)).item()
    assert (folder / "adapter_config.json").exists() != ("merge" in layout)
    model = (AutoModelForCausalLM if "merge" in layout else peft.AutoPeftModelForCausalLM).from_pretrained(folder)
    after = chatml_loss(model, tokenizer, conversations(10)).item()
    assert result.output["eval_losses"] == pytest.approx([before, after], rel=1e-4) and after < before - 0.1
    # Two moments of the adapter alone, and a share of the base layers.
    adapter_bytes = 4 * 2 * 8 * (4 * 64 + 3 * 96)
    assert all(0 < usage.optimizer_bytes <= 2 * adapter_bytes for usage in result.ranks)
    assert all(usage.parameter_bytes < 0.55 * 4 * base.num_parameters() + adapter_bytes for usage in result.ranks)


def test_an_adapters_folder_is_a_model(job, saved_adapter):
    model, folder = saved_adapter
    result = passed(job(f"model={folder} parallel=tp2 task=forward save_tensors=true"))
    saved = tensors(result)
    expected = model(input_ids=saved["input.input_ids"], attention_mask=saved["input.attention_mask"]).logits
    torch.testing.assert_close(saved["logits"][0], expected[0].detach(), atol=1e-4, rtol=1e-4)
    assert "base_layer" in str(plan(result))


@slow
@pytest.mark.sample("task=hybrid *", "task=generate parallel=fsdp2 *", "task=train parallel=dp2 *")
@pytest.mark.parametrize(
    "overrides",
    [
        "task=generate parallel=tp2_pp2",
        "task=generate parallel=fsdp2 dtype=bfloat16",
        "task=hybrid parallel=tp2",
        "task=checkpoint parallel=pp2 adapter.merge=true",
        "task=train parallel=fsdp2 parallel.tensor=2 dtype=bfloat16 task.save=true",
        "task=train parallel=dp2 parallel.zero=1 task.activation_checkpointing=true reference_memory_gb=0.0025",
    ],
)
def test_every_task_takes_an_adapter(job, chat_model, saved_adapter, overrides):
    passed(job(f"model={chat_model} adapter=lora adapter.path={saved_adapter[1]} {overrides}"))


@pytest.mark.breadth
@pytest.mark.parametrize("model", ["gpt2 parallel=tp2", "t5-small parallel=pp2", "@mixtral parallel=tp2", "bert"])
def test_twins_train_save_and_resume(tiny, model):
    first = passed(tiny(f"{model} task=train adapter=lora task.save=true"))
    assert check(passed(tiny(f"{model} task=train adapter=lora task.resume={first.folder}/model")), "restored state")


@slow
def test_a_stage_may_have_nothing_to_train(tune):
    passed(tune("parallel=pp2 adapter=lora adapter.targets=[layers.1.mlp.up_proj] task.steps=4"))


def test_frozen_weights_stay_in_sixteen_bits(job):
    def predicted(more):
        (rank,) = job(f"model=llama-68m model.weights=random task=train dtype=bfloat16 dry_run=true {more}").prediction
        return rank

    full, lora = predicted(""), predicted("adapter=lora")
    assert lora.weights_bytes < 0.52 * full.weights_bytes and lora.optimizer_bytes < 0.01 * full.optimizer_bytes


def test_a_wrong_target_or_base_is_named(job, tiny, chat_model, saved_adapter):
    assert "Did you mean v_proj?" in job(f"model={chat_model} adapter=lora adapter.targets=[q_proj,v_prj]").reason
    assert "does not fit this model" in tiny(f"@llama adapter=lora adapter.path={saved_adapter[1]}").reason


def test_an_adapter_is_saved_only_where_it_will_load_as_it_was_trained(tiny, tmp_path):
    overrides = f"gpt2 task=checkpoint hydra.run.dir={tmp_path}/run"
    assert "are tied" in tiny(f"{overrides} adapter=lora adapter.targets=[lm_head] adapter.merge=true").reason
    passed(tiny(overrides))
    assert tiny(f"{overrides} adapter=lora").verdict == "error"
    assert not (tmp_path / "run/model/adapter_config.json").exists()
