import re

import pytest

from parallelx.jobs.reporting.terminal import show_result
from parallelx.result import Result
from tests.helpers import plan, twin_spec


def suggestion(text):
    return re.search(r"would fit.*: (parallel\.data=.*)\. To run", text)[1]


@pytest.mark.slow
def test_a_70b_llama_on_64_gpus(job, capsys):
    result = job(
        "model=llama-70b model.weights=random device=cuda dry_run=true dtype=bfloat16 task=generate "
        "task.batch_size=8 task.seq_len=4000 task.max_new_tokens=96 "
        "parallel.data=2 parallel.tensor=8 parallel.pipeline=4"
    )
    assert (result.verdict, "dry run" in result.reason) == ("unverified", True)
    assert [(group.first_rank, group.ranks) for group in result.prediction] == [(0, 16), (16, 16), (32, 16), (48, 16)]
    assert 1 <= sum(group.weights_bytes for group in result.prediction) * 8 / (2 * 70.55e9) < 1.01
    # Each tensor rank has one key and one value head of 128, in 80 layers, for 4 rows of 4096 tokens.
    assert sum(group.cache_bytes for group in result.prediction) == 2 * 128 * 80 * 4 * 4096 * 2
    assert plan(result)["tensor"]["ranks"] == 8
    assert Result.load(result.folder).prediction == result.prediction
    show_result(result)
    assert re.search(r"weights +gradients +optimizer +activations +cache", capsys.readouterr().out)


def test_a_dry_run_needs_no_weights_and_takes_any_number_of_ranks(job, tmp_path):
    twin_spec("llama").config.save_pretrained(tmp_path / "config-only")
    result = job(f"model=auto model.name_or_path={tmp_path}/config-only dry_run=true parallel.data=100000")
    assert result.verdict == "unverified", result.reason
    assert result.prediction[0].ranks == 100000
    assert not list(result.folder.glob("logs/rank*"))


@pytest.mark.slow
def test_a_job_that_cannot_fit_is_refused_with_a_layout_that_would(job):
    large = "model=llama-7b model.weights=random model.config.num_hidden_layers=4 task=forward device_memory_gb=3.5"
    refused = job(large)
    assert (refused.verdict, "does not fit" in refused.reason) == ("unsupported", True)
    assert not list(refused.folder.glob("logs/r*"))
    assert "and fits in" in job(f"{large} dry_run=true {suggestion(refused.reason)}").notes[-1]


def test_a_job_near_the_limit_is_let_run(tiny):
    peak = tiny("gpt2 task=forward dry_run=true").metrics["predicted_peak_memory_bytes"]
    assert tiny(f"gpt2 task=forward device_memory_gb={0.95 * peak / 1e9}").verdict == "pass"


@pytest.mark.slow
def test_a_70b_llama_trains_in_under_50_gb_a_rank(job):
    result = job(
        "model=llama-70b model.weights=random device=cuda dry_run=true dtype=bfloat16 task=train parallel.data=64 "
        "parallel.zero=3 task.batch_size=64 task.seq_len=2048 task.activation_checkpointing=true"
    )
    # Weights, gradients and two moments in float32 are the least.
    assert 16 * 70e9 / 64 < result.metrics["predicted_peak_memory_bytes"] < 50e9
