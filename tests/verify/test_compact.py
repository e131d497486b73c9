import pytest
import torch

from parallelx.verify.compact import CHUNK, RUN, PackedTensor, checksums, fingerprint
from parallelx.verify.gradients import judge_gradients
from parallelx.verify.tensor_file import TensorFile
from parallelx.verify.tolerance import Tolerance


@pytest.mark.parametrize(("is_fine", "bytes_each", "error"), [(False, 2, 2**-10.99), (True, 3, 2**-17.9)])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e9])
def test_each_packed_value_keeps_its_own_precision(tmp_path, is_fine, bytes_each, error, size):
    generator = torch.Generator().manual_seed(0)
    shape = (3, CHUNK // 2 + 1)
    tensor = (
        size * 10 ** (-7 * torch.rand(shape, generator=generator)) * torch.randint(-1, 2, shape, generator=generator)
    )
    file = TensorFile(tmp_path / "file")
    torch.testing.assert_close(PackedTensor.write(file, tensor, is_fine=is_fine)(), tensor, rtol=error, atol=0)
    assert file.size == bytes_each * tensor.numel()


@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, torch.nan], [1.0, -torch.inf]])
def test_zeros_and_overflows_are_not_packed(tmp_path, values):
    assert PackedTensor.write(TensorFile(tmp_path / "file"), torch.tensor(values), is_fine=True) is None


@pytest.mark.parametrize("at", [0, CHUNK - 1, CHUNK + 4])
def test_one_changed_element_changes_the_checksum_of_its_run(at):
    tensor = torch.ones(CHUNK + 5)
    changed = tensor.index_fill(0, torch.tensor(at), 1 + 2**-20)
    assert (checksums(tensor) != checksums(changed)).nonzero().tolist() == [[at // RUN]]


def test_a_fingerprint_does_not_show_the_order_of_its_sums(monkeypatch):
    tensor = torch.randn(2**18, generator=torch.Generator().manual_seed(0))
    here = fingerprint(tensor)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: (left * right).flip(-1).sum(-1))
    torch.testing.assert_close(fingerprint(tensor), here, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1 + 5e-6, False)])
def test_the_rounding_of_a_packed_gradient_is_not_taken_for_a_fault(tmp_path, factor, passes):
    file, generator = TensorFile(tmp_path / "file"), torch.Generator().manual_seed(0)
    for gradient in torch.randn(50, 16, generator=generator):
        ours, truth = {"weight": PackedTensor.write(file, gradient * factor, is_fine=True)}, {"weight": gradient}
        assert judge_gradients(ours, truth, truth, Tolerance.of(torch.float32)).check.passed == passes
