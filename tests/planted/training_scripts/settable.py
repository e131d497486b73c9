"""One loop with many settings, for comparing two runs. Every split draws the same 8 rows in a step."""

import json
import os
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from common import autocast, collate, rows, small_model, targets
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

DEFAULTS = {
    **{"accumulation": 1, "engine": "ddp", "dtype": "float32", "model": {}, "seed": 0, "wrapped": False},
    **{"loss": "model", "smoothing": 0.0, "packed": False, "first_row": 0, "longest": 99, "prompt": 0},
    **{"optimizer": "AdamW", "options": {}, "lr": 1e-3, "warmup": 2, "clip": 1.0, "frozen": None},
    **{"batch_norm": False, "own_dropout": 0.0, "masks": True, "nan_in": None},
    # With `save`, it stops after that step. `resume` lists what it loads.
    **{"save": None, "resume": [], "saved_dtype": "float32"},
}
settings = SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.network = inner

    def forward(self, **batch):
        return self.network(**batch)


class BatchNorm(torch.nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters, lr, sign=1.0):
        super().__init__(parameters, {"lr": lr})
        self.sign = sign

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each -= self.sign * group["lr"] * each.grad / each.grad.norm()


def batch_of(examples):
    batch = collate([{"input_ids": each["input_ids"][: settings.longest]} for each in examples])
    batch["labels"][:, : settings.prompt] = -100
    if not settings.packed:
        return batch
    is_real = batch["attention_mask"].bool()
    positions = (is_real.cumsum(1) - 1)[is_real]
    labels = batch["labels"][is_real].masked_fill(positions == 0, -100)
    packed = {"input_ids": batch["input_ids"][is_real], "labels": labels, "position_ids": positions}
    return {name: each[None] for name, each in packed.items()} | {"use_cache": False}


def loss_of(batch, examples):
    """This micro-batch's share of the step's loss."""
    total, share = targets(batch_of(examples)), len(batch["input_ids"]) / len(examples)
    if settings.loss in ("model", "mean of means", "summed late"):
        weights = {"model": targets(batch) / total, "mean of means": share, "summed late": targets(batch)}
        return model(**batch).loss * weights[settings.loss]
    labels = batch.pop("labels")[:, 1:]
    if not settings.masks:
        del batch["attention_mask"]
    logits = model(**batch).logits[:, :-1].float()
    losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none", label_smoothing=settings.smoothing)
    if settings.loss == "own":
        return losses.sum() / total
    # Neighbouring rows are a chosen and a rejected answer.
    scores = -losses.sum(1) + 4.85 * (labels != -100).sum(1)
    if settings.loss == "preference by the micro-batch's length":
        scores = scores * 32 / labels.shape[1]
    return -torch.nn.functional.logsigmoid(0.5 * (scores[::2] - scores[1::2])).mean() * share


if ranks > 1:
    dist.init_process_group("gloo")
inner = small_model(seed=settings.seed, **settings.model).train()
if settings.batch_norm:
    inner.model.norm = BatchNorm(inner.config.hidden_size)
if settings.own_dropout:
    inner.model.norm.register_forward_hook(lambda *given: torch.nn.functional.dropout(given[2], settings.own_dropout))
if settings.frozen:
    inner.get_submodule(settings.frozen).requires_grad_(False)
state = torch.load("state.pt") if settings.resume else {}
if "model" in settings.resume:
    inner.load_state_dict(state["model"])
model = Wrapper(inner) if settings.wrapped else inner
if ranks > 1:
    model = fully_shard(model) if settings.engine == "fsdp" else DistributedDataParallel(model)
kind = getattr(torch.optim, settings.optimizer, Normalised)
optimizer = kind(model.parameters(), settings.lr, **settings.options)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / settings.warmup, 1 - at / 20))
if "optimizer" in settings.resume:
    optimizer.load_state_dict(state["optimizer"])
if "scheduler" in settings.resume:
    scheduler.load_state_dict(state["scheduler"])
    optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0]
if "random" in settings.resume:
    torch.set_rng_state(state["random"])
data = rows()[settings.first_row :]
for step in range(state["step"] if "data" in settings.resume else 0, 16):
    examples = data[8 * step : 8 * step + 8]
    size = 8 // ranks // settings.accumulation
    for start in range(rank * size, 8, ranks * size):
        with autocast(getattr(torch, settings.dtype)):
            loss = loss_of(batch_of(examples[start : start + size]), examples)
        (loss * (torch.nan if step == settings.nan_in else ranks)).backward()
    if settings.loss == "summed late":
        torch._foreach_div_([each.grad for each in model.parameters()], float(targets(batch_of(examples))))
    if settings.clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step + 1 == settings.save:
        weights = {name: each.to(getattr(torch, settings.saved_dtype)) for name, each in inner.state_dict().items()}
        parts = {"model": weights, "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
        torch.save(parts | {"step": step + 1, "random": torch.get_rng_state()}, "state.pt")
        break
