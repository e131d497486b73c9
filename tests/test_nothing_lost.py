"""No job, sweep or report replaces a file that it did not write, an input, or a finished job's model or record."""

import os
import shutil
from pathlib import Path

import pytest

from parallelx.config.schema import Config
from parallelx.jobs.folder import JobFolder
from parallelx.jobs.reporting.cli import main as report
from parallelx.result import Result
from parallelx.sweep import Sweep, mark_finished
from parallelx.utils.ownership import FolderInUse
from tests.finetune.samples import save_chat_model
from tests.folders import contents, with_a_replaceable_model
from tests.helpers import command

QUIET = "model.size=tiny wandb.mode=disabled measure.repeats=0 verify=false"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the user's, with hf_" + "a" * 34)


def refused(run, why):
    before = contents(Path())
    result = run()
    assert result.verdict == "error" and why in result.reason, result.reason
    assert contents(Path()) == before


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("result.json", ""),
        ("plan.yaml", "parallel=tp2"),
        ("logs/rank0.log", ""),
        ("wandb/run.json", ""),
        ("tensors.safetensors", "save_tensors=true"),
        ("timeline.json.gz", "profile=true measure.repeats=1"),
        ("ds_config.json", "backend=deepspeed"),
        ("candidates/tp2/plan.yaml", "parallel=auto parallel.devices=2"),
        ("model/model.safetensors", "task=checkpoint"),
        ("model/layers.py", "task=train task.save=true"),
        ("adapter/adapter_config.json", "task=checkpoint adapter=lora adapter.merge=true"),
        ("checkpoints/step-5/weights.pt", "task=finetune task.steps=9"),
    ],
)
def test_a_users_file_under_a_name_that_the_job_writes_refuses_it(tiny, name, overrides):
    write(f"project/{name}")
    refused(lambda: tiny(f"gpt2 {overrides} hydra.run.dir=project"), f"project/{name.partition('/')[0]}")


def test_a_job_runs_again_among_the_users_files_until_they_change_one_of_its_own(tiny):
    mine = ["model/config.json", "ds_config.json", "tensors.safetensors", "logs/train.log", ".hydra/config.yaml"]
    write(*mine)
    before = [Path(name).read_bytes() for name in mine]
    for layout in ("single", "tp2"):
        assert tiny(f"gpt2 parallel={layout} dry_run=true hydra.run.dir=.").succeeded
    os.truncate("result.json", 100)
    assert tiny("gpt2 parallel=tp2 task=forward verify=false hydra.run.dir=.").succeeded
    assert [Path(name).read_bytes() for name in mine] == before
    Path("plan.yaml").write_text("# Mine.\n" + Path("plan.yaml").read_text())
    refused(lambda: tiny("gpt2 task=forward hydra.run.dir=."), "plan.yaml was changed after")


def test_a_job_does_not_save_over_its_own_base_by_any_name(job):
    save_chat_model(Path("model"))
    Path("link").symlink_to("model")
    Path("links").mkdir()
    for file in Path("model").iterdir():
        Path("links", file.name).symlink_to(file.absolute())
    for name in ("model", "link", "links"):
        for task in ("task=finetune task.steps=1", "task=checkpoint adapter=lora"):
            refused(lambda: job(f"model=./{name} {task} hydra.run.dir=."), "its own model.name_or_path")  # noqa: B023


@pytest.mark.slow
def test_only_the_same_job_replaces_a_finished_ones_model(tiny):
    saving = "gpt2 task=train task.steps=1 task.save=true verify=false"
    assert tiny(f"{saving} hydra.run.dir=first").succeeded
    shutil.copytree("first", "run", copy_function=shutil.copyfile)
    saving += " hydra.run.dir=run"
    refused(lambda: tiny(f"{saving} task.lr=0.5"), "differs in task.lr")
    refused(lambda: tiny("gpt2 task=forward hydra.run.dir=run"), "model of a finished job")
    write("run/model/notes.json")
    again = tiny(saving)
    assert again.succeeded and Path("run/model/notes.json").exists()
    with_a_replaceable_model(again)
    refused(lambda: tiny(f"{saving} task.resume=run/model"), "its own task.resume")


@pytest.mark.slow
def test_a_refused_command_leaves_hydras_record_of_a_job_and_of_a_sweep(tmp_path):
    sweep = f"-m {QUIET} task=checkpoint hydra.sweep.dir=sweep"
    assert command(f"{sweep} seed=1", tmp_path)[0] == 0
    assert "seed=1" in Path("sweep/0/.hydra/overrides.yaml").read_text()
    assert "seed: 1" in Path("sweep/0/.hydra/config.yaml").read_text()
    before = contents(tmp_path)
    for overrides in (f"{sweep} seed=2", f"{QUIET} task=checkpoint seed=2 hydra.run.dir=sweep/0"):
        status, screen = command(overrides, tmp_path)
        assert status == 1 and "finished job" in screen, screen
        assert contents(tmp_path) == before
    assert command(f"{QUIET} hydra.run.dir=sweep/0 hydra.output_subdir=.hydra", tmp_path)[0] == 2


@pytest.mark.parametrize("name", ["multirun.yaml", "optimization_results.yaml", "report.html", ".unfinished"])
def test_a_sweep_does_not_start_over_a_users_file(name):
    write(f"sweep/{name}")
    with pytest.raises(FolderInUse, match=name):
        Sweep(Path("sweep"), resume=True)
    assert list(contents(Path("sweep"))) == [name]


def test_a_sweep_leaves_the_markers_of_other_programs_and_sweeps():
    write("download/.done", "earlier/multirun.yaml", "earlier/0/result.json")
    mark_finished(Path("earlier/0"), "0" * 64)
    Sweep(Path(), resume=False).finish()
    assert Path("download/.done").exists() and Path("earlier/0/.done").exists()


def test_a_killed_job_has_no_claim_to_a_model_that_came_later(tiny):
    Path("run").mkdir()
    JobFolder(Path("run"), Config(task={"name": "checkpoint"}), {}, resumes=False).__enter__()
    save_chat_model(Path("run/model"))
    refused(lambda: tiny("gpt2 task=checkpoint hydra.run.dir=run"), "was not written here by parallelx")


def test_a_job_does_not_learn_from_its_own_files(tiny):
    write("books/emma.txt")
    assert "is a job's folder" in tiny("gpt2 task=train data=text data.path=books hydra.run.dir=books/run").reason


def test_a_report_replaces_only_a_report_that_nobody_has_edited(capsys):
    shutil.copyfile(Path(__file__).parent / "promises/stored/1d17b4a/result.json", "result.json")
    assert Result.load(".").verdict == "pass"
    write("report.html")
    assert report(["."]) == 2 and not Path("report.csv").exists()
    Path("report.html").unlink()
    assert report(["."]) == report(["."]) == 0
    # As an earlier release left it.
    Path(".parallelx-report.json").unlink()
    assert report(["."]) == 0
    Path("report.csv").write_text(edited := Path("report.csv").read_text() + "my remark\n")
    assert report(["."]) == 2 and Path("report.csv").read_text() == edited
    assert "report.csv was changed" in capsys.readouterr().err
