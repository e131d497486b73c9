"""The usual DDP loop, with the usual mistake. It knows nothing of parallelx. Start it with torchrun.

Each rank's loss is the mean over its own targets, and DDP averages those means. --weighted corrects that.
"""

import sys

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = torch.nn.parallel.DistributedDataParallel(LlamaForCausalLM(config))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

torch.manual_seed(1 + rank)
for _ in range(100):
    tokens = torch.randint(256, (4, 32))
    # Prompts of different lengths, which are not learned.
    labels = tokens.masked_fill(torch.arange(32) < torch.randint(1, 28, (4, 1)), -100)
    loss = model(input_ids=tokens, labels=labels).loss
    if "--weighted" in sys.argv:
        targets = (labels != -100).sum()
        dist.all_reduce(total := targets.clone())
        loss = loss * targets / total * ranks
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
