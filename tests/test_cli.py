"""The command line, as a user runs it."""

import json
import os
import shutil
import signal
import time

import pytest

from parallelx import sweep
from parallelx.config.schema import Config
from parallelx.result import DISTURBED, Result
from parallelx.utils.machine import usable_cores
from tests.helpers import ROOT, command, finish, start
from tests.reporting.wandb_files import read_run, read_runs

TINY = "model=gpt2 model.size=tiny"


def results(folder):
    return [Result.load(path) for path in sorted(folder.glob("outputs/**/result.json"))]


@pytest.mark.slow
def test_two_jobs_at_once_each_get_a_folder_a_verdict_and_a_wandb_run(tmp_path):
    arguments = ["-m", "parallelx", "--local_rank=0", *TINY.split(), "parallel=tp2"]
    good, bad = start(arguments, tmp_path), start([*arguments, "patch=tests.planted.jobs.bias_twice"], tmp_path)
    (status, screen), (bad_status, bad_screen) = finish(good), finish(bad)
    assert (status, bad_status) == (0, 1)
    assert "PASS" in screen
    assert "Warning" not in screen
    assert "FAIL" in bad_screen
    assert "transformer.h.1.mlp.c_proj" in bad_screen

    failed, passed = sorted(results(tmp_path), key=lambda result: result.verdict)
    for result in (failed, passed):
        run = read_run(result.folder)
        assert run.finished
        assert run.config["parallel"]["tensor"] == 2
        assert run.summary["verdict"] == result.verdict
        assert run.summary["tokens_per_second"] == pytest.approx(result.metrics["tokens_per_second"])
        assert (result.folder / "logs" / "rank1.log").exists()
    stored = json.loads((passed.folder / "result.json").read_text())
    assert (stored["format"], stored["reason"], stored["config"]["task"]["name"]) == (1, None, "generate")
    assert [len(row) for row in stored["output"]["token_ids"]] == [20, 20]
    assert {"rank", "device", "parameter_bytes", "peak_memory_bytes"} <= stored["ranks"][1].keys()
    assert {"time_to_first_token_seconds", "collective_seconds", "step_seconds_spread"} <= stored["metrics"].keys()


def test_a_bad_config_is_refused_without_a_traceback(tmp_path):
    status, screen = command("model=gtp2 parallel.tensr=2", tmp_path)
    assert status == 2
    assert "2 problems" in screen
    assert "Traceback" not in screen
    assert not (tmp_path / "outputs").exists()


def test_no_speed_up_is_claimed_when_ranks_outnumber_cores(tiny):
    ranks = usable_cores() + 1
    if ranks > 8:
        pytest.skip("needs a machine with few cores")
    result = tiny(f"gpt2 parallel.data={ranks} device=cpu task=train measure.repeats=2")
    assert (result.verdict, result.metrics["timing_valid"], result.metrics["speedup"]) == ("pass", False, None)
    alone = tiny("gpt2 device=cpu task=train measure.repeats=2")
    assert alone.metrics["timing_valid"] != any(note.startswith(DISTURBED) for note in alone.notes)
    assert (alone.metrics.get("mfu", 0) > 0) == alone.metrics["timing_valid"]
    assert (alone.metrics["speedup"] is None) == any("took the cores" in note for note in alone.notes)


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_records_every_job(tmp_path):
    patches = "null,tests.planted.jobs.rank_raises,tests.planted.jobs.nan"
    overrides = f"-m {TINY} task=forward measure.repeats=0 parallel=tp2 patch={patches} seed=0,1"
    first = start(["-m", "parallelx", *overrides.split()], tmp_path)
    while len(list(tmp_path.glob("outputs/**/.done"))) < 2 and first.poll() is None:
        time.sleep(0.02)
    first.send_signal(signal.SIGKILL)
    finish(first)
    finished = {
        marker.parent: (marker.parent / "result.json").stat().st_mtime_ns
        for marker in tmp_path.glob("outputs/**/.done")
    }
    assert 2 <= len(finished) < 6

    status, screen = command(overrides, tmp_path)
    assert status == 1
    assert [result.verdict for result in results(tmp_path)] == ["pass", "pass", "error", "error", "fail", "fail"], (
        screen
    )
    assert {folder: (folder / "result.json").stat().st_mtime_ns for folder in finished} == finished
    assert len(list(tmp_path.glob("outputs/*/*/report.html"))) == 1
    runs = [run for result in results(tmp_path) for run in read_runs(result.folder) if run.finished]
    assert len(runs) == 6
    assert len({run.group for run in runs}) == 1


