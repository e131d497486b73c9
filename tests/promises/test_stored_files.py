"""Files that a release wrote still open whole. Never write them again: add a folder for each new format.

Commit 1d17b4a wrote stored/1d17b4a/ with the overrides in WRITTEN_BY, and `task.save=true parallel=tp2_pp2`.
Commit f54246f wrote the runs in stored/f54246f/ from that folder, with the overrides in TUNED_BY and RUNS. The path of
the adapter's base was then made relative.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import parallelx
from tests.helpers import check, command, passed, plan

STORED = Path(__file__).parent / "stored" / "1d17b4a"
WRITTEN_BY = (
    "@qwen3 task=train task.steps=2 task.lr=0.003 model.config.num_hidden_layers=2 model.config.hidden_size=8 "
    "model.config.intermediate_size=8 model.config.head_dim=4"
)
TUNED_BY = "model=./base task=finetune data=chat data.path=chat.jsonl task.lr=3e-3"
# Each took two steps, the first under fsdp2 and the second under dp2.
RUNS = {"full": "", "lora": "adapter=lora adapter.r=2"}


@pytest.fixture
def among_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("f54246f"), tmp_path / "stored"))


def holds(loaded, stored):
    """Whether `loaded` has every stored value. It may have more."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


def test_a_result_loads_with_every_field():
    stored = json.loads((STORED / "result.json").read_text())
    assert stored.pop("format") == 1
    assert holds(parallelx.Result.load(STORED).to_dict(), stored)


def test_a_result_goes_into_a_report(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    status, output = command("report", tmp_path, folder)
    assert status == 0, output
    assert "tp2_pp2" in output


def test_a_plan_is_proved_and_used(tiny):
    result = passed(tiny(f"{WRITTEN_BY} parallel=tp2 parallel.plan={STORED}/plan.yaml"))
    assert plan(result)["tensor"]["splits"] == plan(parallelx.Result.load(STORED))["tensor"]["splits"]


def test_a_job_resumes_from_a_checkpoint(tiny):
    result = passed(tiny(f"{WRITTEN_BY} parallel=fsdp2 task.resume={STORED}/model"))
    assert check(result, "restored state").passed
    assert [step.step for step in result.steps] == [3, 4]


def test_a_script_loads_a_checkpoint():
    config = transformers.AutoConfig.from_pretrained(STORED / "model")
    model = transformers.AutoModelForCausalLM.from_config(config)
    model = parallelx.parallelize(model, "single", {"input_ids": torch.ones(1, 4, dtype=torch.long)})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    assert parallelx.load_checkpoint(model, STORED / "model", optimizer)["steps"] == 2
    weights, moments = (load_file(STORED / "model" / f"{name}.safetensors") for name in ("model", "training/optimizer"))
    for name, parameter in model.module.named_parameters():
        state = optimizer.state[parameter]
        assert parameter.equal(weights[name])
        assert all(state[key].equal(moments[f"{key}.{name}"]) for key in ("exp_avg", "exp_avg_sq"))
        assert state["step"] == 2
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.5)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_in_its_folder_with_its_whole_journal(job, among_stored_runs, name):
    before = parallelx.Result.load(name)
    result = passed(job(f"{TUNED_BY} {RUNS[name]} task.steps=3 hydra.run.dir={name}"))
    assert check(result, "restored state").passed
    assert result.steps[:2] == before.steps and result.verifications[:1] == before.verifications
    assert result.metrics["rows_read"] == 10 and result.coverage.replayed_steps == [1, 2, 3]


def test_a_script_loads_a_runs_shards(among_stored_runs):
    model = parallelx.parallelize("base", "single", {"input_ids": torch.ones(1, 4, dtype=torch.long)})
    optimizer = torch.optim.AdamW(model.parameters())
    parallelx.load_checkpoint(model, "full/checkpoints/step-2", optimizer)
    exported = load_file("full/model/model.safetensors")
    assert all(parameter.equal(exported[name]) for name, parameter in model.module.named_parameters())
    assert all(state["step"] == 2 and state["exp_avg_sq"].any() for state in optimizer.state.values())


def test_an_adapter_is_a_model_on_the_base_that_it_describes(job, among_stored_runs):
    result = passed(job("model=./lora/model task=forward"))
    assert result.config["model"]["name_or_path"].endswith("base") and result.config["adapter"]["name"] == "lora"
