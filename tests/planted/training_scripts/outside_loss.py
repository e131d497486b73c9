"""DDP with accumulation over rows of unequal length, and the loss that the variant names, computed in the loop."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from plain import STEPS, VOCABULARY, LanguageModel, autocast, options, padded_rows
from torch.nn.parallel import DistributedDataParallel

settings, accumulation = options(), 3
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model, teacher = DistributedDataParallel(LanguageModel()), LanguageModel(48).eval()
class_weights = torch.linspace(0.2, 3, VOCABULARY) if settings.variant == "weighted" else None


def count(labels):
    """What the mean loss over these labels is divided by."""
    targets = labels[labels != -100]
    return torch.tensor(float(len(targets))) if class_weights is None else class_weights[targets].sum()


def mean_loss(tokens, labels):
    logits, labels = model(tokens).flatten(0, 1).float(), labels.flatten()
    if settings.variant == "chunks":
        chunks = zip(logits.split(16), labels.split(16), strict=True)
        return sum(F.cross_entropy(*chunk, reduction="sum") for chunk in chunks) / count(labels)
    smoothing = 0.1 if settings.variant == "smoothed" else 0.0
    loss = F.cross_entropy(logits, labels, class_weights, label_smoothing=smoothing)
    is_target = labels != -100
    if settings.variant == "z-loss":
        loss = loss + 1e-3 * logits[is_target].logsumexp(-1).square().mean()
    if settings.variant == "penalty":
        loss = loss + 1e-4 * sum(each.square().sum() for each in model.parameters())
    if settings.variant == "teacher":
        temperature = 2.0
        with torch.no_grad():
            wanted = (teacher(tokens).flatten(0, 1)[is_target].float() / temperature).softmax(-1)
        predicted = (logits[is_target] / temperature).log_softmax(-1)
        loss = 0.5 * loss + 0.5 * temperature**2 * F.kl_div(predicted, wanted, reduction="batchmean")
    return loss


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(1 + rank)
for _ in range(STEPS):
    micro_batches = [padded_rows(2) for _ in range(accumulation)]
    total = sum(count(labels) for _, labels in micro_batches)
    dist.all_reduce(total)
    for tokens, labels in micro_batches:
        with autocast(settings.dtype):
            if settings.variant == "summed":
                loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
            else:
                loss = mean_loss(tokens, labels) * ranks * count(labels) / total
        loss.backward()
    if settings.variant == "summed":
        for parameter in model.parameters():
            parameter.grad.div_(total / ranks)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
