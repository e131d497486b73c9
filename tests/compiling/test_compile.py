import pytest

from tests.helpers import check, failed_checks, passed

pytestmark = pytest.mark.slow

QUICK = "compile=aot_eager"


def test_inductor_trains_a_split_model_and_is_timed_against_eager(tiny):
    result = passed(tiny("gpt2 compile=inductor parallel=tp2 task=train measure.repeats=2 measure.baseline=false"))
    metrics = result.metrics
    assert check(result, "compiled").passed
    # All four blocks share a graph with gradients, one without, and one for evaluation mode.
    assert (metrics["compiled_graphs"], metrics["recompiles"], metrics["graph_breaks"]) == (3, 2, 0)
    assert min(metrics["compile_seconds"], metrics["eager_step_seconds"], metrics["compile_memory_ratio"]) > 0
    assert (metrics["compile_speedup"] is not None) == metrics["timing_valid"]


@pytest.mark.sample("parallel=fsdp2 *", "* task=generate *")
@pytest.mark.parametrize(
    "overrides",
    [
        "parallel=pp2 parallel.schedule=zbv task=train",
        "parallel=fsdp2 task=train task.activation_checkpointing=true",
        "parallel=pp2 task=generate task.cache=static",
        "parallel=dp2 task=forward compile.whole=true model.config.num_hidden_layers=1",
    ],
)
def test_layouts(tiny, overrides):
    assert passed(tiny(f"@llama {QUICK} {overrides}")).metrics["graph_breaks"] == 0


@pytest.mark.sample("parallel=tp2 *")
@pytest.mark.parametrize(
    "overrides", ["parallel=single", "parallel=tp2 model.config.pad_token_id=0", "parallel=dp2 adapter=lora"]
)
def test_a_whole_model_is_not_compiled_again_for_each_step(tiny, overrides):
    job = f"@llama {QUICK} {overrides} task=train task.steps=3 compile.whole=true model.config.num_hidden_layers=1"
    # A training step, and the forwards without gradients before and after the steps.
    assert passed(tiny(f"{job} measure.repeats=1")).metrics["compiled_graphs"] == 3


def test_blocks_that_choose_their_kernels_share_a_graph(tiny):
    wide = "model.config.hidden_size=256 model.config.intermediate_size=256"
    assert passed(tiny(f"@llama {QUICK} {wide} task=forward")).metrics["compiled_graphs"] == 1


def test_deepspeed_zero_3_breaks_no_graph(tiny):
    pytest.importorskip("deepspeed")
    result = passed(tiny(f"@llama {QUICK} backend=deepspeed parallel=fsdp2 task=train task.steps=1"))
    assert result.metrics["graph_breaks"] == 0


def test_a_decoding_step_is_one_graph(tiny):
    overrides = "parallel=tp2 task=generate task.cache=static measure.repeats=1 measure.baseline=false"
    # Qwen3's norm over each head puts a gradient hook on the blocks.
    metrics = passed(tiny(f"@qwen3 {QUICK} model.config.num_hidden_layers=2 {overrides}")).metrics
    assert (metrics["compiled_graphs"], metrics["graph_breaks"]) == (1, 0)


def test_the_float32_trial_is_compiled_too(tiny):
    assert check(passed(tiny(f"gpt2 {QUICK} task=forward dtype=bfloat16")), "compiled (float32)").passed


@pytest.mark.parametrize(
    ("fault", "more", "where"),
    [
        ("dynamo_disabled", "task=forward", "transformer.h.0"),
        ("dynamo_disabled", "task=generate verify=false", "transformer.h.0"),
        ("one_block_disabled", "task=forward", "transformer.h.2"),
        ("recompile_limit_hit", "task=train task.steps=4", "dynamo's recompile limit"),
        ("other_code_when_timed", "task=forward measure.repeats=1 measure.baseline=false", "the timed run"),
    ],
)
def test_running_anything_but_the_checked_graphs_fails(tiny, fault, more, where):
    assert failed_checks(tiny(f"gpt2 {QUICK} {more} patch=tests.planted.compiling.{fault}")) == {"compiled": where}


def test_a_suppressed_error_fails(tiny):
    result = tiny(f"gpt2 {QUICK} task=forward patch=tests.planted.compiling.error_suppressed")
    assert list(failed_checks(result)) == ["compiled"]
    assert "suppressed" in result.reason


def test_a_graph_break_is_reported_and_passes(tiny):
    result = passed(tiny(f"gpt2 {QUICK} task=forward patch=tests.planted.compiling.graph_break"))
    assert result.metrics["graph_breaks"] > 0
    assert any("graph break" in note for note in result.notes)


def test_a_hook_in_one_block_is_not_lost_to_a_shared_graph(tiny):
    result = tiny(f"gpt2 {QUICK} task=forward patch=tests.planted.jobs.bias_twice")
    assert failed_checks(result) == {"logits": "transformer.h.1.mlp.c_proj"}


def test_a_fault_of_compiled_code_alone_is_traced_to_its_block(tiny):
    result = tiny(f"gpt2 {QUICK} task=forward compile.closeness=1e-3 patch=tests.planted.compiling.miscompiled")
    assert failed_checks(result) == {"logits": "transformer.h.2", "closeness": "transformer.h.2"}


@pytest.mark.breadth
def test_compiling_counts_as_progress(tiny):
    assert passed(tiny(f"gpt2 {QUICK} task=forward timeout=7 patch=tests.planted.compiling.slow_compiler"))


@pytest.mark.parametrize(
    ("overrides", "word"),
    [
        ("compile=cudagraphs device=cpu task=forward", "CUDA device"),
        ("compile=inductor task=checkpoint", "compile=none"),
        ("compile=inductor task.max_new_tokens=1", "task.max_new_tokens"),
        ("compile=inductor compile.whole=true parallel=pp2", "block by block"),
    ],
)
def test_refusals(tiny, overrides, word):
    result = tiny(f"gpt2 {overrides}")
    assert result.verdict == "unsupported"
    assert word in result.reason
