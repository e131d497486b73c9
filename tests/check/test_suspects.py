"""The diagnosis of a gradient that is a known mix of made-up micro-batches' gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parallelx.check.record import MicroBatch
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.suspects import Fit, diagnose
from parallelx.check.replay.weighting import Weighting, normalised

RANKS, ACCUMULATION = 2, 3


def diagnosed(targets, in_script, *, kept=lambda batch: 1.0, carried=0.0, noise=0.0):
    generator = torch.Generator().manual_seed(sum(targets))
    *own, earlier, rounding = torch.randn(len(targets) + 2, 4096, generator=generator, dtype=torch.float64)
    batches = [MicroBatch([], *divmod(at, ACCUMULATION)) for at in range(len(targets))]
    weighting = Weighting(batches, RANKS, 1.0, targets, normalised(targets), in_script)
    ours = sum(each * weight * kept(batch) for each, weight, batch in zip(own, in_script, batches, strict=True))
    ours = ours + carried * earlier + noise * ours.std() * rounding
    parts = [each * weight for each, weight in zip(own, weighting.expected, strict=True)]
    findings = ScriptFindings()
    diagnose(Fit.of(parts, ours, earlier), weighting, findings)
    return set(findings.diagnoses)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(5, 60), min_size=6, max_size=6, unique=True),
    st.booleans(),
    st.sampled_from(
        [(1, None), (2, "the number of ranks"), (1 / 2, "the number of ranks"), (3, "the accumulation steps")]
    ),
    st.booleans(),
    st.sampled_from([0.0, 0.01]),
)
def test_faults_are_told_apart_in_any_mix(targets, averages_means, scaling, is_cleared, noise):
    weights = [scaling[0] * each for each in normalised([1] * 6 if averages_means else targets)]
    expected = {
        "mean of means": averages_means,
        f"scaled by {scaling[1]}": scaling[1],
        "gradients not cleared": not is_cleared,
    }
    # A loss that is not divided at all is one cause of both.
    expected["mean of means"] &= scaling[0] != ACCUMULATION
    found = diagnosed(targets, weights, carried=float(not is_cleared), noise=noise)
    assert found == {fault for fault, is_planted in expected.items() if is_planted}


@pytest.mark.parametrize(
    ("kept", "fault"),
    [
        (lambda batch: batch.number == 2, "micro-batches lost"),
        (lambda batch: 0, "micro-batches lost"),
        (lambda batch: RANKS * (batch.data_rank == 0), "gradients not synchronised"),
        (lambda batch: 0.7, "scaled loss"),
    ],
)
def test_what_the_engine_does_to_right_weights(kept, fault):
    targets = [5, 9, 12, 7, 30, 8]
    assert diagnosed(targets, normalised(targets), kept=kept) == {fault}
