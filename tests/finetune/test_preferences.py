"""DPO on preferences gives TRL's losses under every layout, and a fault in any of its paths fails."""

import csv
import json
import math

import pytest
import torch

from parallelx.config.schema import DataConfig, LossConfig
from parallelx.data.examples import ExampleReader
from parallelx.data.sources import Source
from parallelx.errors import ConfigError, UserError
from parallelx.losses import configured_loss
from tests.finetune.samples import write_rows
from tests.helpers import check, failed_checks, passed

TEXTS = [{"prompt": f"{n} + {n}?", "chosen": f" It is {2 * n}.", "rejected": " No" + "!" * (n % 4)} for n in range(9)]
MESSAGES = [
    {
        name: [{"role": "user" if name == "prompt" else "assistant", "content": text.strip()}]
        for name, text in row.items()
    }
    for row in TEXTS
]
SETTINGS = "task=finetune loss=dpo data=preference data.shuffle=false task.batch_size=3 task.steps=5 task.lr=3e-3"


@pytest.fixture
def dpo(job, chat_model, tmp_path):
    def run(overrides="", rows=MESSAGES):
        path = write_rows(tmp_path / "pairs.jsonl", rows)
        return job(f"model={chat_model} {SETTINGS} data.path={path} {overrides}")

    return run


def trls_log(model, rows, folder, **options):
    import datasets
    import trl

    settings = trl.DPOConfig(
        folder,
        per_device_train_batch_size=3,
        max_steps=5,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        weight_decay=0,
        # TRL turns off only the dropouts that are modules.
        model_init_kwargs={"attention_dropout": 0.0},
        logging_steps=1,
        train_sampling_strategy="sequential",
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
    )
    trainer = trl.DPOTrainer(str(model), args=settings, train_dataset=datasets.Dataset.from_list(rows), **options)
    trainer.train()
    return trainer.state.log_history[:5]


@pytest.fixture(scope="module")
def trls(chat_model, tmp_path_factory):
    return trls_log(chat_model, MESSAGES, tmp_path_factory.mktemp("trl"))


def agree(result, log):
    for ours, theirs in (("loss", "loss"), ("grad_norm", "grad_norm"), ("reward_margin", "rewards/margins")):
        own = [getattr(step, ours) for step in result.steps]
        assert own == pytest.approx([each[theirs] for each in log], rel=2e-3, abs=2e-4), ours
    assert [step.reward_accuracy for step in result.steps[1:]] == pytest.approx(
        [e["rewards/accuracies"] for e in log[1:]]
    )


@pytest.mark.slow
@pytest.mark.sample("parallel=dp2_tp2 task.accumulate=2", "parallel=pp2")
@pytest.mark.parametrize(
    "layout",
    [
        *(f"parallel={each}" for each in ("single", "tp2", "pp2", "fsdp2", "cp2", "dp4", "tp2_cp2")),
        "parallel=dp2_tp2 task.accumulate=2",
        "parallel=pp2 parallel.schedule=gpipe task.activation_checkpointing=true",
        "parallel=tp2 parallel.chunked_loss=false",
    ],
)
def test_the_losses_are_trls(dpo, trls, layout):
    result = passed(dpo(f"task.weight_decay=0 {layout}"))
    agree(result, trls)
    assert check(result, "reference scores").passed


@pytest.mark.slow
@pytest.mark.breadth
def test_texts_are_joined_as_in_trl(dpo, chat_model, tmp_path):
    agree(passed(dpo("task.weight_decay=0", TEXTS)), trls_log(chat_model, TEXTS, tmp_path / "trl"))


@pytest.mark.slow
@pytest.mark.sample("parallel=tp2 dtype=bfloat16")
@pytest.mark.parametrize("layout", ["parallel=fsdp2", "parallel=pp2", "parallel=cp2", "parallel=tp2 dtype=bfloat16"])
def test_under_lora_the_reference_is_the_base(dpo, chat_model, tmp_path, layout):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    result = passed(dpo(f"adapter=lora data.eval_path={tmp_path / 'pairs.jsonl'} task.samples=0 {layout}"))
    model, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(result.folder / "model"),
        AutoTokenizer.from_pretrained(chat_model),
    )

    @torch.no_grad()
    def score(row, answer):
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(row["prompt"] + row[answer], return_tensors="pt")["input_ids"]
        return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None]).sum().item()

    def gaps():
        return torch.tensor([score(row, "chosen") - score(row, "rejected") for row in MESSAGES])

    trained = gaps()
    with model.disable_adapter():
        margin = 0.1 * (trained - gaps()).mean().item()
    assert margin > 0.1 and result.metrics["eval_reward_margin"] == pytest.approx(
        margin, rel=0.03 if "16" in layout else 1e-3
    )


@pytest.mark.slow
@pytest.mark.breadth
def test_a_resumed_run_keeps_its_reference(dpo, tmp_path):
    whole = passed(dpo("task.save_every=2"))
    resumed = passed(dpo(f"task.resume={whole.folder}/checkpoints/step-2 parallel=dp2"))
    assert resumed.output["losses"] == pytest.approx(whole.output["losses"], rel=1e-4)
    passed(dpo(f"task.resume={whole.folder}/checkpoints/step-2 task.batch_size=1 task.steps=4"))


