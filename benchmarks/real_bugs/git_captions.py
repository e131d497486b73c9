"""GIT learns captions, with the input ids as labels."""

import torch
from common import TEXT, VISION, document
from transformers import GitConfig, GitForCausalLM

model = GitForCausalLM(GitConfig(vision_config=VISION, **TEXT, use_cache=False)).train()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    ids, images = torch.stack([document(12) for _ in range(4)]), torch.randn(4, 3, 8, 8)
    model(input_ids=ids, attention_mask=torch.ones_like(ids), pixel_values=images, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
