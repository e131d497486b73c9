"""One rank's part of a tensor that FSDP may have sharded."""

import collections

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.parallel.comm.group import Group


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that this rank stores, sharing its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def unshard(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    sizes = [stop - start for start, stop in _shard_spans(len(tensor), group.size)]
    return torch.cat(group.gather_uneven(local(tensor), 0, sizes))


def _shard_spans(size: int, ranks: int) -> list[tuple[int, int]]:
    """Each rank's rows. FSDP cuts as torch.chunk does, so the last shards may be short or empty."""
    each = -(-size // ranks)
    return [(min(rank * each, size), min(rank * each + each, size)) for rank in range(ranks)]


def scale_gradients(model: nn.Module, factor: torch.Tensor | float) -> None:
    by_dtype = collections.defaultdict(list)
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_dtype[parameter.grad.dtype].append(local(parameter.grad))
    for dtype, gradients in by_dtype.items():
        widened = torch.promote_types(dtype, torch.float32)
        torch._foreach_mul_(gradients, torch.as_tensor(factor, dtype=widened, device=gradients[0].device))
