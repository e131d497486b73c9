"""Files that a release wrote still open whole. Never write them again: add a folder for each new format.

Commit 1d17b4a wrote stored/1d17b4a/ with the overrides in WRITTEN_BY, and `task.save=true parallel=tp2_pp2`.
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
    status, output = command("", tmp_path, folder, module="parallelx.report")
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
