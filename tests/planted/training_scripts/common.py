"""What the training scripts in this folder share: a small model, rows of unequal length, and their options."""

import argparse

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 127


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("variant", nargs="?", help="a ZeRO stage, a layout or the like")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--local_rank", type=int)
    return parser.parse_args()


def small_model(model_type="llama", seed=0, **settings):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "attention_dropout": 0.1}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=1, **sizes | settings)
    return AutoModelForCausalLM.from_config(config)


def rows(count=256):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, 33, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(2, VOCABULARY, (length,), generator=generator).tolist()} for length in lengths]


def collate(examples):
    tokens = pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def loader(rank=0, ranks=1, **settings):
    data = rows()
    return DataLoader(data, 2, sampler=DistributedSampler(data, ranks, rank), collate_fn=collate, **settings)


def steps_of(batches, accumulation):
    """The micro-batches of each optimizer step."""
    return zip(*[iter(batches)] * accumulation, strict=False)


def targets(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def targets_on_all_ranks(micro_batches, group=None):
    total = sum(map(targets, micro_batches))
    dist.all_reduce(total, group=group)
    return total


def autocast(dtype):
    return torch.autocast("cpu", dtype, enabled=dtype != torch.float32)