@pytest.mark.parametrize("file", ["my_kernel.py", "beside_it.cu"])
def test_a_finished_job_runs_again_if_its_patch_has_changed(tmp_path, monkeypatch, file):
    monkeypatch.syspath_prepend(tmp_path)
    values = Config(patch="my_kernel.apply").model_dump()
    (tmp_path / "my_kernel.py").write_text("def apply(model): pass")
    (tmp_path / "beside_it.cu").touch()
    Result("pass").save(tmp_path)
    sweep.mark_finished(tmp_path, sweep.job_digest(values))
    assert sweep.finished_result(tmp_path, sweep.job_digest(values)).verdict == "pass"
    os.utime(tmp_path / file, (0, 0))
    assert sweep.finished_result(tmp_path, sweep.job_digest(values)) is None


@pytest.mark.parametrize(
    ("key", "file"),
    [
        ("data.path", "train/cat/1.png"),
        ("data.eval_path", "rows.txt"),
        ("data.chat_template", "chat.jinja"),
        ("adapter.path", "adapter_model.safetensors"),
    ],
)
def test_a_finished_job_runs_again_if_a_file_that_it_read_has_changed(tmp_path, key, file):
    section, name = key.split(".")
    values = Config(**{section: {name: str(tmp_path)}}).model_dump()
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    before = sweep.job_digest(values)
    assert sweep.job_digest(values) == before
    os.utime(tmp_path / file, (0, 0))
    assert sweep.job_digest(values) != before


def test_a_finished_job_runs_again_if_the_code_of_its_loss_has_changed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_losses.py").touch()
    values = Config(loss={"_target_": "my_losses.focal"}).model_dump()
    before = sweep.job_digest(values)
    os.utime(tmp_path / "my_losses.py", (0, 0))
    assert sweep.job_digest(values) != before


def test_fail_fast_stops_a_sweep_and_an_impossible_job_is_recorded(tmp_path):
    status, _ = command(f"-m {TINY} wandb.mode=disabled parallel.data=100000,1 sweep.fail_fast=true", tmp_path)
    (result,) = results(tmp_path)
    assert (status, result.verdict) == (1, "error")
    assert "100000 ranks" in result.reason


def test_a_sweep_records_refused_jobs_without_their_secrets(tmp_path):
    token = "hf_" + "x" * 34
    overrides = f"-m {TINY} parallel.data=100 wandb.mode=offline,mistake ~sweep.fail_fast data.tokenizer.token={token}"
    status, screen = command(overrides, tmp_path, cold=True)
    assert (status, "Traceback" in screen) == (1, False), screen
    assert "wandb.mode=mistake is not allowed" in results(tmp_path)[1].reason
    assert [path for path in tmp_path.rglob("*") if path.is_file() and token.encode() in path.read_bytes()] == []


def test_jobs_that_differ_only_in_layout_share_a_reference(tiny):
    first, second = (tiny(f"gpt2 task=forward seed=4321 parallel={layout}") for layout in ("tp2", "pp2"))
    assert [(result.folder / "logs" / "reference.log").exists() for result in (first, second)] == [True, False]
    assert first.work == second.work != tiny("gpt2 task=forward seed=4322").work


@pytest.mark.slow
def test_the_wheel_runs_from_any_folder(tmp_path):
    source = tmp_path / "source"
    for name in ("parallelx", "conf"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    status, output = finish(
        start(["-m", "pip", "install", "--no-deps", "--target", "site", source], tmp_path, cold=True)
    )
    assert status == 0, output
    shutil.rmtree(source)
    job = ["-m", "parallelx", *TINY.split(), "parallel=tp2", "wandb.mode=disabled", "measure.repeats=0"]
    status, output = finish(start(job, tmp_path, path=tmp_path / "site"))
    assert status == 0, output
    assert results(tmp_path)[0].environment["commit"] is None
