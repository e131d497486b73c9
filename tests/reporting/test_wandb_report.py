import os
import subprocess
import sys
from pathlib import Path

import pytest

from parallelx.config.schema import WandbConfig
from parallelx.jobs.reporting.cli import main
from parallelx.jobs.reporting.wandb_run import WandbRun
from parallelx.result import Check, TrainStep, Verification
from tests.reporting.samples import make_result, save_all, tuning_sweep
from tests.reporting.wandb_files import read_run

pytest.importorskip("wandb_workspaces")


def log_all(folder, results, mode):
    for result in save_all(folder, results):
        WandbRun(result.folder, WandbConfig(mode=mode), "sweep").finish(result)
    return results


def selected_ids(grid):
    (runset,) = grid["runSets"]
    (condition,) = runset["filters"]["filters"]
    assert (condition["key"], condition["op"]) == ({"section": "run", "name": "name"}, "IN")
    return condition["value"]


def keys_of(panel):
    config = panel["config"]
    if panel["viewType"] == "Weave":
        return ["summary:" + config["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"]]
    axes = [config[axis] for axis in ("xAxis", "yAxis") if axis in config]
    return [*axes, *config.get("metrics", []), *(column["accessor"] for column in config.get("columns", []))]


def text_of(block):
    return block.get("text", "") + "".join(map(text_of, block.get("children", [])))


def has_key(run, key):
    section, _, name = key.rpartition(":")
    if section == "config":
        first, second = name.split(".value.")
        return second in run.config[first]
    return name in run.summary if section == "summary" else any(name in row for row in run.history)


def test_every_panel_finds_its_keys_in_exactly_these_runs(logged_in, tmp_path, capsys):
    images = {"tokens_per_second": None, "examples_per_second": 9.0}
    ranked = [make_result(), make_result(task="train", data=2), make_result(model="resnet", metrics=images)]
    unranked = [make_result("fail", task="train", tensor=2), make_result("error", pipeline=2)]
    log_all(tmp_path / "sweep", ranked + unranked, "online")
    log_all(tmp_path / "other", [make_result()], "online")

    assert main([str(tmp_path / "sweep"), "--wandb"]) == 0
    assert f"{logged_in.url}/team/parallelx/reports/" in capsys.readouterr().out
    runs = {run.id: run for run in (read_run(result.folder) for result in ranked + unranked)}
    (report,) = logged_in.reports
    grids = [block["metadata"] for block in report["blocks"] if block["type"] == "panel-grid"]
    assert set(selected_ids(grids[-1])) == set(runs)
    kinds = set()
    for grid in grids:
        selected = [runs[run_id] for run_id in selected_ids(grid)]
        for panel in grid["panelBankSectionConfig"]["panels"]:
            kinds.add(panel["viewType"])
            assert keys_of(panel) or panel["viewType"] == "Run Comparer"
            assert [(run.name, key) for run in selected for key in keys_of(panel) if not has_key(run, key)] == []
            if panel["viewType"] == "Bar Chart":
                assert {run.summary["verdict"] for run in selected} == {"pass"}
    charts = {"Bar Chart", "Scatter Plot", "Parallel Coordinates Plot", "Run History Line Plot"}
    assert kinds == {*charts, "Run Comparer", "Weave"}


