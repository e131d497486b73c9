"""DDP with accumulation, autocast, clipping, a scheduler, a data-loader worker and a checkpoint at every step."""

import contextlib

import torch
import torch.distributed as dist
from common import autocast, loader, options, small_model, steps_of, targets, targets_on_all_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

dtype, accumulation = options().dtype, 3
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = DistributedDataParallel(small_model()).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=30)
scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
for micro_batches in steps_of(loader(rank, ranks, num_workers=1), accumulation):
    total = targets_on_all_ranks(micro_batches)
    for batch in micro_batches:
        with contextlib.nullcontext() if batch is micro_batches[-1] else model.no_sync():
            with autocast(dtype):
                loss = model(**batch).loss * ranks * targets(batch) / total
            scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()
    if rank == 0:
        torch.save(model.state_dict(), "checkpoint.pt")
