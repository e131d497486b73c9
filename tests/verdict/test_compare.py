"""The comparison by itself, on tensors whose errors are known."""

import pytest
import torch

from parallelx.errors import Unsupported
from parallelx.verdict.compare.outputs import compare_output
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on
from parallelx.verdict.record.tensor_file import TensorFile

TRUTH = torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def compare(folder, ours, mask=None):
    sides = map(TensorFile(folder / "tensors").keep, (ours, TRUTH, TRUTH.float()))
    return compare_output("logits", *sides, Tolerance.of(torch.float32), mask=mask)[0]


def test_rounding_passes_and_one_wrong_position_does_not(tmp_path):
    ours = TRUTH.float() * (1 + 2e-7)
    assert compare(tmp_path, ours).passed
    ours[1, 7] *= 1.0001
    assert not compare(tmp_path, ours).passed
    assert compare(tmp_path, ours, mask=(torch.arange(8) < 7).expand(2, 8)).passed


@pytest.mark.parametrize("ours", [TRUTH[:1], TRUTH.index_fill(2, torch.tensor(3), torch.nan), TRUTH.flip(0)])
def test_another_shape_nan_or_swapped_rows_fail(tmp_path, ours):
    assert not compare(tmp_path, ours.float()).passed


def test_nan_never_passes_and_never_sets_a_limit():
    assert not verdict_on("loss", float("nan"), 1.0, "step 1").passed
    with pytest.raises(Unsupported, match="overflows"):
        Tolerance.of(torch.float16).limit(float("nan"))
