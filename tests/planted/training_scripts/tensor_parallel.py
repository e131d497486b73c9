"""DTensor tensor parallelism over two ranks, and FSDP2 over any more."""

import torch
import torch.distributed as dist
from common import autocast, loader, options, small_model, targets, targets_on_all_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dtype = options().dtype
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
data, model = mesh["data"], small_model().train()
columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
parallelize_module(model, mesh["tensor"], plan)
if data.size() > 1:
    fully_shard(model, mesh=data)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
for batch in loader(data.get_local_rank(), data.size()):
    with autocast(dtype):
        loss = model(**batch).loss * data.size() * targets(batch) / targets_on_all_ranks([batch], data.get_group())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
