"""Switching randomness off changes nothing deterministic."""

import pytest
import torch
from torch import nn

from parallelx.config.schema import DataConfig
from parallelx.data.inputs import Inputs
from parallelx.models.randomness import FixedRates, Randomness, set_training
from parallelx.models.whole import whole_model
from parallelx.planning.rates import find_fixed_rates
from tests.helpers import passed, spec_of, tensors, twin_spec


class Scale(nn.Module):
    drop_rate: float

    def forward(self, input):
        return input * (1 - self.drop_rate)


class AlwaysDrop(Scale):
    def forward(self, input):
        return nn.functional.dropout(input, self.drop_rate, training=True)


class NeedsWeights(Scale):
    def forward(self, input):
        if input.dtype == torch.float32:
            raise RuntimeError("not on a sketch")
        return super().forward(input)


def studied(model_type, last=None):
    """A twin, with `last` after its final norm; a function that runs it; and its fixed rates."""
    spec = twin_spec(model_type)
    model = whole_model(spec, torch.float64)
    if last:
        last.drop_rate = 0.25
        model.transformer.ln_f = nn.Sequential(model.transformer.ln_f, last)
    batch = Inputs(spec, model, DataConfig(), []).batch(2, 16, labels=False)
    return model.eval(), lambda: model(**batch).logits, find_fixed_rates(model, batch, trains=True)


def test_plain_dropout_is_all_switched_off():
    assert studied("gpt2")[2] == FixedRates()


@pytest.mark.parametrize(
    ("model_type", "last"), [("nllb-moe", None), ("phimoe", None), ("gpt2", Scale()), ("gpt2", NeedsWeights())]
)
def test_evaluation_is_the_configured_models_also_after_training(model_type, last):
    model, run, fixed = studied(model_type, last)
    configured = run()
    assert fixed.in_eval
    Randomness(model).switch(on=False)
    assert torch.equal(run(), configured)
    set_training(model, True)
    assert torch.equal(run(), run())
    set_training(model, False)
    assert torch.equal(run(), configured)


def test_a_rate_that_only_scales_stays_on_in_training():
    model, run, _ = studied("gpt2", Scale())
    configured = run()
    Randomness(model).switch(on=False)
    set_training(model, True)
    assert torch.equal(run(), configured)


def test_a_rate_that_is_random_in_evaluation_is_off_with_a_note():
    model, run, fixed = studied("gpt2", AlwaysDrop())
    Randomness(model).switch(on=False)
    assert torch.equal(run(), run())
    assert "random even in evaluation" in fixed.notes()[0]


def test_a_rate_that_is_both_noise_and_a_threshold_gets_a_note_in_training():
    assert list(studied("phimoe")[2].lost) == ["router_jitter_noise"]


@pytest.mark.slow
def test_a_job_computes_what_the_untouched_model_does(tiny):
    result = passed(tiny("@nllb-moe task=forward parallel=tp2 save_tensors=true"))
    spec = spec_of(result)
    model = whole_model(spec, torch.float32)
    batch = Inputs(spec, model, DataConfig(), []).batch(4, 16, labels=False)
    torch.testing.assert_close(tensors(result)["logits"], model(**batch).logits, atol=1e-4, rtol=1e-4)
