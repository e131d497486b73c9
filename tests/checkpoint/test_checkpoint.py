import json
import threading
import time

import pytest
import torch
import transformers
from hydra.utils import get_object

import parallelx
from parallelx.models.whole import whole_model
from parallelx.utils import progress
from tests.folders import with_a_replaceable_model
from tests.helpers import failed_checks, passed, twin_spec
from tests.parallelize.scripts import small, split


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("model_type", "layout"), [("gpt2", "dp2_tp2 parallel.zero=3"), ("phi3", "tp2_pp2"), ("mixtral", "tp2")]
)
def test_a_split_model_saves_in_the_original_order(job, tmp_path, model_type, layout):
    original = whole_model(twin_spec(model_type), torch.float32)
    original.save_pretrained(tmp_path / "original", max_shard_size="300KB")
    result = passed(job(f"model=auto model.name_or_path={tmp_path}/original task=checkpoint parallel={layout}"))
    saved = transformers.AutoModelForCausalLM.from_pretrained(result.folder / "model")
    torch.testing.assert_close(saved.state_dict(), original.state_dict(), rtol=0, atol=0)
    changed = {key for key, value in original.config.to_dict().items() if saved.config.to_dict()[key] != value}
    assert changed <= {"_name_or_path"}


@pytest.mark.slow
@pytest.mark.sample("tp2_pp2-*", "dp2 *")
@pytest.mark.parametrize(
    ("first", "second"),
    [("tp2_pp2", "fsdp2"), ("dp2 parallel.zero=1", "tp2"), ("fsdp2", "dp2_pp2 parallel.zero=1")],
)
def test_training_resumes_under_another_layout(tiny, first, second):
    whole = passed(tiny("gpt2 task=train task.steps=4 task.lr=0.003"))
    start = passed(tiny(f"gpt2 task=train task.steps=2 task.lr=0.003 task.save=true parallel={first}"))
    rest = passed(
        tiny(f"gpt2 task=train task.steps=2 task.lr=0.003 task.resume={start.folder}/model parallel={second}")
    )
    assert start.output["losses"] + rest.output["losses"] == pytest.approx(whole.output["losses"], rel=1e-5)
    assert [step.step for step in rest.steps] == [3, 4]


@pytest.mark.slow
def test_a_bad_restore_fails_where_16_bit_noise_would_hide_it(tiny):
    saved = passed(tiny("gpt2 task=train dtype=bfloat16 task.save=true")).folder / "model"
    result = tiny(f"gpt2 task=train dtype=bfloat16 task.resume={saved} patch=tests.planted.jobs.step_restored_wrongly")
    assert failed_checks(result)["restored state"] == "step.transformer.wte.weight"


@pytest.mark.slow
def test_a_resume_that_is_off_the_curve_does_not_pass(tiny):
    saved = passed(tiny("gpt2 task=train task.save=true")).folder / "model"
    resume = f"gpt2 task=train parallel=tp2 task.resume={saved}"
    assert "restored state" in failed_checks(tiny(f"{resume} patch=tests.planted.jobs.optimizer_not_restored"))
    assert "task.lr was 0.0001" in tiny(f"{resume} task.lr=0.1").reason
    (saved / "training" / "state.json").write_text(json.dumps({"format": 99}))
    assert "Upgrade parallelx" in tiny(resume).reason


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("killed_while_saving", "rank 0 was killed"), ("disk_fills_while_saving", "could not be written")],
)
def test_a_save_that_does_not_finish_leaves_the_earlier_one_whole(tiny, fault, cause):
    folder = with_a_replaceable_model(passed(tiny("gpt2 parallel=tp2 task=checkpoint")))
    before = contents(folder / "model")
    result = tiny(f"gpt2 parallel=tp2 task=checkpoint seed=1 patch=tests.planted.jobs.{fault} hydra.run.dir={folder}")
    assert result.verdict == "error"
    assert cause in result.reason
    assert contents(folder / "model") == before


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["files.save_file", "replacing.flush_to_disk", "shards.flush_to_disk"])
def test_a_slow_disk_counts_as_progress(tmp_path, monkeypatch, slow):
    """A job's timeout starts again at each report."""
    model, reported, waits = split(small(), "single"), threading.Event(), []
    function = get_object(f"parallelx.checkpoint.{slow}")

    def until_reported(*args, **options):
        if not waits:
            time.sleep(0.3)
            reported.clear()
            waits.append(reported.wait(10))
        function(*args, **options)

    monkeypatch.setattr(f"parallelx.checkpoint.{slow}", until_reported)
    monkeypatch.setattr(progress, "_listener", lambda _: reported.set())
    if slow.startswith("shards"):
        parallelx.start_checkpoint(model, tmp_path / "out").wait()
    else:
        parallelx.save_checkpoint(model, tmp_path / "out")
    assert waits == [True]


@pytest.mark.breadth
def test_a_step_count_that_is_reset_in_a_train_jobs_last_step_fails(tiny):
    result = tiny("@llama task=train task.steps=4 patch=tests.finetune.test_optimizers.count_reset_in_step_4")
    assert failed_checks(result) == {"optimizer state": "step.model.norm.weight"}


@pytest.mark.breadth
@pytest.mark.parametrize(
    "setup", ["@llama parallel=dp2_tp2 parallel.zero=1", "@mixtral parallel=ep2 parallel.zero=1", "@llama adapter=lora"]
)
def test_a_resumed_jobs_state_is_compared_tensor_by_tensor(tiny, setup):
    saved = passed(tiny(f"{setup} task=train task.steps=2 task.save=true")).folder / "model"
    resumed = passed(tiny(f"{setup} task=train task.steps=1 task.resume={saved}"))
    assert "tensors, bit for bit" in next(each.detail for each in resumed.checks if each.name == "restored state")
