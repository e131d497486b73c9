"""Faults that a comparison of the ends would miss, and correct jobs that it would fail."""

import pytest

from parallelx.verdict.record.history import ReplaySchedule
from tests.helpers import check, failed_checks, passed
from tests.planted import general, reported, sixteen_bits  # noqa: F401 (they fill FAULTS)
from tests.planted.tools import FAULTS

PLANTED, OWN = "patch=tests.planted", "patch=tests.planted.replay"
LLAVA = "@llava model.architecture=LlavaForConditionalGeneration"
SMALL = "model.config.num_hidden_layers=2"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "failing", "words"),
    [
        ("last_position_zero", "logits", "1 of its"),
        ("one_head_lost", "logits", "given the same input"),
        ("bias_missing", "logits", "its bias is missing"),
        ("one_token_sent_to_its_worst_experts", "routing", "not within rounding error"),
        ("backward_3_percent_large", "gradients", "times the reference's"),
        ("no_weight_decay", "weights", "not decayed"),
        slow("one_logit_without_a_label_raised", "logits", "given the same input"),
        slow("best_token_lost", "logits", "given the same input"),
        slow("one_column_zero", "logits", "1 of its 8000 columns"),
        slow("mlp_3_percent_large", "logits", "1.03"),
        slow("mlp_half_a_percent_large", "logits", "given the same input"),
        slow("cache_in_8_bits", "logits", "given the same input"),
        slow("one_gradient_4_percent_large", "gradients", "times the reference's"),
        slow("clipping_off_in_bfloat16", "weights", "not clipped"),
        slow("one_weight_left_behind", "weights", "step 2"),
        slow("moments_lost_after_step_10", "weights", "step 11"),
    ],
)
def test_a_planted_fault_is_located_and_explained(tiny, name, failing, words):
    fault = FAULTS[name]
    result = tiny(f"@{fault.job} patch={fault.patch}")
    assert next(iter(failed_checks(result))) == failing
    assert fault.place in result.reason
    assert words in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"gpt2 dtype=bfloat16 {OWN}.clipping_undone", "the update of step 1"),
        slow(f"@llama task.steps=25 task.lr=1e-2 seed=4 {PLANTED}.general.gradients_grow_from_step_2", "step 2"),
        slow(f"@llama task.steps=20 task.lr=1e-2 {PLANTED}.general.one_gradient_zero", "layers.1.self_attn.q_proj"),
        slow(f"@llama {SMALL} dtype=float16 {OWN}.overflows_for_no_reason", "far from overflowing"),
        (f"@llama {SMALL} {OWN}.weights_become_nan", "lm_head.weight"),
        slow(f"@llama {SMALL} dtype=bfloat16 task.clip=0 {OWN}.reports_another_norm", "not the norm of the gradients"),
        (f"@llama {SMALL} task.save=true {OWN}.moment_spoilt_after_the_last_step", "exp_avg.lm_head.weight"),
    ],
)
def test_a_training_fault_is_named(tiny, overrides, words):
    result = tiny(f"{overrides} task=train")
    assert failed_checks(result)
    assert words in result.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [("row_bias_on_every_rank", "bias was added twice"), ("one_ranks_part_only", "one rank's part")],
)
def test_a_fault_that_the_outputs_show_is_explained_too(tiny, name, words):
    assert words in tiny(f"@{FAULTS[name].job} patch={FAULTS[name].patch}").reason


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("overrides", "where"),
    [
        (f"model=distilgpt2 task=generate task.max_new_tokens=4 {PLANTED}.sixteen_bits.best_token_lost", "lm_head"),
        (f"model=smollm2 task=forward {OWN}.one_head_lost_in_layer_15", "model.layers.15.self_attn.o_proj"),
    ],
)
def test_a_16_bit_fault_in_a_real_model_is_located(job, overrides, where):
    assert failed_checks(job(f"{overrides} dtype=bfloat16"))["logits"] == where


@pytest.mark.slow
@pytest.mark.sample("@mixtral task=train *", "@llama *", "@opt task=hybrid *", "@diffllama * seed=2")
@pytest.mark.parametrize(
    "overrides",
    [
        "@mixtral task=forward dtype=float16 seed=11",
        "@mixtral task=train dtype=bfloat16 seed=34",
        "@llama task=train task.steps=20 task.lr=1e-2",
        # A few ReLUs round to the other side.
        "@opt task=hybrid dtype=float16 seed=5133",
        "@opt task=train dtype=bfloat16 task.batch_size=1 task.seq_len=2",
        # The plain model's error in some gradients is a single draw.
        "@diffllama task=train dtype=bfloat16",
        "@diffllama task=train dtype=bfloat16 seed=2",
        "@qwen3_next task=train dtype=bfloat16",
    ],
)
def test_a_correct_job_whose_noise_compounds_passes(tiny, overrides):
    passed(tiny(f"{overrides} parallel=tp2"))


@pytest.mark.slow
def test_a_long_run_passes_and_says_which_steps_were_replayed(tiny):
    result = passed(tiny("@llama task=train task.steps=40 task.lr=3e-3 parallel=tp2"))
    steps = result.coverage.replayed_steps
    assert (steps[:3], steps[-1], len(steps)) == ([1, 2, 3], 40, 32)
    assert any("these were replayed in full: 1-" in note for note in result.notes)


@pytest.mark.slow
def test_a_step_without_a_replay_is_compared_with_a_free_run(tiny):
    seed = next(seed for seed in range(99) if 10 not in ReplaySchedule.of(range(1, 41), 10**4, seed).replayed)
    result = tiny(f"@llama {SMALL} task=train task.steps=40 seed={seed} {OWN}.gradients_wrong_in_step_10")
    assert failed_checks(result) == {"gradient norm": "step 10"}


