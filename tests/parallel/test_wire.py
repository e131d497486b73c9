"""What a stage sends forward arrives unchanged, and so do the gradients that come back."""

import pytest
import torch

from parallelx.parallel.comm.serialize import describe
from parallelx.parallel.pipeline.send_buffer import buffer_for, pack, unpack


@pytest.mark.parametrize("flagged", [False, True])
def test_tensors_of_any_dtype_cross_the_wire(flagged):
    rotations = torch.randn(2, 3, dtype=torch.complex64, requires_grad=True)
    transcript = {"mask": torch.tensor([True]), "rotations": rotations, "hidden": torch.randn(3).bfloat16()}
    for given in (transcript, {"rotations": rotations.conj()}, transcript | {"ids": torch.tensor([2**40 + 1])}):
        description, sent = describe(given)
        wire = pack(sent, *buffer_for([description]), torch.device("cpu"), flagged=flagged)
        arrived = unpack(description, wire, flagged=flagged)
        torch.testing.assert_close(arrived, given, rtol=0, atol=0)
        gradients = [torch.autograd.grad(each["rotations"].imag.sum(), rotations) for each in (arrived, given)]
        torch.testing.assert_close(*gradients)
