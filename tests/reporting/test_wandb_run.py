import gc
import os
import time
from pathlib import Path

import psutil
import pytest

from parallelx.config.compose import compose
from parallelx.config.schema import WandbConfig
from parallelx.jobs.reporting import wandb_run
from parallelx.jobs.reporting.wandb_run import WandbRun, log_result
from parallelx.jobs.reporting.wandb_session import RunLink, call_quietly, has_key
from parallelx.result import Result, Stepped, TrainStep
from tests.reporting.samples import PROFILE, make_result
from tests.reporting.wandb_files import read_run, read_runs
from tests.reporting.wandb_server import API_KEY

AUTO = WandbConfig()


def test_the_offline_file_holds_the_config_metrics_verdict_and_checks(server, tmp_path, capfd):
    result = make_result(tensor=2)
    line = WandbRun(tmp_path, WandbConfig(tags=["nightly"]), "sweep-1").finish(result)

    run = read_run(tmp_path)
    assert run.finished and run.id == RunLink.load(tmp_path).id
    assert (run.name, run.project, run.group) == ("gpt2 generate tp2", "parallelx", "sweep-1")
    assert {"gpt2", "generate", "tp2", "torch", "pass", "nightly"} <= set(run.tags)
    assert result.config.items() <= run.config.items()
    assert result.metrics.items() <= run.summary.items()
    assert run.summary["verdict"] == "pass"
    assert run.summary["rank1/peak_memory_bytes"] == result.ranks[1].peak_memory_bytes
    assert [row["name"] for row in run.table("checks")] == ["logits", "replicas agree"]
    assert run.table("generated") == [{"prompt": "Hello,", "text": " I am a model."}]
    assert line.endswith(f"wandb sync {run.directory}")
    assert not run.record_kinds & {"stats", "environment", "output", "output_raw"}
    assert server.operations == []
    assert capfd.readouterr() == ("", "")


def test_training_is_logged_step_by_step_beside_the_reference(server, tmp_path):
    result = make_result("fail", task="train", data=2)
    result.steps = [TrainStep(step, 1 / step, 1.5, reference_loss=2 / step) for step in range(1, 300)]
    log_result(result, tmp_path, AUTO)

    run = read_run(tmp_path)
    logged = [(row["train/step"], row["train/loss"], row["train/reference_loss"]) for row in run.history]
    assert logged == [(step.step, step.loss, step.reference_loss) for step in result.steps]
    assert run.finished and run.summary["verdict"] == "fail" and "speedup" not in run.summary


def test_the_run_of_a_sweep_is_named_by_what_differs(server, tmp_path):
    swept = {"task.lr": "0.001", "data.path": f"'{'long/' * 30}first.jsonl'", "seed": "1"}
    WandbRun(tmp_path, AUTO, "sweep", swept=swept).finish(make_result())
    assert read_run(tmp_path).name == f"task.lr=0.001 data.path=.../{'long/' * 5}first.jsonl seed=1"


def test_a_refused_job_with_an_invalid_config_gets_a_finished_run(server, tmp_path):
    config = {"model": {"name_or_path": "x" * 300}, "parallel": {"tensor": "two"}, "task": 3, "patch": "\udcff"}
    log_result(Result("error", "Bad \udcff.", config=config), tmp_path, AUTO)
    run = read_run(tmp_path)
    assert run.finished and run.summary["verdict"] == "error" and run.table("checks") == []


