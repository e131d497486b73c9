"""A sample that covers every preset, layout, task and schedule. benchmarks/layouts.py runs them all."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.helpers import passed, plan


@pytest.mark.slow
@pytest.mark.sample("t5", "phi3", "bloom")
@pytest.mark.parametrize("model", ["gpt2", "bert", "t5", "llama", "qwen3", "phi3", "opt", "bloom", "bart"])
def test_attention_and_mlp_both_split(tiny, model):
    result = passed(tiny(f"@{model} parallel=tp2 task.max_new_tokens=6"))
    assert result.metrics["block_share_without_gathered"] < 0.52


@pytest.mark.parametrize(
    "overrides",
    [
        "bert parallel=dp2_tp2_pp2 task=train",
        "albert parallel=pp2 task=train parallel.schedule=zbv",
        pytest.param("gpt2 parallel=dp2 parallel.zero=1 task=train dtype=float16", marks=pytest.mark.slow),
        pytest.param("t5-small parallel=fsdp2 task=generate dtype=float16", marks=pytest.mark.slow),
        "distilbert parallel=fsdp2 task=checkpoint",
        pytest.param("resnet34 parallel=pp2 task=train", marks=pytest.mark.slow),
        "@mixtral parallel=tp2 task=train",
        "@gemma3_text parallel=pp2 task=generate",
    ],
)
def test_each_axis_and_task_passes(tiny, overrides):
    passed(tiny(overrides))


@pytest.mark.slow
@pytest.mark.sample(
    "gpt2 parallel=dp2 *",
    "*gpipe*",
    "*interleaved*",
    "*zero=3*zbv*",
    "t5-small*static*",
    "convbert *",
    "@deepseek_v3 *",
)
@pytest.mark.parametrize(
    "overrides",
    [
        "gpt2 parallel=tp2_pp2 task=hybrid task.batch_size=1 task.max_new_tokens=6",
        "gpt2 parallel=dp2 parallel.zero=2 task=train task.accumulate=2 shared_memory=false",
        "gpt2 parallel=pp2 parallel.schedule=zbv task=hybrid task.max_new_tokens=6",
        "gpt2 parallel=pp2 parallel.schedule=gpipe parallel.stage_layers=[1,3] task=train dtype=bfloat16",
        "gpt2 parallel=tp2 model.config.add_cross_attention=true task=hybrid task.max_new_tokens=6",
        "gpt2 parallel=tp4 dtype=float64 task.cache=static shared_memory=false task.max_new_tokens=6",
        "t5-small parallel=tp2_pp2 task=generate task.cache=static task.max_new_tokens=6",
        "t5-small parallel=pp2 parallel.schedule=interleaved task=train task.activation_checkpointing=true",
        "roberta parallel=tp2_pp2 task=forward",
        "distilgpt2 parallel=dp2 task=hybrid task.batch_size=2 task.max_new_tokens=6",
        "electra parallel=tp2 task=train",
        "fnet parallel=pp2 task=checkpoint",
        "convbert parallel=tp2 task=train",
        "mobilebert parallel=fsdp2 task=forward",
        "camembert parallel=dp2 task=checkpoint",
        "layoutlm parallel=pp2 task=train",
        "llama-68m parallel=dp2_pp2 parallel.zero=3 parallel.schedule=zbv task=train",
        "gpt2-classifier parallel=pp2 task=train task.batch_size=3",
        "longformer parallel=tp2 task=forward",
        "reformer parallel=pp2 task=forward",
        "bigbird parallel=tp2 task=forward",
        "bigbird parallel=tp2 task=train",
        "@gpt_oss parallel=tp2 task=train",
        "@deepseek_v3 parallel=tp2 task=train",
        "@inkling_text parallel=tp2 task=train",
        "@olmo2 parallel=tp2 task=train",
    ],
)
def test_passes(tiny, overrides):
    passed(tiny(overrides))


def test_a_stage_holds_only_what_it_uses(tiny):
    result = passed(tiny("llama-68m parallel=pp4 task=forward"))
    assert sum(rank.parameter_bytes for rank in result.ranks) == result.metrics["model_parameter_bytes"]
    assert [stage["layers"] for stage in plan(result)["pipeline"]["stages"]] == [1, 1, 1, 1]


@pytest.mark.breadth
@settings(max_examples=10, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    model=st.sampled_from(["gpt2", "bert", "@bart", "@qwen3"]),
    sizes=st.tuples(*[st.integers(1, 3)] * 3).filter(lambda sizes: 1 < sizes[0] * sizes[1] * sizes[2] <= 4),
    zero=st.integers(0, 3),
    schedule=st.sampled_from(["gpipe", "1f1b", "interleaved", "zbv"]),
    microbatches=st.integers(1, 5),
    accumulate=st.integers(1, 3),
    rows=st.integers(1, 7),
    length=st.integers(2, 20),
    seed=st.integers(0, 1000),
)
def test_any_layout_shape_and_padding(tiny, model, sizes, zero, schedule, microbatches, accumulate, rows, length, seed):
    data, tensor, pipeline = sizes
    result = tiny(
        f"{model} task=train task.steps=2 seed={seed} task.batch_size={rows} task.seq_len={length}",
        *(f"parallel.{key}={value}" for key, value in {"data": data, "tensor": tensor, "pipeline": pipeline}.items()),
        f"parallel.zero={zero}",
        f"parallel.schedule={schedule if pipeline < 3 else '1f1b'}",
        f"parallel.microbatches={microbatches}",
        f"task.accumulate={accumulate}",
    )
    passed(result)


@pytest.mark.slow
def test_a_module_with_only_stored_buffers_runs_on_one_stage(tiny):
    """I-BERT's observers update their ranges in training, and refuse the NaN that stands for another stage's values."""
    passed(tiny("@ibert parallel=pp2 task=train task.steps=2"))
