"""Compares the logits of a model under DeepSpeed's Ulysses on two ranks with those of the whole one.

torchrun --nproc-per-node=2 benchmarks/engine_faults/deepspeed_ulysses.py
"""

import collections

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from small import TOKENS, distance, show, small_model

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
UlyssesSPAttentionHF.register_with_transformers(llama, "sdpa", sequence_parallel_size=2, micro_batch_size=2)
for case, (model, inputs) in CASES.items():
    own = {
        name: value.chunk(2, 1)[dist.get_rank()].contiguous() for name, value in {"input_ids": TOKENS, **inputs}.items()
    }
    logits = last_logits(model, own).contiguous()
    dist.broadcast(logits, 1)
    show(case, f"the last position's logits are off by {distance(logits, expected[case]):.2g}")
