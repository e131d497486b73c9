"""A transcript as one vector, which is what pipeline engines send forward and differentiate."""

import functools
from typing import Any

import torch

from parallelx.parallel.comm import serialize
from parallelx.parallel.pipeline.stage import Transcript


def fitting(descriptions: list[Any]) -> tuple[int, torch.dtype]:
    """The length and dtype of a vector that holds any of these transcripts exactly."""
    blanks = [serialize.sent_blanks(description) for description in descriptions]
    dtypes = {blank.dtype if blank.dtype.is_floating_point else torch.float64 for each in blanks for blank in each}
    size = max(sum(blank.shape.numel() for blank in each) for each in blanks)
    # A stage of vision layers has nothing to send for rows without images.
    return max(1, size), functools.reduce(torch.promote_types, dtypes or [torch.float32])


def pack(sent: list[torch.Tensor], size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    flat = [tensor.reshape(-1).to(dtype) for tensor in sent]
    wire = torch.cat([*flat, torch.zeros(size - sum(map(len, flat)), dtype=dtype, device=device)])
    # A stage whose parameters are all frozen must still take part in the backward.
    return wire if wire.requires_grad else wire.requires_grad_()


def unpack(description: Any, wire: torch.Tensor) -> Transcript:
    sizes = [blank.shape.numel() for blank in serialize.sent_blanks(description)]
    pieces = iter(wire.split([*sizes, len(wire) - sum(sizes)]))
    return serialize.restore(description, lambda blank: next(pieces).view(blank.shape).to(blank.dtype))
