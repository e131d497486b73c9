"""However a run is stopped, the same command goes on to the losses of an unbroken one."""

import contextlib

import psutil
import pytest

from parallelx.result import Result
from tests.finetune.samples import conversations, write_rows
from tests.helpers import command, finish, passed, start
from tests.reporting.wandb_files import read_runs

pytestmark = pytest.mark.slow

RUN = "task.steps=14 task.save_every=3 task.verify_every=6 task.warmup_steps=2 task.lr_schedule=linear"
# The rows are joined as in the run without a patch, so that dropout draws the same masks.
FAULTS = "task.padding_free=true patch=tests.planted.finetune"


@pytest.fixture(autouse=True)
def fault_step(monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "8")


def only_result(folder):
    (path,) = folder.glob("outputs/*/*/result.json")
    return Result.load(path)


@pytest.mark.parametrize(
    ("fault", "layout", "reason"),
    [("killed", "tp2", "rank 1 was killed"), ("disk_fills", "fsdp2", "could not be written")],
)
def test_with_dropout_under_the_same_layout(tune, tmp_path, fault, layout, reason):
    overrides, folder = f"{RUN} parallel={layout}", f"hydra.run.dir={tmp_path}/run"
    stopped = tune(f"{overrides} {folder} {FAULTS}.{fault}")
    assert stopped.verdict == "error" and reason in stopped.reason and len(stopped.output["losses"]) >= 7
    resumed = passed(tune(f"{overrides} {folder}"))
    assert "The run resumed from step 6." in resumed.notes
    assert resumed.output["losses"] == passed(tune(overrides)).output["losses"]


@pytest.mark.breadth
@pytest.mark.parametrize("more", ["", "adapter=lora data.pack=true task.seq_len=128 task.batch_size=2"])
def test_without_dropout_under_other_layouts(tune, tmp_path, more):
    overrides, folder = f"{RUN} task.dropout=false {more}", f"hydra.run.dir={tmp_path}/run"
    with pytest.raises(KeyboardInterrupt):
        tune(f"{overrides} {folder} parallel=pp2 patch=tests.planted.finetune.terminated")
    assert "stopped after step 8 of 14" in Result.load(tmp_path / "run").reason
    resumed = passed(tune(f"{overrides} {folder} parallel=fsdp2 parallel.tensor=2"))
    assert resumed.output["losses"] == pytest.approx(passed(tune(overrides)).output["losses"], rel=1e-3)


def test_a_stop_before_the_first_verification_says_that_nothing_was_saved(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "2")
    with pytest.raises(KeyboardInterrupt):
        tune(f"{RUN} parallel=dp2 hydra.run.dir={tmp_path}/run {FAULTS}.terminated")
    assert any("none was saved" in note for note in Result.load(tmp_path / "run").notes)
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


@pytest.mark.sample("job_terminated")
@pytest.mark.parametrize("fault", ["job_terminated", "job_interrupted", "job_killed"])
def test_the_same_command_finds_its_folder_and_its_wandb_run(tune, chat, tmp_path, fault):
    status, output = command(f"{chat} {RUN} parallel=dp2 {FAULTS}.{fault}", tmp_path)
    assert only_result(tmp_path).verdict == "error"
    assert status == -9 or (status == 130 and "resumes from checkpoints/step-8" in output), output
    (first,) = read_runs(tmp_path)
    assert first.config["task"]["steps"] == 14 and first.history[6]["train/step"] == 7
    assert first.history[5]["verify/gradients_error"] <= first.history[5]["verify/gradients_limit"]

    status, output = command(f"{chat} {RUN} parallel=dp2", tmp_path)
    assert status == 0 and "step 14/14  loss" in output and "tokens/s" in output, output
    assert only_result(tmp_path).output["losses"] == passed(tune(f"{RUN} parallel=dp2")).output["losses"]
    runs = read_runs(tmp_path)
    assert {run.id for run in runs} == {first.id} and runs[-1].summary["verdict"] == "pass"
    assert {row["train/step"] for run in runs for row in run.history} == set(range(1, 15))


def test_a_killed_job_of_another_task_leaves_a_result_and_a_wandb_run(tmp_path):
    overrides = f"model.size=tiny task=train task.steps=9 {FAULTS}.job_killed"
    assert command(overrides, tmp_path)[0] == -9
    assert "it was killed" in only_result(tmp_path).reason
    assert [run.config["task"]["steps"] for run in read_runs(tmp_path)] == [9]


@pytest.mark.breadth
def test_torchrun_restarts_it(chat, tmp_path):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --max-restarts=1"
    overrides = f"{chat} {RUN} parallel=tp2 {FAULTS}.killed_at_first_start wandb.mode=disabled"
    status, output = finish(start(f"{torchrun} -m parallelx {overrides}".split(), tmp_path))
    assert status == 0, output
    assert "The run resumed from step 6." in passed(only_result(tmp_path)).notes


def test_a_scheduler_that_signals_every_process_gets_a_checkpoint(chat, tmp_path):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    overrides = f"{chat} parallel=tp2 task.steps=100000 task.save_every=100000"
    process = start(f"{torchrun} -m parallelx {overrides}".split(), tmp_path)
    assert any("verified" in line for line in process.stdout)
    for each in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.terminate()
    _, output = finish(process)
    result = only_result(tmp_path)
    assert "The run was stopped" in result.reason, output
    assert (result.folder / "checkpoints" / f"step-{len(result.steps)}").is_dir()


