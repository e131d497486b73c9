"""Data parallelism by hand: the gradients are summed after the backward."""

import torch
import torch.distributed as dist
from common import autocast, loader, options, small_model, targets, targets_on_all_ranks

dtype = options().dtype
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = small_model(seed=0).train()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
for batch in loader(rank, ranks):
    optimizer.zero_grad()
    with autocast(dtype):
        loss = model(**batch).loss
    loss.backward()
    share = targets(batch) / targets_on_all_ranks([batch])
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.mul_(share))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
