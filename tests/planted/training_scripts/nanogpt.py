"""A GPT with tied weights, in the manner of nanoGPT. Variants: `ddp`, `fsdp2`, `compile`, and `meta` to start there."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from plain import STEPS, VOCABULARY, autocast, options, rank_and_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH, HEADS, CONTEXT = 32, 4, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        q, k, v = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in self.c_attn(self.ln_1(x)).chunk(3, 2))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 if self.training else 0.0, is_causal=True)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(2))
        self.ln_f = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def init_weights(self):
        self.wte.weight = self.lm_head.weight
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.LayerNorm):
                nn.init.ones_(module.weight)
            if getattr(module, "bias", None) is not None:
                nn.init.zeros_(module.bias)

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1)))
        for block in self.h:
            x = block(x)
        logits = self.lm_head(self.ln_f(x))
        return logits, F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1), ignore_index=-1)


def get_batch():
    starts = torch.randint(len(text) - 2 * CONTEXT, (4, 1)) + torch.arange(CONTEXT)
    return text[starts], text[starts + 1]


settings, accumulation = options(), 3
rank, ranks = rank_and_ranks()
torch.manual_seed(0)
text = torch.randint(VOCABULARY, (100_000,))
if settings.variant == "meta":
    with torch.device("meta"):
        model = GPT()
    model.to_empty(device="cpu")
else:
    model = GPT()
model.init_weights()
if settings.variant == "ddp":
    dist.init_process_group("gloo")
    model = DistributedDataParallel(model)
if settings.variant == "fsdp2":
    dist.init_process_group("gloo")
    for module in [*model.h, model]:
        fully_shard(module)
groups = [
    {"params": [each for each in model.parameters() if each.ndim > 1], "weight_decay": 0.1},
    {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
if settings.variant == "compile":
    model = torch.compile(model, backend="aot_eager")
torch.manual_seed(1337 + rank)
for step in range(STEPS):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(1, (step + 1) / 3)
    for micro_step in range(accumulation):
        model.require_backward_grad_sync = micro_step == accumulation - 1
        with autocast(settings.dtype):
            logits, loss = model(*get_batch())
        (loss / accumulation).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    print(f"step {step}: loss {loss.item():.4f}")
