"""DeepSpeed at the ZeRO stage that the variant names. bfloat16 has master weights, and float16 is under autocast."""

import collections

import deepspeed
import torch
import torch.distributed as dist
from common import loader, options, small_model, steps_of, targets, targets_on_all_ranks

settings, accumulation = options(), 3
# Otherwise it compiles its own all-reduce first, for over a minute.
deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
deepspeed.init_distributed("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = small_model().train()
groups = [
    {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.1},
    {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
]
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": accumulation,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": settings.dtype == torch.bfloat16},
    "torch_autocast": {"enabled": settings.dtype == torch.float16, "dtype": "float16"},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-4, "warmup_num_steps": 10}},
    "zero_optimization": {"stage": int(settings.variant), "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
for micro_batches in steps_of(loader(rank, ranks), accumulation):
    total = targets_on_all_ranks(micro_batches)
    for batch in micro_batches:
        loss = engine(**batch).loss * ranks * accumulation * targets(batch) / total
        engine.backward(loss)
        engine.step()
engine.save_checkpoint("checkpoints")
