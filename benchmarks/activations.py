"""Prints the most memory that one training step adds to any rank. benchmarks/axes.py runs it under torchrun.

Arguments: the layout, the config as JSON, the rows and their length.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import parallelx


def status(key: str) -> int:
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def batch(length: int) -> dict:
    tokens = torch.randint(config.vocab_size, (int(sys.argv[3]), length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens}


config = AutoConfig.for_model(**json.loads(sys.argv[2]))
model = parallelx.parallelize(AutoModelForCausalLM.from_config(config), sys.argv[1], batch(16), device="cpu")
model.step(batch(16))
model.zero_grad()
ctypes.CDLL(None).malloc_trim(0)
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
model.step(batch(int(sys.argv[4])))
added = torch.tensor(status("VmHWM") - before)
if dist.is_initialized():
    dist.all_reduce(added, dist.ReduceOp.MAX)
if model.mesh.world.rank == 0:
    print("bytes", int(added))
