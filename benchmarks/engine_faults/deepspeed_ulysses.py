"""Compares the logits and the gradient of a model under DeepSpeed's Ulysses on two ranks with those of the whole one.

torchrun --nproc-per-node=2 benchmarks/engine_faults/deepspeed_ulysses.py
"""

import collections

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from small import TOKENS, distance, show, small_model
from torch.distributed.nn.functional import all_gather

deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
deepspeed.init_distributed("gloo")
positions = torch.arange(8).expand(2, 8)
padding = torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
llama, mistral = small_model("llama"), small_model("mistral")
mistral.config.sliding_window = 3
CASES = {
    "plain rows": (llama, {"position_ids": positions}),
    "a sliding window": (mistral, {"position_ids": positions}),
    "left padding": (llama, {"position_ids": positions, "attention_mask": padding}),
    "packed documents": (llama, {"position_ids": positions % 3}),
}


@torch.no_grad()
def last_logits(model, inputs):
    return model(**inputs, use_cache=False).logits[:, -1]


expected = {case: last_logits(model, {"input_ids": TOKENS, **inputs}) for case, (model, inputs) in CASES.items()}
llama(input_ids=TOKENS, labels=TOKENS).loss.backward()
whole_gradient = llama.lm_head.weight.grad
llama.zero_grad()
mpu = UlyssesSPAttentionHF.register_with_transformers(llama, "sdpa", sequence_parallel_size=2, micro_batch_size=2)
for case, (model, inputs) in CASES.items():
    own = {
        name: value.chunk(2, 1)[dist.get_rank()].contiguous() for name, value in {"input_ids": TOKENS, **inputs}.items()
    }
    logits = last_logits(model, own).contiguous()
    dist.broadcast(logits, 1)
    show(case, f"the last position's logits are off by {distance(logits, expected[case]):.2g}")

engine, *_ = deepspeed.initialize(
    model=llama,
    optimizer=torch.optim.SGD(llama.parameters(), lr=0),
    config={"train_micro_batch_size_per_gpu": 2, "sequence_parallel_size": 2},
    mpu=mpu,
)
shifted = torch.nn.functional.pad(TOKENS[:, 1:], (0, 1), value=-100)
tokens, own_positions, labels = (
    each.chunk(2, 1)[dist.get_rank()].contiguous() for each in (TOKENS, positions, shifted)
)
own_loss = engine(
    input_ids=tokens, position_ids=own_positions, labels=labels, shift_labels=labels, use_cache=False
).loss
share = own_loss * (labels != -100).sum() / (shifted != -100).sum()
engine.backward(sum(all_gather(share)))
ratio = llama.lm_head.weight.grad.norm() / whole_gradient.norm()
show("a loss joined by a differentiable all-gather", f"the gradient is {ratio:.3g} times one device's")
