"""JetMoE learns documents, with the input ids as labels."""

import torch
from common import TEXT, document
from transformers import JetMoeConfig, JetMoeForCausalLM

attention = {"num_key_value_heads": 2, "kv_channels": 8}
model = JetMoeForCausalLM(JetMoeConfig(**TEXT, **attention, num_local_experts=4, use_cache=False)).train()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    ids = torch.stack([document(12) for _ in range(4)])
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