@pytest.mark.slow
def test_a_16_bit_job_says_what_it_covered(tiny):
    result = passed(tiny(f"@llama {SMALL} task=train task.steps=1 dtype=bfloat16 parallel=pp2"))
    coverage = result.coverage
    assert coverage.replayed_modules > 20
    assert coverage.smallest_fault["modules"] < 0.1
    assert (coverage.never_ran, coverage.no_gradient, coverage.replayed_steps) == ([], [], [1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "tower"),
    [
        (f"{LLAVA} model.config.vision_config.num_hidden_layers=2 parallel=tp2", "vision_tower"),
        ("@qwen2_audio model.config.audio_config.max_source_positions=16 parallel=dp2", "audio_tower"),
    ],
)
def test_synthetic_inputs_run_the_towers(tiny, overrides, tower):
    assert tower in failed_checks(tiny(f"{overrides} task=forward {OWN}.{tower}_off"))["logits"]


def test_parameters_that_never_ran_are_listed(tiny):
    """Text from prompts has no images."""
    result = passed(tiny(f"{LLAVA} task=train task.steps=1 data=prompts"))
    assert any("vision_tower" in name for name in result.coverage.never_ran)
    assert set(result.coverage.never_ran) <= set(result.coverage.no_gradient)
    assert any("never ran" in note for note in result.notes)


def test_a_reference_that_holds_one_block_at_a_time_finds_the_same(tiny):
    overrides = "@llama model.config.num_hidden_layers=8 task.batch_size=2 task.seq_len=8"
    forward = tiny(
        f"{overrides} task=forward dtype=bfloat16 reference_memory_gb=0.0003", f"{PLANTED}.sixteen_bits.one_head_lost"
    )
    assert failed_checks(forward)["logits"] == "model.layers.2.self_attn.o_proj"
    assert any("one block at a time" in note for note in forward.notes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_is_replayed_one_block_at_a_time(tiny, dtype):
    overrides = (
        f"@llama model.config.num_hidden_layers=8 task=train task.steps=2 dtype={dtype} reference_memory_gb=0.002"
    )
    result = tiny(f"{overrides} {OWN}.one_gradient_wrong_in_step_2")
    assert "model.layers.1.mlp.up_proj.weight" in failed_checks(result).values()
    assert "1 of 75 parameters" in result.reason
    assert any("one block at a time" in note for note in result.notes)
    assert not any("twin" in note for note in result.notes)
    assert check(result, "weights").passed


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_the_first_updates_are_checked_on_every_element(tiny, dtype):
    result = tiny(
        f"@llama {SMALL} model.config.vocab_size=4000 task=train dtype={dtype} {OWN}.one_element_moved_too_far"
    )
    assert failed_checks(result)["weights"] == "lm_head.weight"
    assert "step 1 is wrong, first among its elements 768 to 1023" in result.reason


MANY_ROWS = f"{SMALL} task.batch_size=32 task.seq_len=32 model.config.vocab_size=4000"
TO_TRAIN, TO_INFER = "reference_memory_gb=0.025", "reference_memory_gb=0.016"


@pytest.mark.slow
@pytest.mark.sample("@llama task=train *", "@mixtral task=forward *")
@pytest.mark.parametrize(
    "overrides",
    [
        "@llama task=train dtype=bfloat16 parallel=dp2",
        "@mixtral task=train dtype=float16 parallel=tp2",
        "@mixtral task=forward dtype=bfloat16 parallel=pp2",
        "t5-small task=train parallel=tp2",
        "bert task=train dtype=bfloat16 parallel=pp2",
    ],
)
def test_a_large_batch_is_taken_in_parts(tiny, overrides):
    result = passed(tiny(f"{overrides} {MANY_ROWS}", TO_TRAIN if "train" in overrides else TO_INFER))
    assert any("ran micro-batches of size" in note for note in result.notes)
    assert not any("twin" in note for note in result.notes)


@pytest.mark.slow
def test_a_fault_in_the_last_part_of_a_batch_is_located(tiny):
    result = tiny(f"@llama task=forward dtype=bfloat16 {MANY_ROWS} {TO_INFER} {OWN}.last_row_of_one_mlp_large")
    assert any("ran micro-batches of size" in note for note in result.notes)
    assert failed_checks(result)["logits"] == "model.layers.1.mlp"


@pytest.mark.slow
def test_a_loss_that_is_no_mean_is_not_taken_in_parts(tiny):
    result = tiny(f"@mixtral task=train model.config.output_router_logits=true {MANY_ROWS} {TO_TRAIN}")
    assert result.verdict == "error"
    assert "raise reference_memory_gb" in result.reason


@pytest.mark.slow
def test_a_fault_on_one_tensor_rank_is_named_at_its_module(tiny):
    result = tiny(f"@llama {SMALL} task=forward dtype=bfloat16 parallel=tp2 {OWN}.last_mlp_large_on_the_second_rank")
    assert failed_checks(result)["logits"] == "model.layers.1.mlp"
    assert "between the tensor ranks" in result.reason


@pytest.mark.slow
def test_generation_after_training_is_replayed_by_module(tiny):
    result = tiny(f"@llama {SMALL} task=hybrid dtype=bfloat16 {OWN}.mlp_large_when_generating_after_training")
    assert failed_checks(result) == {"logits after training": "model.layers.1.mlp"}
