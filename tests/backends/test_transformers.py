from types import SimpleNamespace

import pytest
from torch import nn

from parallelx.backends.transformers import check_dtensors


@pytest.mark.parametrize(
    "job", ["parallel=tp2 task=train", "parallel=fsdp2 task=hybrid", "parallel=tp2 task=checkpoint"]
)
def test_llama_passes_with_dtensors(run, job):
    result = run("llama", f"backend=transformers {job}")
    assert result.verdict == "pass", result.reason
    assert "dtensors" in [check.name for check in result.checks]


def test_its_pipeline_is_wrong_on_gpt_neox_and_ours_is_not(run):
    result = run("gpt_neox", "backend=transformers parallel=pp2 task=forward")
    assert result.verdict == "fail"
    assert result.checks[0].where == "gpt_neox.final_layer_norm"
    assert run("gpt_neox", "backend=torch parallel=pp2 task=forward").verdict == "pass"


@pytest.mark.parametrize(
    ("model", "job", "reason"),
    [
        ("gpt2", "parallel=tp2", "no tensor plan for GPT2LMHeadModel; backend=torch"),
        ("llama", "parallel=pp2 task=train", "no backward pass"),
        ("bert", "parallel=pp2", "needs a decoder"),
        ("llama", "parallel=dp2 parallel.zero=1 task=train", "0 and 3 only"),
    ],
)
def test_what_it_cannot_do_is_unsupported(run, model, job, reason):
    result = run(model, f"backend=transformers {job}")
    assert result.verdict == "unsupported"
    assert reason in result.reason


def test_options_cannot_change_the_layout(run):
    result = run("llama", "backend=transformers parallel=tp2 +backend.options.tp_size=4")
    assert result.verdict == "error"
    assert "cannot set tp_size" in result.reason


@pytest.mark.parametrize(("outputs", "where"), [(2, "weight"), (4, "the whole model")])
def test_plain_shares_and_unsplit_models_fail_the_dtensor_check(outputs, where):
    check = check_dtensors(nn.Linear(4, outputs), nn.Linear(4, 4), SimpleNamespace(data=SimpleNamespace(size=1)))
    assert (check.passed, check.where) == (False, where)
