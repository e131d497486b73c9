import json
import sys

import pytest

from parallelx.backends.deepspeed.backend import DeepSpeedHybridBackend, import_deepspeed
from parallelx.config.compose import compose
from parallelx.errors import Unsupported, UserError
from tests.parallelize.scripts import small

# Five rows in two parts on two ranks: unequal label counts, which a mean of means would get wrong.
UNEVEN = "task.batch_size=5 task.accumulate=2"
STAND_INS = "tests.backends.deepspeed_stand_ins"


@pytest.mark.slow
@pytest.mark.sample("*zero=0-gpt2", "*zero=1-llama", "*zero=2-llama", "*zero=3-gpt2", "pp2-gpt2")
@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize("layout", [*(f"dp2 parallel.zero={stage}" for stage in range(4)), "pp2"])
def test_training_passes(run, model, layout):
    result = run(model, f"backend=deepspeed task=train parallel={layout} {UNEVEN if model == 'gpt2' else ''}")
    assert result.verdict == "pass", result.reason


@pytest.mark.slow
@pytest.mark.sample("llama-*")
@pytest.mark.parametrize(("model", "task"), [("llama", "train"), ("bert", "train"), ("llama", "generate")])
def test_autotp_passes(run, model, task):
    result = run(model, f"backend=deepspeed parallel=tp2 task={task}")
    assert result.verdict == "pass", result.reason


@pytest.mark.slow
def test_the_hybrid_engine_says_that_it_injected_nothing(run):
    result = run("qwen2", "backend=deepspeed_hybrid parallel=fsdp2 task=hybrid")
    assert result.verdict == "pass", result.reason
    assert any("own generate" in note for note in result.notes)


@pytest.mark.slow
def test_zero_3_partitions_each_parameter_before_it_reads_the_next(run):
    result = run("gpt2", f"backend=deepspeed backend._target_={STAND_INS}.WatchedLoading parallel=fsdp2 task=train")
    assert result.verdict == "pass", result.reason
    assert "whole at once: 1" in result.notes


@pytest.mark.slow
def test_injected_kernels_generate_from_padded_prompts_around_training(run):
    backend = f"backend=deepspeed_hybrid backend._target_={STAND_INS}.InjectingHybrid device=cpu"
    result = run("llama", f"{backend} parallel=fsdp2 task=hybrid task.batch_size=4")
    assert result.verdict == "pass", f"{result.reason} {result.traceback}"
    assert any("injected its kernels into 2 layers" in note for note in result.notes)


@pytest.mark.parametrize(
    ("model", "job", "reason"),
    [
        ("gpt2", "backend=deepspeed parallel=tp2", "backend=torch"),
        ("llama", "backend=deepspeed parallel=pp2 task=generate", "cannot generate"),
        ("llama", "backend=deepspeed parallel=dp2_pp2 parallel.zero=2 task=train", "refuses ZeRO 2"),
        ("llama", "backend=deepspeed dtype=float64", "float64"),
        ("llama", "backend=deepspeed_hybrid task=train", "task=hybrid"),
        ("llama", "backend=deepspeed_hybrid task=generate device=cpu", "not been implemented on CPU"),
    ],
)
def test_what_it_cannot_do_is_unsupported(run, model, job, reason):
    result = run(model, job)
    assert result.verdict == "unsupported"
    assert reason in result.reason


@pytest.mark.parametrize(
    ("config", "lacking"),
    [
        ({"num_key_value_heads": 2}, "grouped-query attention"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}, "rope_type=linear"),
        ({"head_dim": 16}, "head_dim"),
        ({"attention_bias": True}, "biases"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
    ],
)
def test_the_hybrid_engine_refuses_a_llama_that_its_kernels_cannot_compute(config, lacking):
    settings, _ = compose(["backend=deepspeed_hybrid", "task=generate"])
    with pytest.raises(Unsupported, match=f"Llama 3.*{lacking}.*backend=deepspeed"):
        DeepSpeedHybridBackend().plan(settings, small(**{"num_key_value_heads": 4} | config), {})


