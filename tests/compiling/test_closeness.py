import pytest
import torch

from parallelx.backends.compiling.checks import _error


def test_float64_is_compared_in_float64():
    expected = torch.tensor([1 / 3], dtype=torch.float64)
    assert _error(expected + 1e-12, expected) == pytest.approx(0.75e-12, rel=1e-3, abs=0)
