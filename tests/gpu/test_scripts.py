"""A user's script on a GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import parallelx
from parallelx.check.watch.engines.base import Held, compute_device
from parallelx.utils.gpu import gpu_type
from tests.gpu.stand_ins import atomic_token_types, with_dtensor_gathers, without_pinned_memory
from tests.parallelize import test_failures
from tests.parallelize.scripts import assert_same_step, on_ranks, rows, small, split

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.usefixtures("gpus")]


def on_device(model, batch):
    return {name: value.to(model.mesh.device) for name, value in batch.items()}


@on_ranks("tp2", on_gpu=True)
def test_copies_stay_equal_though_each_rank_sums_in_its_own_order(layout):
    model = split(small("bert", transformers.AutoModelForMaskedLM, num_hidden_layers=1), layout, device="auto")
    atomic_token_types(model.module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(50):
        optimizer.zero_grad()
        if step % 2:
            model.step(rows(seed=step))
        else:
            model(**rows(seed=step)).loss.backward()
        optimizer.step()
    own = [each.detach().cpu() for each in model.placement.unsplit_parameters()]
    torch.testing.assert_close(*model.mesh.world.gather_objects(own), rtol=0, atol=0)


@on_ranks("fsdp2_pp2", on_gpu=True)
def test_a_script_loads_its_share_trains_saves_and_resumes(layout):
    if dist.get_rank() == 0:
        small().save_pretrained("source")
    dist.barrier()
    model = parallelx.parallelize("source", layout, rows())
    assert model.mesh.device.type != "cpu"
    assert_same_step(model, small().to(model.mesh.device), on_device(model, rows()))
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    without_pinned_memory(model)
    parallelx.start_checkpoint(model, "saved", optimizer).wait()

    resumed = parallelx.parallelize("source", "fsdp2_tp2", rows(), device="cuda")
    parallelx.load_checkpoint(resumed, "saved", torch.optim.AdamW(resumed.parameters()))
    torch.testing.assert_close(dict(resumed.whole_parameters()), dict(model.whole_parameters()), rtol=0, atol=0)
    result = resumed.verify(rows())
    result.raise_unless_passed()
    assert [(rank.device != "cpu", rank.transport) for rank in result.ranks] == [(True, resumed.mesh.transport)] * 4


@pytest.mark.sample("pp2-")
@on_ranks("pp2", "dp2_pp2", on_gpu=True)
def test_an_exception_on_one_rank_reaches_all(layout):
    test_failures.recover_under_nccl(layout)


@on_ranks("tp2", on_gpu=True)
def test_ranks_that_nccl_has_left_out_of_step_are_told(layout):
    if split(small(), layout, device="auto").mesh.world.uses_nccl:
        test_failures.lose_a_rank_under_nccl()


@on_ranks("fsdp2", on_gpu=True)
def test_check_gathers_shards_that_fsdp_has_offloaded(layout):
    if "nccl" not in dist.get_backend_config():
        # The ranks share a GPU.
        return
    with_dtensor_gathers()
    mesh = init_device_mesh(gpu_type(), (2,))
    plain = small()
    model = copy.deepcopy(plain)
    fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert model.lm_head.weight.to_local().is_cpu
    assert Held.of(model.lm_head.weight, []).weight().cpu().equal(plain.lm_head.weight)
    assert compute_device(model.parameters()).type == mesh.device_type
