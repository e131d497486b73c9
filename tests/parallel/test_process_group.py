"""Which device each rank takes."""

import pytest
import torch

from parallelx.parallel.mesh import Visible, assign_gpus
from tests.parallelize.scripts import refused, small, split

HERE, THERE = ("a", "b"), ("c", "d")


@pytest.mark.parametrize(
    ("ranks", "indices"),
    [
        pytest.param([Visible(HERE, 0)] * 2, [0, 1], id="mp.spawn"),
        pytest.param([Visible(HERE, 0), Visible(THERE, 0)] * 2, [0, 0, 1, 1], id="srun, cyclic over two machines"),
        pytest.param([Visible(("a",), 0), Visible(("b",), 0)], [0, 0], id="--gpus-per-task=1"),
        pytest.param([Visible(HERE, 1), Visible(HERE, 0)], [1, 0], id="after set_device"),
        pytest.param([Visible(HERE, 1, is_chosen=True)] * 2, [1, 1], id="both ask for cuda:1"),
        pytest.param([Visible(HERE, 0)] * 4, [0, 1, 0, 1], id="more ranks than GPUs"),
    ],
)
def test_ranks_take_their_machines_gpus_in_turn(ranks, indices):
    assert assign_gpus(ranks) == indices


@pytest.mark.parametrize("device", ["cuda:99", torch.device("cuda", 99), "gpu"])
def test_a_device_that_is_not_there_never_means_the_cpu(device):
    with refused("cuda:99|not a device"):
        split(small(), "single", device=device)
