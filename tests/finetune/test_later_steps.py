"""Later verifications are shared among the ranks' judges and go by module alone, and what is proved is proved once."""

import pytest
import torch

from parallelx.jobs.finetune.frozen import FrozenWeights
from parallelx.verdict.local import check_weighting
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.step import Call
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.row_parts import RowParts, take_rows
from tests.helpers import check, failed_checks, passed

RUN = "task.steps=5 dtype=bfloat16 parallel=dp2 task.dropout=false model.weights=random model.config.vocab_size=2000"
LATER = "task.padding_free=true patch=tests.planted.later"


@pytest.mark.slow
@pytest.mark.sample("ranks_weighted_wrongly-*", "one_row_of_a_gradient-*")
@pytest.mark.parametrize(
    ("fault", "failing", "where"),
    [
        ("one_position", "logits", "model.layers.1.mlp"),
        ("one_gradient", "gradients", "lm_head.weight"),
        ("one_row_of_a_gradient", "gradients", "lm_head.weight"),
        ("ranks_weighted_wrongly", "gradients", "rows "),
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


@pytest.mark.breadth
def test_a_backward_that_goes_wrong_late_is_named_by_its_module(tune, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "5")
    result = tune(f"{RUN} {LATER}.backward")
    assert "the backward first differs at the output of model.layers.1.mlp" in check(result, "gradients").detail
    assert [each.passed for each in result.verifications] == [True, False]


@pytest.mark.slow
def test_one_bit_of_a_frozen_weight_is_noticed(tune, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "6")
    result = tune(f"task.steps=6 task.verify_every=5 parallel=tp2 adapter=lora {LATER}.one_frozen_bit")
    assert failed_checks(result) == {"weights": "model.embed_tokens.weight"}
    assert check(result, "weights").step == 5


@pytest.mark.parametrize("change", [torch.Tensor.neg, lambda weight: weight * 2, lambda weight: weight.flip(0)])
def test_a_frozen_weight_that_is_changed_all_over_is_noticed(change):
    layer = torch.nn.Linear(1024, 512, bias=False, dtype=torch.bfloat16)
    frozen = FrozenWeights(layer, {"weight"})
    assert not frozen.changed()
    layer.weight.data = change(layer.weight.data)
    assert frozen.changed() == ["weight"]


@pytest.mark.slow
def test_padding_that_reaches_other_positions_is_not_taken_over(tiny, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "4")
    fault = "patch=tests.planted.later.padding"
    result = tiny(f"@convbert task=finetune task.steps=4 task.dropout=false dtype=bfloat16 {fault}")
    assert "logits" in failed_checks(result) and "step 4" in result.reason


@pytest.mark.slow
def test_a_resumed_run_repeats_its_wider_trial_only_if_something_may_have_changed(tune, tmp_path):
    def has_run_wider_trial(overrides):
        result = passed(tune(f"dtype=bfloat16 hydra.run.dir={tmp_path}/run {overrides}"))
        assert check(result, "gradients (float32)").decided
        return not any("reused from before the resume" in note for note in result.notes)

    assert has_run_wider_trial("task.steps=1")
    assert not has_run_wider_trial("task.steps=2")
    assert all(has_run_wider_trial(f"task.steps={steps} patch=builtins.id") for steps in (3, 4))


@pytest.mark.parametrize(("weights", "where"), [((0.5, 0.0, 0.5), None), ((0.52, 0.0, 0.48), "rows 1")])
def test_the_weighting_is_checked_beside_a_micro_batch_without_targets(weights, where):
    tokens = torch.arange(12).view(3, 4)
    batch = {"input_ids": tokens, "labels": tokens.index_fill(0, torch.tensor(1), -100)}
    traces = [
        MicroBatchTrace(take_rows(batch, slice(row, row + 1)), seeds={("loss",): torch.tensor(weight).detach})
        for row, weight in enumerate(weights)
    ]
    wrong = check_weighting(Call(batch, Mode(), traces=traces), RowParts(), 5)
    assert (wrong and wrong.where) == where
