"""Packs a stage's transcript into one vector, which is what pipeline engines send forward and differentiate."""

import functools
from typing import Any

import torch

from parallelx.parallel.comm import serialize
from parallelx.parallel.pipeline.stage import Transcript


def buffer_for(descriptions: list[Any]) -> tuple[int, torch.dtype]:
    """The length and dtype of a vector that holds any of these transcripts exactly, and a flag for each tensor."""
    specs = [serialize.sent_specs(description) for description in descriptions]
    dtypes = {_carrying(spec.dtype) for each in specs for spec in each}
    size = max(sum(_length(spec) + 1 for spec in each) for each in specs)
    # A stage of vision layers has nothing to send for rows without images.
    return max(1, size), functools.reduce(torch.promote_types, dtypes or [torch.float32])


def pack(
    sent: list[torch.Tensor], size: int, dtype: torch.dtype, device: torch.device, *, flagged: bool = False
) -> torch.Tensor:
    """Flatten the tensors into one zero-padded vector of `size` elements.

    With `flagged`, a tensor that the later stages did not use gets no gradient, and not one of zeros.

    Parameters that only it depends on are then not decayed, as on one device. Reading the flags waits for the device.
    """
    real = (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in sent)
    flat = [tensor.reshape(-1).to(dtype) for tensor in real]
    padding = torch.zeros(size - sum(map(len, flat)), dtype=dtype, device=device)
    buffer = _FlaggedJoin.apply(*flat, padding) if flagged else torch.cat([*flat, padding])
    # A stage whose parameters are all frozen must still take part in the backward.
    return buffer if buffer.requires_grad else buffer.requires_grad_()


def unpack(description: Any, buffer: torch.Tensor, *, flagged: bool = False) -> Transcript:
    """The inverse of `pack`: rebuild the transcript that `description` describes."""
    sizes = [_length(spec) for spec in serialize.sent_specs(description)]
    sizes.append(len(buffer) - sum(sizes))
    parts = iter(_FlaggedSplit.apply(buffer, sizes) if flagged else buffer.split(sizes))
    return serialize.restore(description, lambda spec: _restored(next(parts), spec))


def _carrying(dtype: torch.dtype) -> torch.dtype:
    """A floating-point dtype that holds the values of `dtype` exactly."""
    return dtype.to_real() if dtype.is_floating_point or dtype.is_complex else torch.float64


def _length(spec: serialize.TensorSpec) -> int:
    return spec.shape.numel() * (2 if spec.dtype.is_complex else 1)


def _restored(flat: torch.Tensor, spec: serialize.TensorSpec) -> torch.Tensor:
    if spec.dtype.is_complex:
        flat = torch.complex(flat[::2], flat[1::2])
    return flat.view(spec.shape).to(spec.dtype)


class _FlaggedSplit(torch.autograd.Function):
    """Splits the vector. Its gradient has a flag for each tensor that got one, at the start of the padding."""

    @staticmethod
    def forward(ctx: Any, buffer: torch.Tensor, sizes: list[int]) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.sizes, ctx.like = sizes, buffer.new_empty(0)
        return buffer.split(sizes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor, None]:
        whole = ctx.like.new_zeros(sum(ctx.sizes))
        *parts, flags = whole.split(ctx.sizes)
        for index, (part, gradient) in enumerate(zip(parts, gradients, strict=False)):
            if gradient is not None:
                part.copy_(gradient)
                flags[index] = 1
        return whole, None


class _FlaggedJoin(torch.autograd.Function):
    """Concatenates the tensors. Backward, only those that `_FlaggedSplit` flagged get a gradient."""

    @staticmethod
    def forward(ctx: Any, *parts: torch.Tensor) -> torch.Tensor:
        ctx.sizes = [len(part) for part in parts]
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *parts, flags = gradient.split(ctx.sizes)
        return *(part if flag else None for part, flag in zip(parts, flags[: len(parts)].tolist(), strict=True)), None