def test_fine_tuning_has_a_panel_for_each_curve_that_it_logged(logged_in, tmp_path):
    def verified(step, *, decided):
        checks = [Check("gradient norm", True, 1e-7, 1e-6, decided=decided), Check("sharding", True, 0.5, 0.5)]
        return Verification([step], [*checks, Check("replicas", True, 0, 0)])

    result = make_result(task="finetune", metrics={"timing_valid": False})
    result.steps = [TrainStep(0, None, None, eval_loss=4.0)]
    result.steps += [TrainStep(step, 3.0, 1.5, learning_rate=1e-4) for step in (1, 2)]
    result.verifications = [verified(1, decided=True), verified(2, decided=False)]
    log_all(tmp_path, [result], "online")

    assert main([str(tmp_path), "--wandb"]) == 0
    (report,) = logged_in.reports
    grid = next(block["metadata"] for block in report["blocks"] if block["type"] == "panel-grid")
    panels, run = grid["panelBankSectionConfig"]["panels"], read_run(result.folder)
    assert {panel["config"]["chartTitle"]: panel["config"]["metrics"] for panel in panels} == {
        "Loss": ["train/loss"],
        "Evaluation loss": ["eval/loss"],
        "Learning rate": ["train/learning_rate"],
        "Verified gradient norm": ["verify/gradient_norm_error", "verify/gradient_norm_limit"],
    }
    assert all(has_key(run, key) for panel in panels for key in keys_of(panel))
    assert [bool(panel["config"].get("yLogScale")) for panel in panels] == [False, False, False, True]
    assert len({(panel["layout"]["x"], panel["layout"]["y"]) for panel in panels}) == len(panels)
    # A verification that could not decide has not passed.
    assert [row["verify/passed"] for row in run.history if "verify/passed" in row] == [1, 0]


def test_the_report_leads_with_the_winner_and_has_all_curves_in_one_panel(logged_in, tmp_path):
    results = save_all(tmp_path, tuning_sweep()[4:])
    results[-1].command.append("data.tokenizer.token=hf_" + "x" * 34)
    results[-1].save(results[-1].folder)
    # The winner's other seed counts, although it has no run.
    logged = [results[0], results[-1]]
    for result in logged:
        WandbRun(result.folder, WandbConfig(mode="online"), "sweep").finish(result)

    assert main([str(tmp_path), "--wandb"]) == 0
    (report,) = logged_in.reports
    texts = [text for block in report["blocks"] if block["type"] != "panel-grid" and (text := text_of(block))]
    assert texts[:3] == [
        "Best setting",
        "gpt2 finetune",
        "Winner, with the lowest evaluation loss: task.lr=0.01 adapter.r=8 (2.0500).",
    ]
    assert texts[3].splitlines()[1].split()[:4] == ["1", "0.01", "8", "2.0500"]
    assert texts[5] == "parallelx task=finetune task.lr=0.01 adapter.r=8 seed=1 data.tokenizer.token=REDACTED"
    assert "Put your secret" in texts[4]
    curves, _ = (block["metadata"] for block in report["blocks"] if block["type"] == "panel-grid")
    assert set(selected_ids(curves)) == {read_run(result.folder).id for result in logged}
    assert ["eval/loss"] in [panel["config"]["metrics"] for panel in curves["panelBankSectionConfig"]["panels"]]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 4])
def test_offline_runs_get_a_sync_command_that_works(logged_in, tmp_path, capsys, jobs):
    folder = tmp_path / "my sweep"
    log_all(folder, [make_result(data=size + 1) for size in range(jobs)], "offline")
    assert main([str(folder), "--wandb"]) == 2
    assert logged_in.operations == [] and (folder / "report.html").exists()

    command = capsys.readouterr().err.splitlines()[-1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env={**os.environ, "PATH": path}, timeout=60)
    assert len(logged_in.finished_ids) == jobs
    assert main([str(folder), "--wandb"]) == 0


def test_jobs_without_runs_are_explained(server, tmp_path, capsys):
    save_all(tmp_path, [make_result()])
    assert main([str(tmp_path), "--wandb"]) == 2
    assert "None of these jobs has a W&B run" in capsys.readouterr().err


def test_a_refusal_is_a_sentence(logged_in, tmp_path, capsys):
    log_all(tmp_path, [make_result()], "online")
    logged_in.failures["upsertView"] = 403
    assert main([str(tmp_path), "--wandb"]) == 2
    assert "W&B did not take the report" in capsys.readouterr().err
