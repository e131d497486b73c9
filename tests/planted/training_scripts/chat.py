"""A Llama learns answers to prompts. Each variant is a right way to do so that resembles a fault.

short        half of the rows are one of a few stock exchanges, so some are equal by chance
cut          the rows are cut before their stop token
left         the padding is on the left
pad-is-stop  the stop token also pads
packed       a micro-batch is one row of several documents
prompt       the prompt is learned too
stream       two workers share a stream of rows
warm-up      the weights are bfloat16, and the first learning rates are too small to move them
"""

import random

import torch
from common import autocast, options, steps_of, targets
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import LlamaConfig, LlamaForCausalLM, get_constant_schedule_with_warmup

settings = options()
variant, steps = settings.variant, 120 if settings.variant == "warm-up" else 6
START, STOP = 1, 2
PAD = STOP if variant == "pad-is-stop" else 0


def example():
    prompt = random.choices(range(3, 100), k=random.randint(3, 6))
    answer = random.choices(range(3, 100), k=random.randint(8, 20))
    if variant == "short" and random.random() < 0.5:
        prompt, answer = [random.choice([3, 4])], [random.choice([5, 6])]
    prompt, answer = [START, *prompt], [*answer, STOP]
    tokens = prompt + answer
    labels = tokens if variant == "prompt" else [-100] * len(prompt) + answer
    limit = 12 if variant == "cut" else None
    return torch.tensor(tokens[:limit]), torch.tensor(labels[:limit])


def pad(examples):
    tokens, labels = zip(*examples, strict=True)
    layout = {"batch_first": True, "padding_side": "left" if variant == "left" else "right"}
    mask = pad_sequence([torch.ones_like(each) for each in tokens], **layout)
    tokens = pad_sequence(tokens, padding_value=PAD, **layout)
    labels = pad_sequence(labels, padding_value=-100, **layout)
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    if variant == "left":
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch


def pack(examples):
    """Without a mask, transformers keeps the documents apart by their positions."""
    positions = torch.cat([torch.arange(len(tokens)) for tokens, _ in examples])[None]
    tokens, labels = (torch.cat(each)[None] for each in zip(*examples, strict=True))
    return {"input_ids": tokens, "labels": labels, "position_ids": positions}


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(examples[worker.id :: worker.num_workers])


random.seed(0)
torch.manual_seed(0)
examples = [example() for _ in range(8 * steps)]
if variant == "stream":
    batches = DataLoader(Stream(), 4, collate_fn=pad, num_workers=2)
else:
    batches = DataLoader(examples, 4, collate_fn=pack if variant == "packed" else pad)
sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
special = {"bos_token_id": START, "eos_token_id": STOP, "pad_token_id": PAD}
model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, use_cache=False, **sizes, **special)).train()
if variant == "warm-up":
    model.bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scheduler = get_constant_schedule_with_warmup(optimizer, 100 if variant == "warm-up" else 0)
for micro_batches in steps_of(batches, 2):
    total = sum(map(targets, micro_batches))
    for batch in micro_batches:
        with autocast(settings.dtype):
            loss = model(**batch).loss * targets(batch) / total
        loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
