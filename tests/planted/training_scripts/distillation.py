"""A student under DDP learns from a teacher, by a loss that is computed outside both."""

import torch
import torch.distributed as dist
from common import autocast, loader, options, small_model
from torch.nn.functional import kl_div
from torch.nn.parallel import DistributedDataParallel

dtype = options().dtype
dist.init_process_group("gloo")
teacher, student = small_model("gpt2", seed=1).eval(), DistributedDataParallel(small_model()).train()
optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
for batch in loader(dist.get_rank(), dist.get_world_size()):
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    with autocast(dtype):
        with torch.no_grad():
            wanted = teacher(tokens, attention_mask=mask).logits.softmax(-1)
        predicted = student(tokens, attention_mask=mask).logits.log_softmax(-1)
        loss = kl_div(predicted[mask.bool()], wanted[mask.bool()], reduction="sum") / len(tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