def test_a_users_config_is_merged_and_saved(run, tmp_path):
    own = tmp_path / "own.json"
    own.write_text(json.dumps({"gradient_clipping": "auto", "zero_optimization": {"reduce_bucket_size": 5000}}))
    layout = "parallel=dp2 parallel.zero=2 backend.offload=optimizer"
    result = run("llama", f"backend=deepspeed task=train task.clip=0.5 {layout} backend.ds_config={own}")
    assert result.verdict == "pass", result.reason
    saved = json.loads((tmp_path / "ds_config.json").read_text())
    zero = saved["zero_optimization"]
    assert (saved["gradient_clipping"], zero["stage"], zero["reduce_bucket_size"]) == (0.5, 2, 5000)
    assert zero["offload_optimizer"]["device"] == "cpu"


def test_a_config_in_the_home_of_nobody(run):
    result = run("llama", "backend=deepspeed task=train backend.ds_config=~no-such-user/ds.json")
    assert (result.verdict, result.traceback) == ("error", None) and "~no-such-user/ds.json" in result.reason


def test_a_users_config_in_the_jobs_own_folder_is_kept(run, tmp_path):
    (own := tmp_path / "ds_config.json").write_text(text := '{"gradient_clipping": "auto"}')
    result = run("llama", f"backend=deepspeed task=train task.steps=1 backend.ds_config={own}")
    assert (result.verdict, own.read_text()) == ("pass", text), result.reason


def test_every_conflict_is_named(run, tmp_path):
    own = tmp_path / "own.json"
    own.write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}}))
    result = run("llama", f"backend=deepspeed task=train parallel=dp2 backend.offload=all backend.ds_config={own}")
    assert result.verdict == "error"
    for key in ("bf16.enabled", "zero_optimization.stage", "backend.offload"):
        assert key in result.reason


def test_a_word_cannot_replace_a_whole_section_of_the_config(run, tmp_path):
    (own := tmp_path / "own.json").write_text(json.dumps({"zero_optimization": False}))
    result = run("llama", f"backend=deepspeed task=train parallel=dp2_zero2 backend.ds_config={own}")
    assert result.verdict == "error" and "sets zero_optimization to false" in result.reason


def test_values_that_agree_with_the_job_are_no_conflict(run, tmp_path):
    (own := tmp_path / "own.json").write_text(json.dumps({"train_batch_size": 4, "gradient_clipping": 0}))
    overrides = f"backend=deepspeed task=train task.clip=null backend.ds_config={own}"
    assert "the job needs 2" in run("llama", f"{overrides} task.batch_size=2").reason
    result = run("llama", f"{overrides} task.batch_size=4")
    assert result.verdict == "pass", result.reason


def test_stock_optimizer_and_scheduler_blocks_are_left_to_the_job(run, tmp_path):
    stock = {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "zero_optimization": {"stage": 2},
    }
    overrides = f"backend=deepspeed task=train parallel=dp2_zero2 backend.ds_config={tmp_path / 'stock.json'}"
    (tmp_path / "stock.json").write_text(json.dumps(stock))
    result = run("llama", overrides)
    assert result.verdict == "pass", result.reason
    for decay in ("WarmupDecayLR", "WarmupCosineLR"):
        (tmp_path / "stock.json").write_text(json.dumps(stock | {"scheduler": {"type": decay}}))
        refused = run("llama", overrides)
        assert refused.verdict == "error" and f"{decay}, but task=train trains at a constant rate" in refused.reason
    stock["optimizer"] = {"type": "Lamb", "params": {"lr": 0.5}}
    (tmp_path / "stock.json").write_text(json.dumps(stock))
    assert all(key in run("llama", overrides).reason for key in ("optimizer.type", "optimizer.params.lr"))


def test_without_deepspeed_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(UserError, match="pip install deepspeed"):
        import_deepspeed("auto")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        ("@llama parallel=cp2 task=train task.steps=2", "pass"),
        ("@mistral parallel=cp2 task=forward model.config.sliding_window=5", "fail"),
        ("@mixtral parallel=ep2 task=train task.steps=2", "pass"),
    ],
)
def test_ulysses_and_autoep(tiny, overrides, verdict):
    result = tiny(f"{overrides} backend=deepspeed")
    assert result.verdict == verdict, result.reason
