"""An MLP on several ranks. Variants: `compressed` gradients, `resumed`, and local SGD as `post-local` or `by-hand`."""

import torch
import torch.distributed as dist
from plain import STEPS, autocast, options
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel


def earlier_state():
    """Stands in for the optimizer's part of a checkpoint."""
    state = {}
    for index, parameter in enumerate(model.parameters()):
        moment = 0.01 * torch.randn_like(parameter)
        state[index] = {"step": torch.tensor(500.0), "exp_avg": moment, "exp_avg_sq": moment.square() + 1e-4}
    return optimizer.state_dict() | {"state": state}


settings = options()
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 5))
if settings.variant != "by-hand":
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
if settings.variant == "compressed":
    model.register_comm_hook(None, fp16_compress_hook)
if settings.variant == "resumed":
    optimizer.load_state_dict(earlier_state())
if settings.variant == "post-local":
    alone, _ = dist.new_subgroups(1)
    model.register_comm_hook(PostLocalSGDState(None, alone, start_localSGD_iter=1), post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(period=2, warmup_steps=1))
criterion = nn.CrossEntropyLoss()
torch.manual_seed(1 + rank)
for step in range(STEPS):
    features = torch.randn(16, 20)
    with autocast(settings.dtype):
        loss = criterion(model(features), features[:, :5].argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if settings.variant == "by-hand" and step % 2 == 1:
        with torch.no_grad():
            for parameter in model.parameters():
                dist.all_reduce(parameter.div_(ranks))
