"""A loss of the user's own, samples, the best checkpoint, and a warm-up by share."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.finetune.samples import conversations, write_rows
from tests.helpers import passed

pytestmark = pytest.mark.slow


@pytest.mark.sample("SquaredMean")
@pytest.mark.parametrize("loss", ["smoothed", "SquaredMean"])
def test_a_loss_of_ones_own_is_one_curve(tune, tmp_path, loss):
    own = f"+loss._target_=tests.planted.preferences.{loss} task.steps=4 task.dropout=false task.samples=0"
    own += f" data.eval_path={tmp_path / 'chat.jsonl'}"
    one, split = passed(tune(own)), passed(tune(f"{own} parallel=dp2_pp2 task.accumulate=2"))
    assert split.output["losses"] == pytest.approx(one.output["losses"], rel=1e-4)
    assert abs(one.output["losses"][0] - 5.6) > 0.01 and len(one.output["eval_losses"]) == 2


@pytest.mark.sample("tp2")
@pytest.mark.parametrize("layout", ["single", "tp2", "pp2", "fsdp2", "cp2"])
def test_the_samples_are_what_plain_transformers_writes(tune, chat_model, tmp_path, layout):
    rows = conversations(13)[10:]
    path = write_rows(tmp_path / "eval.jsonl", [{"messages": each} for each in rows])
    result = passed(tune(f"data.eval_path={path} task.steps=4 task.samples=2 task.max_new_tokens=6 parallel={layout}"))
    tokenizer, samples = AutoTokenizer.from_pretrained(chat_model), result.output["samples"]
    assert len(samples) == 2
    for when, folder in (("before", chat_model), ("after", result.folder / "model")):
        model = AutoModelForCausalLM.from_pretrained(folder)
        for sample, messages in zip(samples, rows, strict=False):
            ids = torch.tensor([tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]])
            written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)[0, ids.shape[1] :]
            assert sample[when] == tokenizer.decode(written, skip_special_tokens=True)


def test_the_best_checkpoint_stays_and_can_be_exported(tune, tmp_path):
    unlike = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Zq wxv ABC"}]
    path = write_rows(tmp_path / "eval.jsonl", [{"messages": unlike}])
    given = f"data.eval_path={path} task.eval_every=1 task.save_every=4 task.keep=1 task.samples=0 task.lr=0.03"
    result = passed(tune(f"{given} task.steps=9 task.warmup_ratio=0.2"))
    assert [step.learning_rate for step in result.steps[:4]] == pytest.approx([0, 0.015, 0.03, 0.03])
    losses, best = result.output["eval_losses"][1:], result.metrics["best_step"]
    assert best == 1 + losses.index(min(losses)) < 8
    assert {each.name for each in (result.folder / "checkpoints").glob("step-*")} == {f"step-{best}", "step-9"}
    exported = passed(
        tune(f"{given} task.warmup_ratio=0.2 task.steps={best} task.resume={result.folder}/checkpoints/step-{best}")
    )
    assert exported.metrics["eval_loss"] == pytest.approx(min(losses), rel=1e-5)


def test_a_resume_evaluates_a_step_that_was_saved_without_its_evaluation(tune, tmp_path):
    same = f"data.eval_path={tmp_path / 'chat.jsonl'} task.samples=0 task.steps=3 verify=false"
    first = tune(f"{same} task.save_every=2")
    resumed = tune(f"{same} task.eval_every=2 task.resume={first.folder}/checkpoints/step-2")
    assert (first.output["eval_steps"], resumed.output["eval_steps"]) == ([0, 3], [0, 2, 3])


def test_a_loss_of_ones_own_is_not_compared_across_batch_sizes(tune, tmp_path):
    same = f"data.eval_path={tmp_path / 'chat.jsonl'} task.samples=0 task.steps=1 verify=false"
    own = "+loss._target_=tests.planted.preferences.SquaredMean"
    one, other = (tune(f"{same} {own} task.batch_size={rows}").metrics["eval_checksum"] for rows in (1, 2))
    assert one != other
