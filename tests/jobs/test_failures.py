"""Jobs that cannot finish say why."""

import pytest
import torch

from parallelx.models.whole import whole_model
from parallelx.result import Result
from tests.helpers import passed, twin_spec


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("rank_raises", "rank 1 raised ZeroDivisionError"),
        ("rank_is_killed", "rank 1 was killed"),
        ("rank_runs_out_of_memory", "rank 1 ran out of memory"),
        ("rank_hangs timeout=5", "rank 1 made no progress"),
    ],
)
def test_the_rank_that_failed_is_named(tiny, fault, cause):
    result = tiny(f"gpt2 parallel=tp2 patch=tests.planted.jobs.{fault}")
    assert result.verdict == "error"
    assert result.reason.startswith(cause)
    assert "killed" in cause or "planted/jobs.py" in result.traceback
    assert Result.load(result.folder) == result


@pytest.mark.parametrize(
    ("overrides", "verdict", "cause"),
    [
        ("gpt2 task=forward task.seq_len=5000", "error", "Lower task.seq_len"),
        ("gpt2 task.max_new_tokens=5000", "error", "Lower task.max_new_tokens"),
        ("gpt2 parallel.pipeline=5", "error", "the model has 4 layers"),
        ("gpt2 parallel=pp2 parallel.stage_layers=[1,1]", "error", "adds up to 2"),
        ("gpt2 model.config.n_layers=2", "error", "Did you mean model.config.n_layer?"),
        ("gpt2 model.architecture=GPT2LMHead", "error", "Did you mean model.architecture=GPT2LMHeadModel?"),
        ("gpt2 patch=tests.planted.jobs.nothing", "error", "patch=tests.planted.jobs.nothing cannot be imported"),
        ("auto model.name_or_path=./nowhere", "error", "There is no folder ./nowhere"),
        ("bert task=generate", "unsupported", "does not generate"),
        ("fnet dtype=float16", "unsupported", "cannot run in float16"),
    ],
)
def test_a_job_that_cannot_run_is_refused_before_any_rank_starts(tiny, overrides, verdict, cause):
    result = tiny(overrides)
    assert (result.verdict, result.traceback) == (verdict, None)
    assert cause in result.reason
    assert not (result.folder / "logs" / "rank0.log").exists()


@pytest.fixture
def saved(tmp_path):
    model = whole_model(twin_spec("gpt2"), torch.float32)
    model.save_pretrained(tmp_path / "saved")
    return model, tmp_path / "saved"


def test_a_truncated_checkpoint_is_named(job, saved):
    weights = saved[1] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    result = job(f"model=auto model.name_or_path={saved[1]} parallel=tp2")
    assert result.verdict == "error"
    assert "model.safetensors is missing, truncated or damaged" in result.reason


def test_pickled_weights_load_only_when_allowed(job, saved):
    model, folder = saved
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    overrides = f"model=auto model.name_or_path={folder} parallel=tp2 task=forward"
    assert "model.allow_pickle=true" in job(overrides).reason
    passed(job(overrides, "model.allow_pickle=true"))


def test_remote_code_runs_only_when_trusted(job, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = saved[1], tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import GPT2Config, GPT2LMHeadModel\nopen({str(marker)!r}, 'w').close()\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class OwnModel(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    config = (folder / "config.json").read_text().replace("GPT2LMHeadModel", "OwnModel")
    classes = '"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}'
    (folder / "config.json").write_text(config.replace('"model_type": "gpt2"', f'"model_type": "own", {classes}'))
    overrides = f"model=auto model.name_or_path={folder} parallel=tp2 task=forward"
    assert "model.trust_remote_code=true" in job(overrides).reason
    assert not marker.exists()
    passed(job(overrides, "model.trust_remote_code=true"))
    assert marker.exists()


def test_a_bad_row_of_text_is_named(tiny, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "fine"}\n{"body": "no text"}\n')
    result = tiny(f"gpt2 task=train data=text data.path={tmp_path}/rows.jsonl")
    assert result.verdict == "error"
    assert "rows.jsonl" in result.reason
    assert "line 2" in result.reason


def test_no_token_or_key_reaches_a_file(tiny, monkeypatch):
    secret = "hf_" + "s3cr3t" * 6
    monkeypatch.setenv("HF_TOKEN", secret)
    result = tiny("gpt2 parallel=tp2 patch=tests.planted.jobs.rank_shows_token wandb.mode=offline")
    assert "rank 1 raised" in result.reason
    assert [path for path in result.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []
