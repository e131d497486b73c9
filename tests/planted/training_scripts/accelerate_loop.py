"""A loop under accelerate, with accumulation."""

import torch
from accelerate import Accelerator
from common import collate, options, rows, small_model, steps_of, targets
from torch.utils.data import DataLoader

accumulation, precision = 3, "bf16" if options().dtype == torch.bfloat16 else "no"
accelerator = Accelerator(gradient_accumulation_steps=accumulation, mixed_precision=precision, cpu=True)
model = small_model().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer = accelerator.prepare(model, optimizer)
batches = accelerator.prepare(DataLoader(rows(), 2, collate_fn=collate))
for micro_batches in steps_of(batches, accumulation):
    total = accelerator.reduce(sum(map(targets, micro_batches)), "sum")
    for batch in micro_batches:
        with accelerator.accumulate(model):
            loss = model(**batch).loss * accelerator.num_processes * accumulation * targets(batch) / total
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
accelerator.save_state("checkpoints")
