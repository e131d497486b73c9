import functools

import pytest
import torch

from parallelx.config.schema import Layout
from parallelx.errors import Unsupported
from parallelx.parallel.training.optimizer import check_optimizer
from tests.verdict.optimizers import adamw_8bit


class Centralised(torch.optim.SGD):
    """Gradient centralisation, as in Ranger: the mean along `dim` is taken from each gradient."""

    def __init__(self, parameters, dim):
        super().__init__(parameters, lr=0.1)
        self.dim = dim

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad -= parameter.grad.mean(self.dim, keepdim=True)
        super().step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dim", [0, 1])
def test_an_optimizer_that_works_along_rows_or_columns_is_refused_where_matrices_are_cut(dim):
    make = functools.partial(Centralised, dim=dim)
    check_optimizer(make, Layout(pipeline=2), torch.nn.Linear(2, 2))
    with pytest.raises(Unsupported, match="needs whole matrices"):
        check_optimizer(make, Layout(tensor=2), torch.nn.Linear(2, 2))


@pytest.mark.parametrize("layout", [Layout(tensor=2), Layout(data=2, zero=3)])
def test_a_quantised_optimizer_is_refused_where_its_blocks_would_differ_from_one_devices(layout):
    make = functools.partial(type(adamw_8bit([torch.zeros(1)])), lr=1e-3)
    check_optimizer(make, Layout(data=2, zero=1, pipeline=2), torch.nn.Linear(2, 2))
    with pytest.raises(Unsupported, match="AdamW8bit needs whole matrices"):
        check_optimizer(make, layout, torch.nn.Linear(2, 2))
