"""A run trains as a plain script does, on every axis, and keeps proving it."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

import parallelx
from parallelx.errors import ConfigError
from parallelx.result import DISTURBED
from tests.finetune.samples import chat_tokenizer, chatml_loss, conversations, write_rows
from tests.helpers import check, failed_checks, passed

slow = pytest.mark.slow


def plain_run(folder, make_optimizer, steps, schedule="constant_with_warmup", warmup=0):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, losses, rows = make_optimizer(model.parameters()), [], conversations(10)
    scheduler = get_scheduler(schedule, optimizer, warmup, steps)
    for step in range(steps):
        loss = chatml_loss(model, tokenizer, rows[step % 3 * 4 :][:4])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, chatml_loss(model, tokenizer, rows).item()


@pytest.mark.sample("parallel=tp2", "parallel=pp2", "parallel=fsdp2 *")
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=tp2",
        pytest.param("parallel=pp2", marks=slow),
        pytest.param("parallel=fsdp2 task.accumulate=2", marks=slow),
        pytest.param("parallel=dp2 parallel.zero=1 data.pack=false", marks=slow),
        pytest.param("parallel=dp2_tp2_pp2", marks=slow),
    ],
)
def test_the_losses_are_a_plain_scripts(tune, chat_model, tmp_path, layout):
    settings = "task.steps=8 task.warmup_steps=2 task.lr_schedule=cosine task.dropout=false data.shuffle=false"
    intervals = "task.verify_every=5 task.eval_every=4 task.save_every=2 task.keep=2"
    result = passed(tune(f"{layout} {settings} {intervals} data.eval_path={tmp_path}/chat.jsonl"))
    losses, last = plain_run(chat_model, lambda weights: torch.optim.AdamW(weights, 3e-3), 8, "cosine", 2)
    assert result.output["losses"] == pytest.approx(losses, rel=1e-4)
    assert result.output["eval_steps"] == [0, 4, 8]
    assert result.output["eval_losses"][-1] == pytest.approx(last, rel=1e-4)
    assert result.coverage.replayed_steps == [1, 2, 3, 5, 8]
    assert sorted(path.name for path in (result.folder / "checkpoints").iterdir()) == ["step-6", "step-8"]
    saved = [kind.from_pretrained(result.folder / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)]
    assert chatml_loss(*saved, conversations(10)).item() == pytest.approx(last, rel=1e-4)
    assert saved[0].config.attention_dropout == 0.1
    assert parallelx.Result.load(result.folder) == result


@slow
@pytest.mark.sample("*optimizer=sgd*", "*Adafactor*")
@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        ("parallel=fsdp2 optimizer=sgd optimizer.momentum=0.9", lambda w: torch.optim.SGD(w, 3e-3, 0.9, 0, 0.01)),
        (
            "parallel=tp2 optimizer.betas=[0.8,0.9] optimizer.lr=0.01 task.lr=1e-4",
            lambda w: torch.optim.AdamW(w, 0.01, (0.8, 0.9)),
        ),
        ("parallel=tp2 optimizer._target_=torch.optim.Adagrad", lambda w: torch.optim.Adagrad(w, 3e-3, 0, 0.01)),
        (
            "parallel=pp2 optimizer._target_=torch.optim.Adafactor",
            lambda w: torch.optim.Adafactor(w, 3e-3, weight_decay=0.01),
        ),
    ],
)
def test_any_optimizer_is_verified_and_resumes(tune, chat_model, tmp_path, overrides, make):
    overrides += f" task.dropout=false data.shuffle=false hydra.run.dir={tmp_path}/run"
    passed(tune(f"{overrides} task.steps=4"))
    result = passed(tune(f"{overrides} task.steps=7"))
    assert result.output["losses"] == pytest.approx(plain_run(chat_model, make, 7)[0], rel=1e-3)
    assert check(result, "restored state").passed


def test_an_optimizer_that_needs_whole_matrices_is_refused_where_they_are_cut(tune):
    result = tune("parallel=tp2 optimizer._target_=torch.optim.Adafactor")
    assert result.verdict == "unsupported" and "needs whole matrices" in result.reason
    assert "momentun" in tune("optimizer=sgd optimizer.momentun=0.9").reason
    assert "Muon does not take model.norm.weight" in tune("optimizer._target_=torch.optim.Muon").reason


@slow
def test_an_optimizer_that_treats_matrices_differently_is_replayed_on_their_shapes(tune):
    passed(tune("parallel=tp2 task.steps=2 optimizer._target_=tests.planted.finetune.DecaysOnlyMatrices"))


@slow
def test_epochs_count_rows_and_dropout_is_on_between_verifications(tune):
    on, off = (passed(tune(f"task.epochs=2 task.dropout={switch}")) for switch in ("true", "false"))
    assert len(on.steps) == 6 and on.metrics["rows_read"] == 10
    assert on.output["losses"][:3] == off.output["losses"][:3]
    assert on.output["losses"][3] != off.output["losses"][3]


@slow
@pytest.mark.sample("*adapter=lora")
@pytest.mark.parametrize("overrides", ["parallel=tp2 dtype=bfloat16", "parallel=fsdp2 dtype=float16 adapter=lora"])
def test_sixteen_bits_are_checked_in_float32_first(tune, overrides):
    result = passed(tune(f"{overrides} task.steps=6"))
    assert check(result, "gradients (float32)").passed and result.coverage.replayed_steps == [1, 2, 3, 6]


@slow
def test_a_model_with_relu_is_checked_in_float64_first(tiny, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "2")
    overrides = "t5-small task=finetune task.steps=2 task.batch_size=32"
    result = passed(tiny(overrides))
    assert check(result, "gradients (float64)").limit <= 1e-4 and any("ReLU" in note for note in result.notes)
    result = tiny(f"{overrides} patch=tests.planted.finetune.gradient_off_by_a_little")
    assert "gradients (float64)" in failed_checks(result)


@slow
def test_a_run_whose_cores_were_taken_has_no_valid_timing(tune):
    result = tune("parallel=dp2 task.steps=2 verify=false patch=tests.planted.finetune.second_rank_waits_for_a_core")
    assert result.metrics["timing_valid"] is False and any(note.startswith(DISTURBED) for note in result.notes)


@slow
def test_rows_that_are_cut_are_counted(tune, tmp_path):
    result = passed(tune(f"task.seq_len=40 data.eval_path={tmp_path}/chat.jsonl"))
    cut = sum(len(chat_tokenizer().apply_chat_template(row)["input_ids"]) > 40 for row in conversations(10))
    for rows in ("rows", "evaluation rows"):
        assert any(note.startswith(f"{cut} of 10 {rows} were cut to 40 tokens") for note in result.notes)


@slow
def test_synthetic_rows_and_a_twin_will_do(tiny):
    result = passed(tiny("bert parallel=pp2 task=finetune task.steps=5"))
    assert len(result.output["losses"]) == 5


@pytest.mark.slow
def test_a_late_fault_is_located_and_the_last_good_checkpoint_is_kept(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "9")
    overrides = (
        f"parallel=tp2 task.steps=20 task.verify_every=6 task.save_every=2 task.keep=1 hydra.run.dir={tmp_path}/r"
    )
    result = tune(f"{overrides} task.padding_free=true patch=tests.planted.finetune.scaled_mlp")
    assert failed_checks(result)["logits"] == "model.layers.1.mlp" and "step 12" in result.reason
    assert len(result.steps) == 12 and not (result.folder / "model").exists()
    assert sorted(path.name for path in result.folder.glob("checkpoints/*step*")) == ["step-6", "suspect-step-10"]
    assert passed(tune(overrides)).output["losses"][:8] == result.output["losses"][:8]


@slow
@pytest.mark.breadth
def test_a_fault_from_step_500_of_1000_is_caught_at_the_next_verification(tune, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "500")
    result = tune(
        "parallel=tp2 task.steps=1000 task.verify_every=260 task.batch_size=1 patch=tests.planted.finetune.scaled_mlp"
    )
    assert failed_checks(result)["logits"] == "model.layers.1.mlp" and len(result.steps) == 520


@slow
@pytest.mark.parametrize(
    ("fault", "overrides", "name", "where"),
    [
        ("scaled_in_every_llama", "parallel=single", "logits", "model.layers.0.mlp"),
        ("scaled_mlp", "parallel=pp2 adapter=lora", "logits", "model.layers.1.mlp"),
        ("nan_in_mlp", "parallel=dp2", "logits", "model.layers.1.mlp"),
        ("moments_cleared", "parallel=dp2", "optimizer state", "exp_avg.model.embed_tokens.weight"),
        ("no_schedule", "task.lr_schedule=linear", "weights", "model.embed_tokens.weight"),
        ("frozen_weight_drifts", "adapter=lora", "weights", "model.norm.weight"),
        ("masks_differ", "parallel=tp2", "replicas", "model.layers.1"),
    ],
)
def test_a_fault_fails_the_run(tune, monkeypatch, fault, overrides, name, where):
    monkeypatch.setenv("FAULT_STEP", "5")
    result = tune(f"{overrides} task.steps=7 patch=tests.planted.finetune.{fault}")
    assert failed_checks(result)[name] == where


@slow
@pytest.mark.parametrize(
    ("fault", "name"),
    [("wrong_only_in_evaluation", "logits of the trained model"), ("overwrites_its_input", "logits")],
)
@pytest.mark.parametrize("task", ["finetune", pytest.param("train", marks=pytest.mark.breadth)])
def test_a_fault_that_both_sides_could_share_or_skip_fails(tune, task, fault, name):
    assert name in failed_checks(tune(f"task={task} task.steps=1 patch=tests.planted.finetune.{fault}"))


@slow
def test_only_the_weights_that_were_verified_are_exported_even_after_a_resume(tune, tmp_path):
    overrides = f"task.steps=1 hydra.run.dir={tmp_path}/run"
    for patch in ("patch=tests.planted.finetune.weight_changes_after_the_last_verification", ""):
        assert failed_checks(tune(f"{overrides} {patch}")) == {"saved model": "model.norm.weight"}
        assert not (tmp_path / "run" / "model").exists()


@slow
@pytest.mark.parametrize("verify", ["true", "false"])
def test_a_run_that_diverges_names_the_step(tune, verify):
    result = tune(f"optimizer=sgd task.lr=1e7 task.clip=null task.steps=30 task.warmup_steps=0 verify={verify}")
    assert result.verdict == "error" and f"of step {len(result.steps)} is not finite" in result.reason
    assert len(result.steps) < 30 and not (result.folder / "model").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=finetune task.steps=5 task.epochs=1", "Drop one"),
        ("task=finetune", "no epochs"),
        ("task=finetune task.steps=5 task.eval_every=2", "nothing to evaluate on"),
        ("task=train optimizer=sgd", "does not use it"),
        ("adapter.r=4", "Set adapter=lora"),
        ("data=chat", "needs a file"),
        ("data=chat data.path=absent.jsonl", "does not exist"),
    ],
)
def test_keys_that_would_be_ignored_are_refused(job, overrides, message):
    with pytest.raises(ConfigError, match=message):
        job(overrides)


@pytest.mark.parametrize("task", ["finetune", "train"])
def test_the_result_has_the_batch_size_that_was_set_although_a_row_is_skipped(tune, tmp_path, task):
    long = [{"role": "user", "content": "why " * 200}, {"role": "assistant", "content": "because"}]
    write_rows(tmp_path / "chat.jsonl", [{"messages": each} for each in [long, *conversations(7)]])
    result = tune(f"task={task} task.seq_len=128 data.shuffle=false dry_run=true")
    assert (result.config["task"]["name"], result.config["task"]["batch_size"]) == (task, 4)
