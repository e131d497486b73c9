"""What a new user runs into: each case ends in a sentence, and never in a traceback."""

import errno
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from omegaconf import ListConfig

import parallelx
from parallelx.api.cli.run import _withdraw_false_winner
from parallelx.checkpoint.files import read_training_state
from parallelx.checkpoint.reader import _open_optimizer_tensors
from parallelx.errors import ConfigError, UserError
from parallelx.jobs.finetune.folder import read_journal
from parallelx.jobs.finetune.journal import Journal
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.launcher import Launcher
from parallelx.jobs.reporting.objective import Objective
from parallelx.result import Result
from parallelx.sweep import Sweep, mark_finished
from tests.helpers import ROOT, command, finish, start
from tests.reporting.samples import make_result

TINY = "model=gpt2 model.size=tiny wandb.mode=disabled"


def test_the_version_is_our_own(tmp_path):
    assert command("--version", tmp_path, cold=True) == (0, f"parallelx {parallelx.__version__}\n")


def test_tab_completion_works_in_bash(tmp_path):
    script = f"""
        parallelx() {{ "{sys.executable}" -m parallelx "$@"; }}
        eval "$(parallelx -sc install=bash)"
        COMP_WORDBREAKS=" =" COMP_LINE="parallelx task=tr dtype=float32" COMP_POINT=17
        _parallelx && echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "train\n"


@pytest.mark.parametrize(
    "overrides",
    [
        "task=train task.steps=1000000000",
        "task=train task.steps=1000000",
        "task.batch_size=10000000",
        "task.max_new_tokens=1000000000",
        "task=train task.batch_size=1000000 task.seq_len=1000000",
    ],
)
def test_a_job_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, overrides):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    status, screen = finish(start(["-m", "parallelx", *overrides.split()], tmp_path, preexec_fn=cap))
    assert (status, "limit" in screen) == (2, True), screen
    assert overrides.split()[-1].partition("=")[0] in screen


@pytest.mark.parametrize("overrides", ["hydra.run.dir=file/job", "-m hydra.sweep.dir=file/sweep seed=0,1"])
def test_an_output_folder_that_cannot_be_written_gets_a_sentence(tmp_path, overrides):
    (tmp_path / "file").touch()
    status, screen = command(f"{TINY} {overrides}", tmp_path)
    assert (status, len(screen.splitlines())) == (1, 1), screen
    assert "cannot be written" in screen


def test_a_second_sweep_leaves_the_folder_of_a_running_one_alone(tmp_path):
    running = Sweep(tmp_path / "sweep", resume=True)
    (tmp_path / "sweep/0").mkdir()
    mark_finished(tmp_path / "sweep/0", "digest")
    status, screen = command(f"-m {TINY} hydra.sweep.dir=sweep seed=0,1", tmp_path)
    running.finish()
    assert (status, "Another sweep is running" in screen) == (1, True), screen
    assert [path.name for path in (tmp_path / "sweep").glob("[0-9]*/*")] == [".done"]
    assert not (tmp_path / "sweep/multirun.yaml").exists()


FULL_AT_THE_SECOND_RESULT = """
import errno, os, runpy
from parallelx.result import Result

def save(result, folder, save=Result.save):
    if folder.name == "1":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    save(result, folder)

