"""The optimizer of a job's ranks, whatever the backend. The reference builds torch's on its own."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer


def build_optimizer(
    parameters: Iterable[torch.Tensor], settings: dict[str, Any], *, shard_over: dist.ProcessGroup | None = None
) -> torch.optim.Optimizer:
    """Fused AdamW. With `shard_over`, each of those ranks keeps a part of the state, which is ZeRO 1."""
    # One fused call cannot mix meshes, or DTensors with plain tensors, so each kind has its own group.
    by_mesh = collections.defaultdict(list)
    for parameter in parameters:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    groups = [{"params": group} for group in by_mesh.values()]
    if shard_over is not None:
        return ZeroRedundancyOptimizer(groups, torch.optim.AdamW, shard_over, **settings, fused=True)
    return torch.optim.AdamW(groups, **settings, fused=True)


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer whose state this rank holds."""
    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
