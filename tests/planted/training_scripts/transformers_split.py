"""GPT-2 under transformers' own FSDP (the variant `fsdp`), or a Llama under its tensor parallelism (`tp`)."""

import torch
import torch.distributed as dist
from common import autocast, loader, options, small_model, targets, targets_on_all_ranks
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

settings = options()
dist.init_process_group("gloo")
is_sharded = settings.variant == "fsdp"
rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_sharded else (0, 1)
small_model("gpt2" if is_sharded else "llama", vocab_size=128).save_pretrained("pretrained")
dist.barrier()
config = DistributedConfig(**{f"{settings.variant}_size": 2})
model = AutoModelForCausalLM.from_pretrained("pretrained", distributed_config=config).train()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
for batch in loader(rank, ranks):
    with autocast(settings.dtype):
        loss = model(**batch).loss
    (loss * ranks * targets(batch) / targets_on_all_ranks([batch]) if is_sharded else loss).backward()
    optimizer.step()
    optimizer.zero_grad()
