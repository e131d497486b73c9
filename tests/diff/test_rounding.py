"""A cast is rounding, and nothing else is. A grid is quantisation, and nothing else is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelx.diff.models.quantised import is_quantised_copy
from parallelx.diff.rounding import Weight, likeness, precision_of

NARROW = st.sampled_from([torch.bfloat16, torch.float16])
SCALES = st.floats(-4, 2).map(lambda power: 10**power)
quick = settings(max_examples=25, derandomize=True, deadline=None)


def drawn(seed=0, scale=0.02):
    return torch.randn(48, 64, generator=torch.Generator().manual_seed(seed)) * scale


def kind_of(one, other):
    return likeness(Weight(one), Weight(other), (precision_of(one), precision_of(other))).kind


@quick
@given(SCALES, st.lists(NARROW, max_size=2), NARROW)
def test_any_chain_of_casts_is_no_difference(scale, earlier, last):
    copy = original = drawn(scale=scale)
    for dtype in [*earlier, last]:
        copy = copy.to(dtype)
    assert "different" not in (kind_of(original, copy.float()), kind_of(copy, original))
    assert kind_of(original, original.to(last)) == "rounded"


@quick
@given(SCALES, NARROW, st.integers(0, 48 * 64 - 1))
def test_one_wrong_value_in_a_copy_is_a_difference(scale, dtype, at):
    original = drawn(scale=scale)
    copy = original.clone()
    copy.view(-1)[at] += 0.1 * scale
    assert kind_of(original, copy.to(dtype)) == "different"


def test_light_training_in_16_bits_is_not_equal():
    before = drawn().bfloat16()
    assert kind_of(before, before + (1e-5 * drawn(1).sign()).bfloat16()) == "last bit"


def test_an_overflow_is_a_difference():
    original = drawn(scale=3e4)
    assert kind_of(original, original.half()) == "different"


def on_a_grid(values, levels):
    scale = values.abs().amax(1, keepdim=True) / levels
    return (values / scale).round() * scale


@pytest.mark.parametrize("levels", [7, 127])
def test_a_grid_along_either_dim_is_quantisation(levels):
    for copy in (on_a_grid(drawn(), levels), on_a_grid(drawn().T, levels).T):
        assert is_quantised_copy(Weight(drawn()), Weight(copy))


@pytest.mark.parametrize(
    "copy",
    [drawn() * 1.03, drawn() + drawn(1, 1e-5), drawn().clamp(-0.03, 0.03), on_a_grid(drawn() + drawn(1, 2e-3), 7)],
    ids=["scaled", "noise", "clamped", "trained and then quantised"],
)
def test_other_changes_are_no_quantisation(copy):
    assert not is_quantised_copy(Weight(drawn()), Weight(copy))