@pytest.mark.slow
def test_a_saved_adapter_is_its_own_reference(dpo):
    first = passed(dpo("adapter=lora"))
    further = passed(dpo(f"adapter=lora adapter.path={first.folder / 'model'} task.steps=2"))
    assert first.output["losses"][-1] < 0.68 and further.output["losses"][0] == pytest.approx(math.log(2))


@pytest.mark.slow
def test_a_run_with_another_loss_is_no_checkpoint_for_dpo(dpo, tune):
    first = tune("task.steps=1 verify=false")
    assert "was not trained with DPO" in dpo(f"task.resume={first.folder}").reason


@pytest.mark.slow
@pytest.mark.sample("adapter_stays_on")
@pytest.mark.parametrize(
    ("fault", "overrides", "named"),
    [
        ("adapter_stays_on", "adapter=lora", "reference scores"),
        ("pairs_swapped", "parallel=dp2", "gradients"),
        ("mean_over_targets", "task.accumulate=2", "gradients"),
        ("one_scale_for_all_tokens", "parallel=tp2", "gradients"),
    ],
)
def test_a_planted_fault_fails(dpo, fault, overrides, named):
    assert named in failed_checks(dpo(f"patch=tests.planted.preferences.{fault} {overrides}"))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [("loss=model", "Set loss=dpo"), ("data=chat", "Set data=preference"), ("data.pack=true", "whole pairs")],
)
def test_what_does_not_go_together_is_refused(dpo, overrides, words):
    with pytest.raises(ConfigError, match=words):
        dpo(overrides)


def test_the_result_counts_the_batch_and_the_speed_in_pairs(dpo):
    result = dpo("task.steps=1 verify=false")
    assert result.config["task"]["batch_size"] == 3
    assert result.metrics["examples_per_second"] * result.metrics["step_seconds"] == pytest.approx(3)


def test_a_subclass_whose_code_would_not_run_is_refused():
    with pytest.raises(ConfigError, match="would not call it"):
        configured_loss(LossConfig(_target_="tests.planted.preferences.Squared"))


def read(path):
    data = DataConfig(name="preference", path=str(path))
    return [(each.conversation, each.rejected) for each in ExampleReader(Source.for_training(data), data).examples()]


@pytest.mark.parametrize(
    ("delimiter", "ending", "encoding"), [(",", "\r\n", "utf-8-sig"), (";", "\n", "utf-16"), ("\t", "\r", "utf-8")]
)
def test_a_table_with_a_title_reads_like_json(tmp_path, delimiter, ending, encoding):
    with (path := tmp_path / "pairs.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator=ending).writerows(
            [["My pairs"], TEXTS[0], *map(dict.values, TEXTS)]
        )
    assert read(path) == read(write_rows(tmp_path / "pairs.jsonl", TEXTS))


def test_a_prompt_may_be_in_the_answers(tmp_path):
    whole = [{name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in MESSAGES]
    beside = [row | {"prompt": row["chosen"][0]["content"]} for row in whole]
    joined = [{name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in TEXTS]
    in_cells = [{name: json.dumps(value) for name, value in row.items()} for row in MESSAGES]
    renamed = [{name.replace("prompt", "input"): value for name, value in row.items()} for row in TEXTS]
    for rows, expected in (
        *((each, MESSAGES) for each in (whole, beside, in_cells)),
        (joined, TEXTS),
        (renamed, TEXTS),
    ):
        assert read(write_rows(tmp_path / "a.jsonl", rows)) == read(write_rows(tmp_path / "b.jsonl", expected))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rejected": None}, "'rejected'"),
        ({"chosen": " "}, "'chosen' is ' '"),
        ({"rejected": TEXTS[0]["chosen"]}, "are the same"),
        ({"chosen": MESSAGES[0]["chosen"]}, "in one form"),
        ({"prompt": "", "chosen": "Yes", "rejected": "No"}, "no 'prompt'"),
        ({"weight": 0.5}, "'weight'"),
        ({"prompt": "", "chosen": "It is 4", "rejected": "It is 5"}, "no 'prompt'"),
        ({"chosen": MESSAGES[0]["chosen"], "rejected": [{"role": "assistant", "content": ""}]}, "is empty"),
        ({"chosen": MESSAGES[0]["chosen"], "rejected": MESSAGES[1]["prompt"] + MESSAGES[1]["chosen"]}, "different pr"),
        ({"prompt": None, "messages": MESSAGES[0]["prompt"] + MESSAGES[0]["chosen"]}, "ends with an answer"),
        ({"chosen": repr(MESSAGES[0]["chosen"])}, "not JSON"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, change, words):
    (path := tmp_path / "pairs.jsonl").write_text(f"{json.dumps(TEXTS[1])}\n{json.dumps(TEXTS[0] | change)}\n")
    with pytest.raises(UserError, match=f"line 2: .*{words}"):
        read(path)