def test_other_settings_or_data_are_refused_and_nothing_is_lost(tune, tmp_path):
    folder = f"hydra.run.dir={tmp_path}/run"
    first = passed(tune(f"{folder} task.steps=4"))
    assert "task.lr was 0.003 and is 0.5" in tune(f"{folder} task.steps=6 task.lr=0.5").reason
    assert Result.load(first.folder) == first
    assert passed(tune(f"{folder} task.steps=4")).output == first.output

    write_rows(tmp_path / "chat.jsonl", [{"messages": messages} for messages in conversations(11)])
    for overrides in (f"{folder} task.steps=4", f"{folder} task.steps=6", f"task.resume={first.folder} task.epochs=2"):
        assert "have changed since the checkpoint" in tune(overrides).reason
    branch = passed(tune(f"task.resume={first.folder} task.steps=6 task.lr=0.001"))
    assert "step 5 began at their start" in " ".join(branch.notes) and branch.metrics["rows_read"] == 8
    assert branch.output["losses"][:4] == first.output["losses"] and branch.steps[5].learning_rate == 0.001


def test_a_stop_in_the_last_step_loses_none(tune, tmp_path):
    overrides = f"parallel=dp2 task.steps=8 data.eval_path={tmp_path}/chat.jsonl"
    resumable = f"{overrides} hydra.run.dir={tmp_path}/run"
    with pytest.raises(KeyboardInterrupt):
        tune(f"{resumable} {FAULTS}.terminated_on_every_rank")
    ended, unbroken = passed(tune(resumable)), passed(tune(overrides))
    assert "The run resumed from step 8." in ended.notes and 8 in ended.coverage.replayed_steps
    assert all(ended.output[key] == unbroken.output[key] for key in ("losses", "eval_losses"))


def test_no_model_goes_out_without_a_last_verification(tune, tmp_path):
    overrides = f"parallel=dp2 task.save_every=5 data.eval_path={tmp_path}/chat.jsonl hydra.run.dir={tmp_path}/run"
    assert tune(f"{overrides} task.steps=8 {FAULTS}.terminated_with_a_fault").verdict == "fail"
    (suspect,) = tmp_path.glob("run/checkpoints/*step-*")
    suspect.rename(suspect.with_name("step-5"))
    ended = passed(tune(f"{overrides} task.steps=5"))
    assert ended.coverage.replayed_steps == [1, 2, 3, 6] and ended.output["eval_steps"] == [0, 5]


def test_a_bad_row_in_the_middle_is_named_after_a_save(tune, tmp_path):
    rows = [{"messages": messages} for messages in conversations(30)]
    overrides = f"data.shuffle=false task.steps=7 hydra.run.dir={tmp_path}/run"
    write_rows(tmp_path / "chat.jsonl", [*rows[:21], {"messages": "oops"}, *rows[22:]])
    stopped = tune(overrides)
    assert stopped.verdict == "error" and "chat.jsonl, line 22" in stopped.reason
    write_rows(tmp_path / "chat.jsonl", rows)
    assert "The run resumed from step 5." in passed(tune(overrides)).notes


def test_an_undecided_verification_is_forgiven_only_under_a_layout_that_was_proved(tune, tmp_path):
    overrides = f"task.save_every=1 task.dropout=false hydra.run.dir={tmp_path}/run {FAULTS}.noisy_after_three_steps"
    passed(tune(f"{overrides} parallel=dp2 task.steps=3"))
    moved = tune(f"{overrides} parallel=tp2 task.steps=4")
    assert moved.verdict == "error" and "Step 4" in moved.reason and "under another layout" in moved.reason
    resumed = tune(f"{overrides} parallel=dp2 task.steps=4")
    assert resumed.verdict == "pass" and any("Step 4 could not be verified" in note for note in resumed.notes)


def test_a_finished_run_is_proved_again_under_another_patch(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "1")
    overrides = f"task.steps=2 hydra.run.dir={tmp_path}/run"
    passed(tune(overrides))
    assert tune(f"{overrides} parallel=tp2 {FAULTS}.scaled_mlp").verdict == "fail"
    assert "Step 3 was verified in place of step 2, and then undone." in passed(tune(f"{overrides} parallel=tp2")).notes


def test_steps_between_two_verified_starts_are_not_passed_off_as_checked(tune, tmp_path):
    folder = f"hydra.run.dir={tmp_path}/run"
    passed(tune(f"{folder} task.steps=1"))
    assert tune(f"{folder} task.steps=2 verify=false parallel=dp2").verdict == "unverified"
    notes = passed(tune(f"{folder} task.steps=3")).notes
    assert "At step 2 the run started under dp2 with verify=false, which checks no step." in notes


def test_another_job_does_not_replace_a_runs_model_or_result(tune, tiny, tmp_path):
    folder = f"hydra.run.dir={tmp_path}/run"
    passed(tune(f"{folder} task.steps=1"))
    files = [tmp_path / "run/result.json", tmp_path / "run/model/model.safetensors"]
    before = [file.read_bytes() for file in files]
    for other in (tiny(f"gpt2 task=checkpoint {folder}"), tune(f"{folder} task.steps=1 dry_run=true")):
        assert other.verdict == "error" and "holds a fine-tuning run" in other.reason
    assert [file.read_bytes() for file in files] == before