Result.save = save
runpy.run_module("parallelx", run_name="__main__")
"""


def test_a_sweep_that_fills_its_disk_stops_with_a_sentence(tmp_path):
    overrides = f"-m {TINY} hydra.sweep.dir=sweep parallel.data=100 seed=0,1,2"
    status, screen = finish(start(["-c", FULL_AT_THE_SECOND_RESULT, *overrides.split()], tmp_path))
    assert status == 1
    assert "Traceback" not in screen
    assert os.strerror(errno.ENOSPC) in screen and "resumes the sweep" in screen
    assert (tmp_path / "sweep/0/result.json").exists()


def test_an_early_ctrl_c_shows_no_traceback(tmp_path):
    process = start(["-m", "parallelx", *TINY.split()], tmp_path, cold=True)
    # The fork server starts before Hydra is imported.
    while not psutil.Process(process.pid).children():
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)
    status, screen = finish(process)
    assert (status, "Traceback" in screen) == (130, False), screen


@pytest.mark.parametrize(
    "state",
    [{"format": 1}, {"format": "1"}, {"format": 1, "extra": 3}, {"format": 1, "extra": {}, "groups": []}, []],
)
def test_a_state_without_its_keys_is_named(tmp_path, state):
    (tmp_path / "training").mkdir()
    (tmp_path / "training/state.json").write_text(json.dumps(state))
    with pytest.raises(UserError, match="state"):
        read_training_state(tmp_path, "extra")


@pytest.mark.parametrize("lost", ["steps", "verifications", "position"])
def test_a_journal_without_its_keys_does_not_start_the_run_again(tmp_path, lost):
    (tmp_path / "training").mkdir()
    journal = {key: value for key, value in Journal({}, 4).to_json().items() if key != lost}
    (tmp_path / "training/state.json").write_text(json.dumps({"format": 1, "extra": {"finetune": journal}}))
    with pytest.raises(UserError, match=lost):
        read_journal(tmp_path)


def test_moments_without_their_step_count_are_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests/promises/stored/1d17b4a/model", tmp_path / "model")
    state = read_training_state(folder)
    _open_optimizer_tensors(folder, state)
    del state["counters"]["model.embed_tokens.weight"]
    with pytest.raises(UserError, match=r"step count of model\.embed_tokens"):
        _open_optimizer_tensors(folder, state)


@pytest.mark.parametrize(("value", "is_kept"), [(".inf", False), ("-.inf", False), ("0.5", True)])
def test_a_search_in_which_no_job_passed_names_no_winner(tmp_path, value, is_kept):
    (best := tmp_path / "optimization_results.yaml").write_text(f"best_value: {value}")
    _withdraw_false_winner(tmp_path)
    assert best.exists() == is_kept


def test_the_timeout_covers_a_stopped_fork_server(tmp_path):
    launcher, options = Launcher([]), {"name": "job", "logs": tmp_path, "timeout": 1}
    try:
        os.kill(launcher.call("os:getppid", **options), signal.SIGSTOP)
        with pytest.raises(WorkerFailed, match="stopped by a signal"):
            launcher.call("os:getpid", **options)
        assert launcher.call("math:floor", 1.5, **options) == 1
    finally:
        launcher.close()


@pytest.mark.parametrize(("direction", "best", "worst"), [("maximize", 40, -math.inf), ("minimize", 0.5, math.inf)])
def test_only_a_job_that_passes_with_a_valid_timing_has_an_objective(direction, best, worst):
    objective = Objective.of("auto", direction)
    assert objective.value(make_result()) == best
    for other in (make_result("fail"), make_result("unverified"), make_result(metrics={"timing_valid": False})):
        assert (objective.value(other), objective.why_missing(other)) == (worst, None)


def test_an_objective_that_is_mistaken_is_refused():
    with pytest.raises(ConfigError, match="direction=maximize"):
        Objective.of("tokens_per_second", "minimize")
    assert Objective.of("auto", ListConfig(["maximize"])).maximizes
    with pytest.raises(ConfigError, match="one value"):
        Objective.of("auto", ListConfig(["maximize", "minimize"]))
    evaluated = make_result(metrics={"eval_loss": 2.5, "timing_valid": False})
    assert Objective.of("eval_loss", "minimize").value(evaluated) == 2.5
    assert "objective=eval_loss" in Objective.of("evalloss", "minimize").why_missing(evaluated)


@pytest.mark.slow
def test_an_optuna_sweep_ends_with_a_report_and_a_winner_that_passed(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = "hydra/sweeper=optuna hydra.sweeper.n_trials=5 hydra.sweeper.sampler.seed=1 objective=loss"
    space = "parallel=tp2,pp2_dp1,dp100 parallel.microbatches=choice(1,2) task=train task.steps=1 measure.repeats=0"
    _, screen = command(f"-m {TINY} {search} {space} hydra.sweep.dir=sweep", tmp_path)
    assert (tmp_path / "sweep/report.html").exists(), screen
    results = [Result.load(path) for path in tmp_path.glob("sweep/*/result.json")]
    assert {result.verdict for result in results} == {"pass", "error"}
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert best["best_value"] == min(result.steps[-1].loss for result in results if result.verdict == "pass")


@pytest.mark.slow
def test_paths_with_accents_spaces_and_brackets_work_as_typed(tmp_path, job):
    folder = tmp_path / "été [1] (a)"
    shutil.copytree(ROOT / "tests/promises/stored/1d17b4a/model", folder / "modèle [2]")
    (folder / "données [3].txt").write_text("one two three four five\n" * 8)
    paths = [f"data.path={folder}/données [3].txt", f"hydra.run.dir={folder}/résultat [4]"]
    result = job("model=gpt2 model.size=tiny task=finetune task.steps=2 data=text parallel=dp2", *paths)
    assert (result.verdict, result.folder) == ("pass", Path(folder, "résultat [4]")), result.reason
    for model in (folder / "modèle [2]", result.folder / "model"):
        assert (loaded := job("task=forward", f"model={model}")).verdict == "pass", loaded.reason
