import pytest
import torch

from parallelx.verdict.record.tensor_file import CHUNK, RUN, checksums, fingerprint, scaled_to_half


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
def test_each_rounded_value_keeps_its_own_precision(size):
    generator = torch.Generator().manual_seed(0)
    shape = (3, CHUNK // 2 + 1)
    tensor = (
        size * 10 ** (-7 * torch.rand(shape, generator=generator)) * torch.randint(-1, 2, shape, generator=generator)
    )
    half, scale = scaled_to_half(tensor)
    assert half.dtype == torch.float16
    torch.testing.assert_close(half.float() / scale, tensor, rtol=2**-10.99, atol=0)


@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, torch.nan], [1.0, -torch.inf]])
def test_zeros_and_overflows_are_not_rounded(values):
    assert scaled_to_half(torch.tensor(values)) is None


@pytest.mark.parametrize("at", [0, CHUNK - 1, CHUNK + 4])
def test_one_changed_element_changes_the_checksum_of_its_run(at):
    tensor = torch.ones(CHUNK + 5)
    changed = tensor.index_fill(0, torch.tensor(at), 1 + 2**-20)
    assert (checksums(tensor) != checksums(changed)).nonzero().tolist() == [[at // RUN]]


def test_a_fingerprint_does_not_show_the_order_of_its_sums(monkeypatch):
    tensor = torch.randn(2**18, generator=torch.Generator().manual_seed(0))
    here = fingerprint(tensor)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: (left * right).flip(-1).sum(-1))
    assert fingerprint(tensor) == pytest.approx(here, rel=0, abs=1e-10)
