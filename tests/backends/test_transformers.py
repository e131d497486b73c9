from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
from torch import nn
from transformers.distributed import DistributedConfig

from parallelx.backends.transformers import TransformersBackend, check_dtensors
from parallelx.config.schema import Config, Layout
from parallelx.errors import Unsupported
from tests.helpers import check, passed, twin_spec


@pytest.mark.parametrize(
    "job", ["parallel=tp2 task=train", "parallel=fsdp2 task=hybrid", "parallel=tp2 task=checkpoint"]
)
def test_llama_passes_with_dtensors(run, job):
    # Older transformers refuses a vocabulary that the ranks do not divide.
    result = run("llama", f"backend=transformers model.config.vocab_size=102 {job}")
    assert check(passed(result), "dtensors").passed


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(DistributedConfig, "dp_replicate_size"), reason="this transformers has no replicas")
def test_replicas_are_passed_on(run):
    result = passed(run("llama", "backend=transformers parallel=fsdp2 parallel.data=4 parallel.replicas=2 task=train"))
    assert check(result, "sharding").error == pytest.approx(0.5, abs=0.02)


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


def test_the_oldest_release_takes_one_axis_and_no_replicas(monkeypatch):
    def plan(name):
        return TransformersBackend().plan(Config(parallel=Layout.from_name(name)), model, {})

    model = twin_spec("llama").meta_model()
    oldest = make_dataclass("DistributedConfig", ["tp_size", "pp_size", "fsdp_size"])
    monkeypatch.setattr("transformers.distributed.DistributedConfig", oldest)
    monkeypatch.setattr("parallelx.backends.transformers.transformers.__version__", "5.17.0")
    for name in ("single", "tp2", "fsdp2"):
        plan(name)
    for name, reason in (("dp2", "parallel.zero=3"), ("fsdp4_replicas2", "no replicas"), ("fsdp2_tp2", "one axis")):
        with pytest.raises(Unsupported, match=reason):
            plan(name)


def test_options_cannot_change_the_layout(run):
    result = run("llama", "backend=transformers parallel=tp2 +backend.options.tp_size=4")
    assert result.verdict == "error"
    assert "cannot set tp_size" in result.reason


@pytest.mark.parametrize(("outputs", "where"), [(2, "weight"), (4, "the whole model")])
def test_plain_shares_and_unsplit_models_fail_the_dtensor_check(outputs, where):
    found = check_dtensors(nn.Linear(4, outputs), nn.Linear(4, 4), SimpleNamespace(data=SimpleNamespace(size=1)))
    assert (found.passed, found.where) == (False, where)


@pytest.mark.slow
def test_its_expert_parallelism_passes(tiny):
    result = tiny("@mixtral backend=transformers parallel=ep2 parallel.zero=3 task=train task.steps=2")
    assert result.verdict == "pass", result.reason
