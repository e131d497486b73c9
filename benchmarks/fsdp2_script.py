"""A user's own script for `parallelx check`: a Llama in bfloat16 under FSDP2, on the GPUs if there are any.

It knows nothing of parallelx. Start it with torchrun.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

TINY = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 128}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true", help="in place of Llama-7B's widths")
options = parser.parse_args()

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
module = torch.get_device_module(device)
module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())
dist.init_process_group(dist.get_default_backend_for_device(device))

torch.manual_seed(0)
config = LlamaConfig(num_hidden_layers=2, use_cache=False, **TINY if options.tiny else {})
with device:
    model = LlamaForCausalLM(config)
for part in [*model.model.layers, model]:
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

torch.manual_seed(1 + dist.get_rank())
for _ in range(10):
    tokens = torch.randint(config.vocab_size, (2, 32 if options.tiny else 512)).to(device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