@pytest.mark.parametrize(("mode", "variable"), [("disabled", "online"), ("auto", "disabled")])
def test_disabled_writes_nothing(server, tmp_path, monkeypatch, mode, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    assert "disabled" in log_result(make_result(), tmp_path, WandbConfig(mode=mode))
    assert list(tmp_path.iterdir()) == []


def test_auto_is_online_with_a_key_in_netrc(server, tmp_path, capfd):
    Path(os.environ["NETRC"]).write_text(f"machine 127.0.0.1:{server.server_port} login user password {API_KEY}\n")
    line = log_result(make_result(), tmp_path, AUTO)
    link = RunLink.load(tmp_path)
    assert line == f"W&B: {server.url}/team/parallelx/runs/{link.id}"
    assert link.uploaded and server.finished_ids == {link.id}
    assert capfd.readouterr() == ("", "")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(API_KEY.encode() in path.read_bytes() for path in files)


def test_auto_respects_wandb_mode(logged_in, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert "offline" in log_result(make_result(), tmp_path, AUTO)
    assert logged_in.operations == []


def test_online_without_a_key_is_offline_and_says_why(server, tmp_path):
    assert "wandb login" in log_result(make_result(), tmp_path, WandbConfig(mode="online"))
    assert read_run(tmp_path).finished


@pytest.mark.parametrize("status", [401, 503])
def test_a_failing_server_costs_one_wait_and_no_run(logged_in, tmp_path, monkeypatch, capfd, status):
    monkeypatch.setattr(wandb_run, "CONNECT_SECONDS", 1.0)
    logged_in.failures[""] = status
    assert "offline (" in log_result(make_result(), tmp_path / "first", AUTO)
    started = time.monotonic()
    assert "offline (" in log_result(make_result(), tmp_path / "second", AUTO)
    assert time.monotonic() - started < 1
    assert [run.finished for run in read_runs(tmp_path)] == [True, True]
    assert capfd.readouterr() == ("", "")


def test_a_failure_half_way_leaves_one_whole_offline_run(logged_in, tmp_path, monkeypatch):
    answer = logged_in.answer
    monkeypatch.setattr(logged_in, "answer", lambda name, given: {} if name == "ArtifactType" else answer(name, given))
    assert "offline (" in log_result(make_result(), tmp_path, AUTO)
    assert read_run(tmp_path).table("checks")


def test_a_stalled_upload_leaves_one_run_to_sync(logged_in, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_run, "UPLOAD_SECONDS", 1.0)
    logged_in.failures["file_stream"] = 503
    assert "wandb sync --include-online" in log_result(make_result(), tmp_path, AUTO)
    assert read_run(tmp_path).summary["verdict"] == "pass" and not RunLink.load(tmp_path).uploaded


def test_trouble_is_a_line_and_never_an_exception(server, tmp_path):
    assert "failed" in log_result(make_result(), tmp_path, WandbConfig(project="a/b"))
    (tmp_path / "file").touch()
    assert "failed" in log_result(make_result(), tmp_path / "file", AUTO)


def test_a_call_that_hangs_is_abandoned():
    with pytest.raises(TimeoutError):
        call_quietly(lambda: time.sleep(1), seconds=0.05)


@pytest.mark.slow
def test_a_sweep_keeps_open_files_and_objects_flat(server, tmp_path, caplog):
    # pytest would keep every log record.
    caplog.set_level("WARNING", logger="wandb")

    def after(jobs: range) -> tuple[int, int, int]:
        for job in jobs:
            WandbRun(tmp_path / str(job), AUTO, "sweep").finish(make_result())
        gc.collect()
        return psutil.Process().num_fds(), psutil.Process().num_threads(), len(gc.get_objects())

    # The client keeps its last hundred tables, and these jobs log two each.
    files, threads, objects = after(range(55))
    later_files, later_threads, later_objects = after(range(55, 85))
    assert later_files <= files and later_threads <= threads + 1
    assert later_objects - objects < 300
    assert len({run.id for run in read_runs(tmp_path) if run.finished}) == 85


def test_wandbs_own_variables_are_honoured(server, tmp_path, monkeypatch):
    values = {"PROJECT": "mine", "NAME": "first try", "RUN_GROUP": "team", "TAGS": "a,b", "NOTES": "why"}
    for name, value in (values | {"DIR": str(tmp_path / "runs")}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    line = log_result(make_result(), tmp_path / "job", compose([])[0].wandb)
    run = read_run(tmp_path / "runs")
    assert (run.project, run.name, run.group) == ("mine", "first try", "team")
    assert {"a", "b", "pass"} <= set(run.tags)
    assert "no key is set up" in line
    assert compose(["wandb.project=parallelx"])[0].wandb.project == "parallelx"


def test_a_key_is_found_where_wandb_login_puts_it(server, monkeypatch):
    monkeypatch.delenv("WANDB_BASE_URL")
    assert not has_key()
    Path(os.environ["NETRC"]).write_text(f"machine api.wandb.ai\n  login user\n  password {API_KEY}\n")
    assert has_key()


def test_a_profile_goes_to_wandb_with_its_timeline(server, tmp_path):
    result = make_result(pipeline=2)
    result.profile = PROFILE
    (tmp_path / "timeline.json.gz").write_bytes(b"events")
    log_result(result, tmp_path, AUTO)
    assert read_run(tmp_path).summary["profile/largest_loss"] == PROFILE.largest_loss
    assert [path.read_bytes() for path in tmp_path.glob("wandb/*run-*/files/timeline.json.gz")] == [b"events"]


def test_steps_that_a_resumed_run_takes_again_are_logged(server, tmp_path):
    starts = [("fail", {1: 1.0, 2: 0.9, 3: 50.0, 4: 60.0}), (None, {3: 0.8}), ("pass", {3: 0.8, 4: 0.7, 5: 0.6})]
    for verdict, losses in starts:
        run, result = WandbRun(tmp_path, AUTO, resumes=True), make_result(verdict or "error", task="finetune")
        run.update(result)
        for step, loss in losses.items():
            run.update(Stepped(TrainStep(step, loss, 1.0), 5))
        if verdict:
            run.finish(result)
        else:
            # As after a kill, parallelx gets no last word.
            run._run.finish()

    parts = read_runs(tmp_path)
    assert len({part.id for part in parts}) == 1
    # W&B keeps one row for each `_step`, and draws the rows in that order.
    rows = {row["_step"]: row for part in reversed(parts) for row in part.history}
    kept = [(row["train/step"], row["train/loss"]) for _, row in sorted(rows.items())]
    assert kept == [pair for _, losses in starts for pair in losses.items()]
    assert all(part.x_axes["train/*"] == "train/step" for part in parts)
