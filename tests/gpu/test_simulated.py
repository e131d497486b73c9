"""What only the simulated device can show: its memory can be made small, and it counts synchronisations."""

import pytest
import torch.distributed as dist

from parallelx.parallel.process_group import JOB_TIMEOUT
from parallelx.reporting.terminal import show_result
from tests.frontend.scripts import on_ranks, rows, small, split
from tests.gpu import host_syncs
from tests.helpers import passed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("simulated")]
WIDE = "@llama model.config.num_hidden_layers=2 model.config.intermediate_size=4096"


@on_ranks("tp2", "fsdp2", "dp2_pp2", on_gpu=True)
def test_the_host_waits_only_where_plain_transformers_does(layout):
    for work, (ours, plain) in host_syncs.count(layout).items():
        assert plain, f"{work}: nothing was counted"
        assert not ours - plain, work


@on_ranks("fsdp4_replicas2", "dp2_tp2", on_gpu=True)
def test_every_group_has_the_jobs_timeout(layout):
    split(small(), layout, device="auto")
    groups = list(dist.distributed_c10d._world.pg_map)
    assert len(groups) > 3
    assert {each._get_backend(each._device_types[0]).options._timeout for each in groups} == {JOB_TIMEOUT}


@on_ranks("fsdp2", on_gpu=True)
def test_the_next_block_is_gathered_while_one_computes(layout):
    model, events = split(small(num_hidden_layers=3), layout, device="auto"), []
    group = type(model.mesh.shards.process_group)
    for name in ("all_gather_single", "_allgather_base"):
        gather = getattr(group, name)
        setattr(group, name, lambda *call, gather=gather: (events.append("gather"), gather(*call))[1])
    for index, block in enumerate(model.module.model.layers):
        block.input_layernorm.register_forward_pre_hook(lambda *_, index=index: events.append(index))
    model.step(rows())
    # The rest of the model, and the first two blocks.
    assert events[:6] == ["gather", "gather", "gather", 0, "gather", 1]


def test_ranks_that_share_a_gpu_say_so(tiny, monkeypatch, capsys):
    monkeypatch.setenv("SIMULATED_GPU_SHARED", "1")
    result = passed(tiny("gpt2 parallel=tp2_pp2 task=forward"))
    assert {rank.transport for rank in result.ranks} == {"gloo and shared memory"}
    show_result(result)
    assert "NCCL needs a GPU for each rank" in capsys.readouterr().out
