"""A Llama with a fused RMS norm, which is put on the `class`, on each `instance`, or in a `subclass`."""

import types

import torch
from common import autocast, collate, options, rows, small_model
from torch.utils.data import DataLoader
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, scale)
        return weight * (x * scale)

    @staticmethod
    def backward(ctx, gradient):
        x, weight, scale = ctx.saved_tensors
        normed, inner = x * scale, gradient * weight
        inner = inner - normed * (inner * normed).mean(-1, keepdim=True)
        return inner * scale, (gradient * normed).flatten(0, -2).sum(0), None


def fused_forward(self, hidden_states):
    return FusedNorm.apply(hidden_states, self.weight, self.variance_epsilon)


class FusedRMSNorm(LlamaRMSNorm):
    forward = fused_forward


settings = options()
if settings.variant == "class":
    LlamaRMSNorm.forward = fused_forward
model = small_model().train()
for name, module in list(model.named_modules()):
    if isinstance(module, LlamaRMSNorm) and settings.variant == "instance":
        module.forward = types.MethodType(fused_forward, module)
    if isinstance(module, LlamaRMSNorm) and settings.variant == "subclass":
        fused = FusedRMSNorm(len(module.weight), module.variance_epsilon)
        fused.load_state_dict(module.state_dict())
        model.set_submodule(name, fused)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for batch in DataLoader(rows(24), 4, collate_fn=collate):
    with autocast(settings.dtype):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
