"""Every check is seen to fail on a planted fault, and to name the place."""

import pytest
import torch

from parallelx.models.whole import whole_model
from tests.folders import with_a_replaceable_model
from tests.helpers import check, failed_checks, passed, twin_spec

FORWARD_FAULTS = {
    "bias_twice": "transformer.h.1.mlp.c_proj",
    "dropped_all_reduce": "transformer.h.2.attn.c_proj",
    "qkv_cut_wrongly": "transformer.h.1.attn.c_attn",
    "off_by_a_thousandth": "transformer.h.2.mlp",
    "nan": "transformer.h.1.ln_2",
    "one_rank_wrong": "transformer.h.3.ln_1",
    "last_rank_alone_wrong": "lm_head",
    "mean_instead_of_sum": "transformer.h.0.mlp.c_proj",
    "vocabulary_out_of_order": "lm_head",
    "embedding_shifted": "transformer.wte",
    "one_position_wrong": "transformer.ln_f",
    "rounded_to_bfloat16": "transformer.h.0.mlp",
}
both_dtypes = pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])


@pytest.mark.sample("float32-*", "bfloat16-off_by_a_thousandth", "bfloat16-nan", "bfloat16-one_rank_wrong")
@pytest.mark.parametrize("fault", FORWARD_FAULTS)
@both_dtypes
def test_a_planted_fault_fails_at_its_module(tiny, fault, dtype):
    result = tiny(f"gpt2 parallel=tp2 task=forward dtype={dtype} patch=tests.planted.jobs.{fault}")
    assert set(failed_checks(result).values()) == {FORWARD_FAULTS[fault]}
    assert FORWARD_FAULTS[fault] in result.reason
    assert result.layers


@both_dtypes
def test_a_harmless_patch_passes(tiny, dtype):
    passed(tiny(f"gpt2 parallel=tp2 task=forward dtype={dtype} patch=tests.planted.jobs.harmless"))


@pytest.mark.slow
@pytest.mark.sample("*-float32")
@pytest.mark.parametrize(
    ("layout", "dtype"), [("tp2", "float32"), ("tp2", "bfloat16"), ("pp2", "float32"), ("dp2", "float32")]
)
def test_a_right_result_that_was_never_sharded_fails(tiny, layout, dtype):
    result = tiny(
        f"gpt2 parallel={layout} task=forward dtype={dtype} backend._target_=tests.planted.jobs.UnshardedBackend"
    )
    assert check(result, "logits").passed
    assert "sharding" in failed_checks(result)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["pp2", "dp2_tp2"])
def test_a_fault_is_located_when_the_batch_is_divided(tiny, layout):
    result = tiny(f"gpt2 parallel={layout} task=forward patch=tests.planted.jobs.off_by_a_thousandth")
    assert failed_checks(result) == {"logits": "transformer.h.2.mlp"}


@pytest.mark.slow
def test_a_banned_token_does_not_drown_a_fault(job, tmp_path):
    model = whole_model(twin_spec("bart"), torch.float32)
    model.final_logits_bias[0, 1] = -1e9
    model.save_pretrained(tmp_path / "banned")
    overrides = f"model=auto model.name_or_path={tmp_path}/banned parallel=tp2 task=forward"
    passed(job(overrides))
    assert failed_checks(job(overrides, "patch=tests.planted.jobs.bart_layer_off")) == {
        "logits": "model.decoder.layers.1.fc2"
    }


@pytest.mark.slow
def test_a_fault_that_shows_only_when_decoding_is_located(tiny):
    result = tiny("gpt2 parallel=tp2 patch=tests.planted.jobs.wrong_only_when_decoding")
    assert failed_checks(result)["logits"] == "transformer.h.1.mlp"


@both_dtypes
def test_other_tokens_from_the_right_logits_are_no_near_tie(tiny, dtype):
    result = tiny(f"gpt2 parallel=tp2 dtype={dtype} patch=tests.planted.jobs.other_decoding_rule")
    assert check(result, "logits").passed
    assert failed_checks(result)["tokens"].startswith("token ")


