"""Compares a model that transformers has split over two ranks with the whole one.

torchrun --nproc-per-node=2 benchmarks/engine_faults/transformers_split.py gpt_neox:pp:forward llama:pp:save ...

A case is model_type:axis:task, and perhaps :vocabulary_size.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from small import TOKENS, distance, generated_logits, share_held, show, small_model
from transformers.distributed import DistributedConfig


def forward(split, whole, folder):
    inputs = {"decoder_input_ids": TOKENS} if whole.config.is_encoder_decoder else {}
    with torch.no_grad():
        return f"the logits are off by {distance(split(TOKENS, **inputs).logits, whole(TOKENS, **inputs).logits):.2g}"


def generate(split, whole, folder):
    return f"the second token's logits are off by {distance(generated_logits(split), generated_logits(whole)):.2g}"


def step(split, whole, folder):
    for model in (split, whole):
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
    return f"after one SGD step {forward(split, whole, folder)}"


def size(split, whole, folder):
    return share_held(split, whole)


def save(split, whole, folder):
    split.save_pretrained(f"{folder}/saved")
    dist.barrier()
    loaded, info = type(whole).from_pretrained(f"{folder}/saved", output_loading_info=True)
    wrong = [name for name, p in loaded.named_parameters() if not torch.equal(p, whole.get_parameter(name))]
    return f"{len(info['missing_keys'])} tensors are missing and {len(wrong)} differ"


TASKS = {task.__name__: task for task in (forward, generate, step, size, save)}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in sys.argv[1:]:
        model_type, axis, task, *vocabulary = case.split(":")
        with tempfile.TemporaryDirectory() as own:
            folders = [own]
            dist.broadcast_object_list(folders)
            whole = small_model(model_type, *map(int, vocabulary))
            whole.save_pretrained(folders[0])
            dist.barrier()
            split = type(whole).from_pretrained(folders[0], distributed_config=DistributedConfig(**{f"{axis}_size": 2}))
            show(case, TASKS[task](split, whole, folders[0]))
            dist.barrier()
    dist.destroy_process_group()
