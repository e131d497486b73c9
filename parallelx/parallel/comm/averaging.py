"""Averages many tensors over a group in few collectives."""

import torch

from parallelx.parallel.comm.group import Group

# As in DDP: large enough to fill a link, and small enough for the first to start early.
BUCKET_BYTES = 25 * 2**20


def in_buckets(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Buckets of one dtype and at most BUCKET_BYTES, in the order in which they fill. A larger tensor is alone."""
    filling: dict[torch.dtype, list[torch.Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    full = []
    for tensor in tensors:
        if tensor.dtype in filling and sizes[tensor.dtype] + tensor.nbytes > BUCKET_BYTES:
            full.append(filling.pop(tensor.dtype))
            del sizes[tensor.dtype]
        filling.setdefault(tensor.dtype, []).append(tensor)
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
    return [*full, *filling.values()]


class Average:
    """Averages a bucket over a group, asynchronously under NCCL. The bucket's tensors are overwritten."""

    def __init__(self, bucket: list[torch.Tensor], group: Group) -> None:
        self._shapes = [tensor.shape for tensor in bucket]
        self._dtype = bucket[0].dtype
        flat = bucket[0].contiguous().view(-1) if len(bucket) == 1 else torch.cat([each.reshape(-1) for each in bucket])
        # NCCL and gloo round a 16-bit sum again for each further rank.
        self._flat = flat.to(torch.promote_types(self._dtype, torch.float32)) if group.size > 2 else flat
        self._wait = group.start_all_reduce(self._flat.div_(group.size))

    def result(self) -> list[torch.Tensor]:
        self._wait()
        parts = self._flat.to(self._dtype).split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
