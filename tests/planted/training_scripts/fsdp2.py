"""FSDP2 with activation checkpointing, on a model that starts on the meta device."""

import torch
import torch.distributed as dist
from common import loader, options, small_model, steps_of, targets, targets_on_all_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

policy = MixedPrecisionPolicy(options().dtype, torch.float32)
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
pretrained = small_model()
with torch.device("meta"):
    model = small_model().train()
model.gradient_checkpointing_enable()
for module in [*model.model.layers, model]:
    fully_shard(module, mp_policy=policy)
model.to_empty(device="cpu")
set_model_state_dict(model, pretrained.state_dict(), options=StateDictOptions(full_state_dict=True))
model.model.rotary_emb = pretrained.model.rotary_emb
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for micro_batches in steps_of(loader(rank, ranks), 2):
    total = targets_on_all_ranks(micro_batches)
    for batch in micro_batches:
        (model(**batch).loss * ranks * targets(batch) / total).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
