"""`parallelize` with the layout that the variant names."""

import torch
from common import collate, loader, options, rows, small_model

import parallelx

settings = options()
autocast = None if settings.dtype == torch.float32 else settings.dtype
model = parallelx.parallelize(small_model().train(), settings.variant, collate(rows(2)), batches="local")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for batch in loader(model.data_rank, model.data_size):
    model.step(batch, accumulate=2, autocast=autocast)
    model.clip_grad_norm_(1.0)
    optimizer.step()
