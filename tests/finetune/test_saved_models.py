"""model/ behaves as it was trained, for a user who has only the docs."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.finetune import documented, kinds
from tests.finetune.documented import load_as_documented
from tests.finetune.samples import chatml_loss, conversations
from tests.helpers import failed_checks, finish, passed, start

slow = pytest.mark.slow
KINDS = [kinds.decoder, kinds.vision_language, kinds.classifier, kinds.t5, kinds.whisper]


@slow
def test_a_new_process_gets_the_last_evaluation_loss(job, tmp_path):
    wanted = {}
    for kind in KINDS:
        overrides = kinds.prepare(kind, folder := tmp_path / kind.__name__)
        for adapter in ("none", "lora"):
            result = job(f"{overrides} adapter={adapter} verify=false hydra.run.dir={folder / adapter}")
            assert result.verdict == "unverified", result.reason
            first, last = result.output["eval_losses"]
            assert abs(first - last) > 1e-3 * first
            wanted[str(folder / adapter / "model")] = last
    status, output = finish(start([documented.__file__, *wanted], tmp_path))
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]) == pytest.approx(wanted, rel=2e-5)

    for adapter in ("none", "lora"):
        assert load_as_documented(tmp_path / "whisper" / adapter / "model")[0].generation_config.language
        assert (tmp_path / "vision_language" / adapter / "model/video_preprocessor_config.json").exists()
    folder = tmp_path / "vision_language/lora/model"
    by_auto_class = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    loss = chatml_loss(by_auto_class, transformers.AutoTokenizer.from_pretrained(folder), conversations(3)[1:])
    assert loss.item() == pytest.approx(wanted[str(folder)], rel=2e-5)


@pytest.mark.parametrize(
    "overrides",
    ["adapter=lora", pytest.param("adapter=lora adapter.merge=true", marks=slow), "task=train task.save=true"],
)
def test_generation_stops_at_the_token_that_ends_a_turn(job, tmp_path, overrides):
    run = kinds.prepare(kinds.decoder, tmp_path)
    if "task=train" in overrides:
        run = run.replace("task=finetune", "").replace("data.eval_path=${data.path}", "task.batch_size=2")
    result = passed(job(f"{run} {overrides}"))
    model, tokenizer = load_as_documented(result.folder / "model")
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    written = model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=4, sequence_bias=[[[end], 1e3]])
    assert written.tolist() == [[5, 6, end]]
    assert model.generation_config.pad_token_id == tokenizer.pad_token_id
    assert any("has its own rms_norm_eps, eos_token_id" in note for note in result.notes) == (
        overrides == "adapter=lora"
    )


@slow
def test_an_adapter_keeps_its_classes_when_it_is_trained_further(job, tmp_path):
    run = kinds.prepare(kinds.classifier, tmp_path)
    first = passed(job(f"{run} adapter=lora"))
    assert any("id2label" in note and "checkpoints.md" in note for note in first.notes)
    run = run.partition(" model.architecture")[0]
    second = passed(job(f"{run} adapter=lora adapter.path={first.folder}/model"))
    assert second.output["eval_losses"][0] == pytest.approx(first.output["eval_losses"][-1], rel=2e-5)
    assert load_as_documented(second.folder / "model")[0].config.id2label == {0: "mild", 1: "hot", 2: "cold"}


@slow
def test_the_check_sees_a_frozen_weight_that_the_base_lacks_and_the_adapter_lost(job, tmp_path):
    kinds.prepare(kinds.decoder, tmp_path)
    stored = load_file(file := tmp_path / "base/model.safetensors")
    del stored["model.norm.weight"], stored["model.embed_tokens.weight"]
    save_file(stored, file, {"format": "pt"})
    run = f"model={tmp_path}/base task=checkpoint adapter=lora"
    passed(job(run))
    assert (
        "embed_tokens" in failed_checks(job(f"{run} patch=tests.planted.finetune.forget_frozen_weights"))["saved model"]
    )


def test_a_token_without_an_embedding_is_refused(job, chat_model):
    result = job(f"model={chat_model} task=checkpoint", "data.tokenizer.pad_token=PAD", "data.tokenizer.sep_token=SEP")
    assert "for which the model has no embedding" in result.reason


def test_an_adapter_on_random_weights_names_no_checkpoint(job, chat_model):
    folder = passed(job(f"model={chat_model} model.weights=random task=checkpoint adapter=lora")).folder / "model"
    assert not peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    again = job(f"model={folder} task=forward dry_run=true").config["model"]
    assert (again["name_or_path"], again["weights"]) == (str(chat_model), "random")