@pytest.mark.slow
def test_a_near_tie_in_16_bits_passes_and_says_so(tiny):
    result = passed(tiny("gpt2 parallel=tp2 dtype=bfloat16 task.sample=true task.batch_size=32"))
    assert "near tie" in check(result, "tokens").detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "overrides", "name", "where"),
    [
        ("tied_gradient_not_summed", "gpt2 parallel=pp2", "gradients", "transformer.wte.weight"),
        ("tied_gradient_not_summed", "gpt2 parallel=pp2 dtype=bfloat16", "gradients", "transformer.wte.weight"),
        ("mean_of_means", "gpt2 parallel=dp2 task.batch_size=3", "gradients", "transformer.ln_f.bias"),
        ("clip_norm_per_stage", "gpt2 parallel=pp2 task.clip=0.1", "weights", "transformer.wte.weight"),
        ("replica_drifts", "gpt2 parallel=dp2", "replicas", "transformer.ln_f.bias"),
        ("input_gradient_not_summed", "gpt2 parallel=tp2", "gradients", "transformer.ln_f.bias"),
        ("shared_gradient_not_summed", "@qwen3 parallel=tp2", "gradients", "model.layers.3.self_attn.k_norm.weight"),
        ("no_weight_decay", "gpt2 parallel=tp2 task.weight_decay=0.1", "weights", "transformer.wte.weight"),
        ("dropout_out_of_step", "gpt2 parallel=tp2 task.dropout=true", "replicas", "transformer.h.0"),
        ("one_rank_reports_another_loss", "gpt2 parallel=dp2", "replicas", "loss"),
        ("nan_with_dropout", "gpt2 parallel=tp2 task.dropout=true", "dropout", "a step with dropout"),
        ("buffer_saved_wrongly", "@bart parallel=tp2 task.save=true", "saved model", "final_logits_bias"),
        ("scrambled_save", "gpt2 parallel=tp2 task.save=true", "saved model", "transformer.h.1.attn.c_attn.weight"),
    ],
)
def test_a_training_fault_that_leaves_the_first_loss_alone_fails(tiny, fault, overrides, name, where):
    result = tiny(f"{overrides} task=train patch=tests.planted.jobs.{fault}")
    assert failed_checks(result)[name] == where
    assert result.steps[0].loss == pytest.approx(
        result.steps[0].reference_loss, rel=1e-2 if "16" in overrides else 1e-6
    )


def test_a_scrambled_checkpoint_fails(tiny):
    result = tiny("gpt2 parallel=tp2 task=checkpoint patch=tests.planted.jobs.scrambled_save")
    assert failed_checks(result) == {"saved model": "transformer.h.1.attn.c_attn.weight"}


def test_a_save_with_the_right_tensors_and_another_config_fails(tiny):
    result = tiny("gpt2 parallel=tp2 task=checkpoint patch=tests.planted.jobs.head_count_changed")
    assert failed_checks(result) == {"saved model": "config.n_head"}


def test_a_save_that_names_another_model_type_fails(tiny):
    result = tiny("gpt2 task=checkpoint patch=tests.planted.jobs.saved_as_another_type")
    assert failed_checks(result) == {"saved model": "config.model_type"}


@pytest.mark.slow
def test_an_earlier_save_does_not_pass_for_this_one(tiny, tmp_path):
    overrides = f"gpt2 parallel=tp2 task=checkpoint hydra.run.dir={tmp_path}/same"
    passed(tiny(overrides))
    with_a_replaceable_model(passed(tiny(overrides)))
    assert failed_checks(tiny(overrides, "patch=tests.planted.jobs.saves_nothing")) == {
        "saved model": "model.safetensors"
    }


def test_a_forward_that_is_right_only_the_first_time_fails(tiny):
    result = tiny("gpt2 parallel=tp2 task=forward patch=tests.planted.jobs.right_only_once")
    assert failed_checks(result) == {"logits": "logits"}
    assert "a later one" in result.reason


@pytest.mark.slow
def test_timed_generation_that_gives_other_tokens_fails(tiny):
    result = tiny("gpt2 parallel=tp2 measure.repeats=1 patch=tests.planted.jobs.generates_rightly_only_once")
    assert failed_checks(result) == {"tokens": "a timed run"}


@pytest.mark.slow
def test_one_flipped_adam_step_in_16_bits_is_no_fault(tiny):
    passed(tiny("@bloom parallel=pp2 task=hybrid dtype=float16 seed=34"))


@pytest.mark.slow
def test_relu_training_is_also_checked_in_float64(tiny):
    result = passed(tiny("t5-small parallel=tp2 task=train task.batch_size=32"))
    assert check(result, "gradients (float64)").limit <= 1e-4


@pytest.mark.slow
def test_the_twin_answers_for_logic_where_the_wide_model_does_not_fit(tiny):
    overrides = "gpt2 parallel=tp2 task=forward dtype=bfloat16 reference_memory_gb=0.0004"
    result = passed(tiny(overrides))
    assert any("tiny model" in note for note in result.notes)
    faulty = tiny(f"{overrides} patch=tests.planted.jobs.off_by_a_thousandth")
    assert failed_checks(faulty) == {"logits (tiny model, float32)": "transformer.h.2.mlp"}


def test_without_room_for_a_reference_there_is_no_pass(tiny):
    result = tiny("gpt2 parallel=tp2 reference_memory_gb=0.00001")
    assert result.verdict == "error"
    assert "verify=false" in result.reason


def test_with_checks_off_the_verdict_is_unverified(tiny):
    result = tiny("gpt2 parallel=tp2 verify=false patch=tests.planted.jobs.bias_twice")
    assert (result.verdict, result.checks, result.succeeded) == ("unverified", [], True)
