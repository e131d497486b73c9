"""BERT with a head outside it, which classifies. With the variant `simcse`, it matches two dropouts of each row."""

import torch
import torch.nn.functional as F
from common import autocast, collate, options, rows, small_model
from torch.utils.data import DataLoader
from transformers import BertModel

settings = options()
backbone = BertModel(small_model("bert").config, add_pooling_layer=False).train()
head = torch.nn.Linear(backbone.config.hidden_size, 32 if settings.variant == "simcse" else 3)
optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()], lr=1e-3)


def encode(tokens, mask):
    states = backbone(tokens, attention_mask=mask).last_hidden_state
    return head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


for batch in DataLoader(rows(36), 6, collate_fn=collate):
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    with autocast(settings.dtype):
        if settings.variant == "simcse":
            first, second = F.normalize(encode(tokens.repeat(2, 1), mask.repeat(2, 1))).chunk(2)
            loss = F.cross_entropy(first @ second.T / 0.2, torch.arange(len(tokens)))
        else:
            loss = F.cross_entropy(encode(tokens, mask), tokens[:, 0] % 3)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
