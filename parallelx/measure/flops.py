"""The two halves of model FLOP/s utilisation: what the model needs, and what a device can do."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from parallelx.measure.timing import time_once
from parallelx.parallel.comm.group import Group
from parallelx.products import MatmulKernels
from parallelx.utils import gpu


def training_flops(forward: Callable[[], object]) -> int:
    """The FLOP of one forward and backward, taking the backward as twice the forward.

    Recomputation is not the model's work, and is not counted.
    """
    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        forward()
    return 3 * counter.get_total_flops()


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])


def peak_flops(dtype: torch.dtype, world: Group, device: torch.device) -> float:
    """Measure one device's FLOP/s: the best of a few large matmuls by any kernel, with all ranks busy at once."""
    size = 256 if dtype.itemsize == 2 else 640
    if gpu.is_gpu(device):
        size = 8192
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    kernel = MatmulKernels(chooses=True).kernel_for(matrix, matrix.T)
    return 2 * size**3 / min(time_once(lambda: kernel(matrix, matrix.T), world, device) for _ in range(4))
