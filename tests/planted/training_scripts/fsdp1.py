"""FSDP 1 around each layer. The variant `views` keeps the original parameters."""

import torch
import torch.distributed as dist
from common import loader, options, small_model, targets, targets_on_all_ranks
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

settings = options()
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = small_model(tie_word_embeddings=True).train()
model = FullyShardedDataParallel(
    model,
    auto_wrap_policy=ModuleWrapPolicy({type(model.model.layers[0])}),
    mixed_precision=MixedPrecision(settings.dtype),
    use_orig_params=settings.variant == "views",
    device_id=torch.device("cpu"),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for batch in loader(rank, ranks):
    loss = model(**batch).loss * ranks * targets(batch) / targets_on_all_ranks([batch])
    loss.backward()
    model.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
