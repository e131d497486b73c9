"""A user's mistake is refused by name, and is never a `fail`."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from parallelx.config.schema import Config, TaskConfig
from parallelx.errors import UserError
from parallelx.jobs.folder import claiming
from parallelx.jobs.handoff import Sealed, Trial
from parallelx.jobs.phases import reference
from parallelx.jobs.phases.trials import refuse_if_disk_is_short
from parallelx.jobs.resolve import unplanned_job
from parallelx.tasks.plain import PlainRunner
from parallelx.verdict.reference.budget import ReferenceBudget
from tests.helpers import passed, twin_spec


def test_a_resume_on_edited_data_is_refused(tiny, tmp_path):
    data, rows = tmp_path / "rows.txt", [f"this is row number {number}" for number in range(16)]
    data.write_text("\n".join(rows))
    overrides = f"gpt2 task=train task.steps=2 data=text data.path={data}"
    saved = passed(tiny(f"{overrides} task.save=true")).folder / "model"
    data.write_text("\n".join([*rows[:5], "an edit in the second batch", *rows[6:]]))
    result = tiny(f"{overrides} task.resume={saved}")
    assert result.verdict == "error"
    assert f"has changed since ({data})" in result.reason


def test_a_second_job_in_a_folder_is_refused_and_writes_nothing(tiny, tmp_path):
    folder = tmp_path / "shared"
    with claiming(folder):
        (folder / "plan.yaml").write_text("the first job's")
        result = tiny(f"gpt2 task=checkpoint hydra.run.dir={folder}")
    assert result.verdict == "error"
    assert f"Another job is running in {folder}" in result.reason
    assert [path.name for path in folder.iterdir()] == ["plan.yaml"]
    with claiming(folder):
        pass


def test_a_temporary_folder_without_room_is_named_with_the_size(tmp_path, monkeypatch):
    config = Config(task=TaskConfig.model_validate({"_target_": "parallelx.tasks.train.Train"}))
    job, _ = unplanned_job(config, twin_spec("llama"), "cpu", tmp_path, tmp_path / "job")
    job.scratch.mkdir()
    refuse_if_disk_is_short(job)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * job.parameters))
    with pytest.raises(UserError, match=rf"need about 0\.01\d* GB in {tmp_path}"):
        refuse_if_disk_is_short(job)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["train", "finetune"])
def test_a_model_whose_float64_gradients_overflow_is_judged_in_float32(tiny, task):
    job = f"@longformer parallel=tp2 task={task} task.steps=1"
    assert (result := tiny(job)).verdict == "pass", result.reason
    assert any("estimated in float32" in note for note in result.notes)
    assert tiny(f"{job} patch={__name__}.gradient_off_by_a_hundredth").verdict == "fail"


def gradient_off_by_a_hundredth(model):
    model.lm_head.layer_norm.weight.register_hook(lambda gradient: gradient * 1.01)


def test_the_truth_of_a_model_that_fails_in_float64_is_exact_and_has_its_coverage(tmp_path, monkeypatch):
    config = Config(task=TaskConfig(name="forward", _target_="parallelx.tasks.forward.Forward"))
    job, _ = unplanned_job(config, twin_spec("longformer"), "cpu", tmp_path, tmp_path)
    call, exact = PlainRunner.call, []

    def call_unless_float64(runner, inputs):
        if runner.model.dtype == torch.float64:
            raise RuntimeError("no kernel for float64")
        exact.append(runner.precision.is_truth)
        return call(runner, inputs)

    monkeypatch.setattr(PlainRunner, "call", call_unless_float64)
    monkeypatch.setattr(reference, "open_for_checking", lambda trial: trial.job.open())
    referenced = reference.observe_reference(Trial(Sealed(job), "", "", ReferenceBudget("cpu", "float64")), tmp_path)
    assert "fails or overflows in float64" in referenced.notes[0]
    assert exact[-2:] == [True, False] and referenced.reference.open().never_ran


def test_a_plan_that_was_edited_in_the_jobs_own_folder_is_read_and_kept(tiny, tmp_path):
    overrides, path = f"gpt2 parallel=tp2 task=forward hydra.run.dir={tmp_path}/own", tmp_path / "own" / "plan.yaml"
    tiny(f"{overrides} dry_run=true")
    path.write_text(edited := f"# Mine.\n{path.read_text()}")
    passed(tiny(f"{overrides} parallel.plan={path}"))
    assert path.read_text() == edited


def test_a_dry_run_predicts_the_disk_that_the_checks_take(tiny):
    overrides = "@llama task=train model.config.vocab_size=8000 parallel=dp2"
    predicted = tiny(f"{overrides} dry_run=true")
    assert any(note.startswith("Verifying will take") for note in predicted.notes)
    measured = passed(tiny(overrides)).metrics["verdict_temporary_bytes"]
    assert predicted.metrics["predicted_verdict_disk_bytes"] == pytest.approx(measured, rel=0.25)
