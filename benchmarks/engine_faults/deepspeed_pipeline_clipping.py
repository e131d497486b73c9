"""Without ZeRO, DeepSpeed's pipeline engine clips by the first stage's gradient norm, not the model's.

torchrun --nproc-per-node=2 benchmarks/engine_faults/deepspeed_pipeline_clipping.py
"""

import collections
import copy

import deepspeed
import torch
import torch.distributed as dist
from small import show
from torch import nn

deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
layers, inputs, targets = [nn.Linear(8, 8), nn.Linear(8, 8)], torch.randn(4, 8), 10 * torch.randn(4, 8)
before = copy.deepcopy(layers[dist.get_rank()])

module = deepspeed.pipe.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss(), partition_method="uniform")
engine, *_ = deepspeed.initialize(
    model=module,
    optimizer=torch.optim.SGD(module.parameters(), lr=1.0),
    config={"train_batch_size": 4, "gradient_clipping": 0.1},
)
engine.train_batch(iter([(inputs, targets)]))

pairs = zip(layers[dist.get_rank()].parameters(), before.parameters(), strict=True)
squares = sum((after - old).detach().square().sum() for after, old in pairs)
dist.all_reduce(squares)
show("pipeline", f"an SGD step with lr 1, clipped to 0.1, has length {squares.sqrt():.3f}")
