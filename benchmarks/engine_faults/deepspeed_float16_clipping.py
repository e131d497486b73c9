"""Under float16 autocast, ZeRO clips gradients that still carry the loss scale, and unscales them afterwards.

torchrun --nproc-per-node=2 benchmarks/engine_faults/deepspeed_float16_clipping.py
"""

import collections

import deepspeed
import torch
from small import show

deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
deepspeed.init_distributed("gloo")
for stage in (1, 2, 3):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(8, 8), torch.randn(4, 8)
    gradients = torch.autograd.grad(model(inputs).square().mean() / 10, list(model.parameters()))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "torch_autocast": {"enabled": True, "dtype": "float16"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(inputs).float().square().mean() / 10)
    engine.step()
    found, true = engine.get_global_grad_norm(), torch.nn.utils.get_total_norm(gradients)
    show(f"ZeRO-{stage}", f"clipped by a norm of {float(found):.4g}, where the gradient's is {true:.4g}")
