"""Later verifications are shared among the ranks' judges and go by module alone, and what is proved is proved once."""

import pytest

from tests.helpers import check, failed_checks, passed

RUN = "task.steps=5 dtype=bfloat16 parallel=dp2 task.dropout=false model.weights=random model.config.vocab_size=2000"
LATER = "patch=tests.planted.later"


@pytest.mark.slow
@pytest.mark.sample("ranks_weighted_wrongly-*", "one_row_of_a_gradient-*")
@pytest.mark.parametrize(
    ("fault", "failing", "where"),
    [
        ("one_position", "logits", "model.layers.1.mlp"),
        ("backward", "gradients", "model.layers.1.mlp"),
        ("one_gradient", "gradients", "lm_head.weight"),
        ("one_row_of_a_gradient", "gradients", "lm_head.weight"),
        ("ranks_weighted_wrongly", "gradients", "rows 1 to 2"),
        ("one_rank_left_out", "gradients", ""),
        ("tokens_shifted", "logits", "model.embed_tokens"),
        ("labels_shifted", "gradients", ""),
    ],
)
def test_a_fault_that_starts_late_fails_its_step(tune, monkeypatch, fault, failing, where):
    monkeypatch.setenv("FAULT_STEP", "5")
    result = tune(f"{RUN} {LATER}.{fault}")
    assert failed_checks(result)[failing].startswith(where)
    assert [each.passed for each in result.verifications] == [True, False]


@pytest.mark.slow
def test_one_bit_of_a_frozen_weight_is_noticed(tune, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "6")
    result = tune(f"task.steps=6 task.verify_every=5 parallel=tp2 adapter=lora {LATER}.one_frozen_bit")
    assert failed_checks(result) == {"weights": "model.embed_tokens.weight"}
    assert check(result, "weights").step == 5


@pytest.mark.slow
def test_a_resumed_run_repeats_its_wider_trial_only_after_a_change(tune, tmp_path, monkeypatch):
    def has_run_wider_trial(steps):
        result = passed(tune(f"dtype=bfloat16 task.steps={steps} hydra.run.dir={tmp_path}/run patch=own_kernel.apply"))
        assert check(result, "gradients (float32)").decided
        return not any("an earlier start's" in note for note in result.notes)

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_kernel.py").write_text("def apply(model):\n    pass\n")
    assert has_run_wider_trial(1)
    assert not has_run_wider_trial(2)
    (tmp_path / "own_kernel.py").write_text("def apply(model):\n    return None\n")
    assert has_run_wider_trial(3)
