"""LoRA without a library. The variant `swapped` replaces the linear layers, and `patched` their forwards."""

import torch
import torch.nn.functional as F
from plain import STEPS, LanguageModel, autocast, options, padded_rows
from torch import nn


class LoRALinear(nn.Module):
    def __init__(self, base, rank=4, alpha=8):
        super().__init__()
        self.base, self.scale = base, alpha / rank
        self.a = nn.Parameter(torch.randn(rank, base.in_features) / rank)
        self.b = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T * self.scale


def patch(layer, rank=4):
    lora = nn.Sequential(nn.Linear(layer.in_features, rank, False), nn.Linear(rank, layer.out_features, False))
    nn.init.zeros_(lora[1].weight)
    original = layer.forward
    layer.lora = lora
    layer.forward = lambda x: original(x) + lora(x)


settings = options()
torch.manual_seed(0)
model = LanguageModel().requires_grad_(False)
for index in (0, 2):
    if settings.variant == "swapped":
        model.mlp[index] = LoRALinear(model.mlp[index])
    else:
        patch(model.mlp[index])
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-2)
for _ in range(STEPS):
    tokens, labels = padded_rows(4)
    with autocast(settings.dtype):
        loss = F.cross_entropy(model(tokens).transpose(1, 2), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
