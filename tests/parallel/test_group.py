import sys

import psutil
import pytest
import torch

from parallelx.config.schema import Layout
from parallelx.errors import OutOfStep
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.parallel.comm.shared_memory import SLOT_BYTES
from parallelx.parallel.mesh import Mesh, start_process_group


def exercise(rank, shared_memory):
    torch.set_num_threads(1)
    size = rank.world_size
    place = {"init_method": rank.init_method, "rank": rank.rank, "world_size": size}
    device = start_process_group("cpu", **place)
    group = Mesh(Layout(tensor=size), device, shared_memory=shared_memory).tensor
    for length in (1, 7, SLOT_BYTES // 4, SLOT_BYTES // 2 + 5):
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            every = torch.randint(50, (size, size * length), generator=torch.Generator().manual_seed(length)).to(dtype)
            own = every[rank.rank]
            assert torch.equal(group.all_reduce(own.clone()), every.sum(0))
            assert torch.equal(group.all_gather(own), every)
            assert torch.equal(group.broadcast(own.clone(), size - 1), every[-1])
            scattered = group.reduce_scatter(own.clone(), torch.empty(length, dtype=dtype))
            assert torch.equal(scattered, every.sum(0).view(size, -1)[rank.rank])
    for step in (0, 3, SLOT_BYTES // 5):
        parts = [torch.full((step * (rank.rank + 2 * target), 2), rank.rank * size + target) for target in range(size)]
        for source, part in enumerate(group.all_to_all(parts, lambda s, t, step=step: (step * (s + 2 * t), 2))):
            assert torch.equal(part, torch.full((step * (source + 2 * rank.rank), 2), source * size + rank.rank))
    # A rank that runs ahead must not overwrite what a slower one has yet to read.
    for turn in range(300):
        assert group.all_reduce(torch.full((64,), float(turn + rank.rank)))[-1] == size * turn + sum(range(size))
    group.barrier()
    return group.transport


@pytest.mark.parametrize(("ranks", "shared_memory"), [(2, True), (3, True), (2, False)])
def test_collectives(tmp_path, ranks, shared_memory):
    used = get_launcher().run_ranks(
        "tests.parallel.test_group:exercise", shared_memory, world_size=ranks, logs=tmp_path, timeout=120
    )
    assert used == ["shared memory" if shared_memory else "gloo"] * ranks


def enter_different_collectives(rank, shared_memory):
    place = {"init_method": rank.init_method, "rank": rank.rank, "world_size": 2}
    device = start_process_group("cpu", **place)
    group, ones = Mesh(Layout(tensor=2), device, shared_memory=shared_memory).tensor, torch.ones(4)
    for one, other in [
        (lambda: group.all_reduce(ones), lambda: group.all_gather(ones)),
        (lambda: group.all_reduce(ones), lambda: group.all_reduce(ones[:2])),
        (lambda: group.all_reduce(ones), lambda: group.all_reduce(ones.int())),
        (lambda: group.broadcast(ones, 0), lambda: group.broadcast(ones, 1)),
        (group.barrier, lambda: group.gather_objects(None)),
    ]:
        with pytest.raises(OutOfStep):
            (one, other)[rank.rank]()
    return group.all_reduce(ones).tolist()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_ranks_in_different_collectives_get_an_error(tmp_path, shared_memory):
    function = "tests.parallel.test_group:enter_different_collectives"
    sums = get_launcher().run_ranks(function, shared_memory, world_size=2, logs=tmp_path, timeout=120)
    assert sums == [[2.0] * 4] * 2


def bytes_sent_by_reduce_scatter(rank, nbytes):
    device = start_process_group("cpu", init_method=rank.init_method, rank=rank.rank, world_size=2)
    group, tensor = Mesh(Layout(tensor=2), device, shared_memory=False).tensor, torch.ones(nbytes // 4)
    before = psutil.Process().io_counters().write_chars
    group.reduce_scatter(tensor, torch.empty(len(tensor) // 2))
    group.barrier()
    return psutil.Process().io_counters().write_chars - before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes that a process writes to sockets")
def test_a_reduce_scatter_sends_only_the_other_ranks_parts(tmp_path):
    function, nbytes = "tests.parallel.test_group:bytes_sent_by_reduce_scatter", 2**20
    sent = get_launcher().run_ranks(function, nbytes, world_size=2, logs=tmp_path, timeout=120)
    assert sent == pytest.approx([nbytes / 2] * 2, rel=0.05)
