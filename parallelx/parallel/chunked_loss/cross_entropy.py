"""The head's matmul and the cross-entropy in one, a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.parallel.comm.group import Group
from parallelx.parallel.matmul import MatmulKernels

# About this many logits at a time. On CPU they then stay in the heap, and need no fresh pages.
_CPU_ELEMENTS, _GPU_ELEMENTS = 6 * 2**20, 2**26
# Each chunk adds to the weight's whole gradient, which fewer rows would not repay.
_FEWEST_ROWS = 256
NO_TARGET = -1


@dataclass(frozen=True)
class HeadSpec:
    """What turns hidden states into this rank's shard of the logits, beside the weight and the bias."""

    # The dtype that the matmul is computed in.
    dtype: torch.dtype
    # Where this rank's shard of the vocabulary starts.
    first_token: int
    # The size of the widest shard. It sets the rows in a chunk, so that all ranks have the same chunks.
    widest: int
    # The ranks that have the other shards.
    peers: Group | None
    matmul: MatmulKernels
    # What the model does to each logit, such as a scale or a soft cap.
    transforms: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()
    # At most how many rows have a target, if the host knows.
    most_targets: int | None = None


def summed_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, head: HeadSpec
) -> torch.Tensor:
    """The sum over the rows of `hidden` that have a target. Its gradient for `hidden` is this shard's term."""
    if (kept := _rows_with_targets(targets, head.most_targets)) is not None:
        hidden, targets = hidden.index_select(0, kept), targets[kept]
    return _CrossEntropy.apply(hidden, weight, bias, targets, head, torch.is_grad_enabled(), False)


def cross_entropies(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor, head: HeadSpec
) -> torch.Tensor:
    """Like `summed_cross_entropy`, with a loss for each row. That of a row without a target is 0."""
    if (kept := _rows_with_targets(targets, head.most_targets)) is None:
        return _CrossEntropy.apply(hidden, weight, bias, targets, head, torch.is_grad_enabled(), True)
    rows = hidden.index_select(0, kept)
    losses = _CrossEntropy.apply(rows, weight, bias, targets[kept], head, torch.is_grad_enabled(), True)
    return losses.new_zeros(len(targets)).index_copy(0, kept, losses)


def _rows_with_targets(targets: torch.Tensor, most: int | None) -> torch.Tensor | None:
    """The rows to compute, or None for all. On a GPU the host would have to wait to learn how many they are."""
    has_target = targets != NO_TARGET
    if targets.is_cpu:
        return has_target.nonzero()[:, 0]
    if most is None:
        return None
    torch._assert_async(has_target.sum() <= most, "The model's loss has more targets than the batch has labels.")
    return has_target.byte().argsort(descending=True, stable=True)[:most]


def chunk_rows(tokens: int, *, is_cpu: bool) -> int:
    """The rows in a chunk, for a shard of the vocabulary that has so many `tokens`."""
    return max(_FEWEST_ROWS, (_CPU_ELEMENTS if is_cpu else _GPU_ELEMENTS) // tokens)


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients with the loss, while each chunk is at hand, and scales them in the backward.

    float16 has too little range for that, so there the backward computes the chunks again, with the loss scale known.
    So it does for a loss `by_row`, where each row has a scale of its own.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Any, weight: Any, bias: Any, targets: Any, head: HeadSpec, trains: bool, by_row: bool
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.head, ctx.is_late = head, by_row or head.dtype == torch.float16
        ctx.dtypes = [None if each is None else each.dtype for each in (hidden, weight, bias)]
        wanted = [each and trains and not ctx.is_late for each in ctx.needs_input_grad[:3]]
        losses, gradients = _in_chunks(hidden, weight, bias, targets, head, wanted)
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.is_late else gradients))
        return losses if by_row else losses.sum()

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if scale is None:
            return (None,) * 7
        if ctx.is_late:
            hidden, weight, bias, targets = ctx.saved_tensors
            _, gradients = _in_chunks(hidden, weight, bias, targets, ctx.head, ctx.needs_input_grad[:3], scale)
        else:
            gradients = [None if each is None else each.mul_(scale) for each in ctx.saved_tensors]
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return *(None if each is None else each.to(dtype) for each, dtype in pairs), None, None, None, None


def _in_chunks(
    hidden: Any, weight: Any, bias: Any, targets: torch.Tensor, head: HeadSpec, wanted: Any, scale: Any = None
) -> tuple[torch.Tensor, list[Any]]:
    """Each row's loss, and the `wanted` gradients of their sum, times `scale`, for `hidden`, `weight` and `bias`."""
    wide = torch.promote_types(head.dtype, torch.float32)
    given = (hidden, weight, bias)
    gradients = [
        each.new_zeros(each.shape, dtype=wide) if wants else None for each, wants in zip(given, wanted, strict=True)
    ]
    grad_hidden, grad_weight, grad_bias = gradients
    hidden, weight, bias = (None if each is None else each.detach().to(head.dtype) for each in given)
    step = chunk_rows(head.widest, is_cpu=hidden.is_cpu)
    losses = hidden.new_zeros(len(hidden), dtype=wide)
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            projected = head.matmul.multiply(hidden[rows], weight.T)
            if bias is not None:
                projected += bias
            own_scale = scale[rows, None] if scale is not None and scale.ndim else scale
            losses[rows], gradient = _chunk(projected, targets[rows], head, has_gradient=any(wanted), scale=own_scale)
            if grad_hidden is not None:
                grad_hidden[rows] = head.matmul.multiply(gradient, weight)
            if grad_weight is not None:
                head.matmul.add_to(grad_weight, gradient.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += gradient.sum(0, dtype=wide)
    return losses, gradients


def _chunk(projected: torch.Tensor, targets: torch.Tensor, head: HeadSpec, *, has_gradient: bool, scale: Any) -> Any:
    """The losses of some rows, and the gradient for their `projected`."""
    logits = projected.requires_grad_(has_gradient and bool(head.transforms))
    with torch.enable_grad():
        for transform in head.transforms:
            logits = transform(logits)
    values = logits.detach().to(torch.promote_types(logits.dtype, torch.float32))
    own = (targets - head.first_token)[:, None]
    is_own = (own >= 0) & (own < values.shape[1])
    has_target = (targets != NO_TARGET)[:, None]
    own = own.where(is_own, 0)
    picked = values.gather(1, own).where(is_own, 0)
    largest = values.amax(1, keepdim=True)
    # A shard may be masked out altogether.
    largest = largest.clamp(min=torch.finfo(largest.dtype).min)
    # A transform may have saved its output for the backward.
    exponentials = (values - largest if logits.requires_grad else values.sub_(largest)).exp_()
    sums = exponentials.sum(1, keepdim=True)
    factor = torch.ones_like(largest)
    if head.peers:
        all_largest, all_sums, all_picked = head.peers.all_gather(torch.stack([largest, sums, picked])).unbind(1)
        overall = all_largest.amax(0)
        factor = (largest - overall).exp()
        sums = (all_sums * (all_largest - overall).exp()).sum(0)
        largest, picked = overall, all_picked.sum(0)
    loss = (sums.log() - (picked - largest)).where(has_target, 0)[:, 0]
    if not has_gradient:
        return loss, None
    weights = has_target.to(sums.dtype) if scale is None else has_target * scale
    gradient = exponentials.mul_(weights * factor / sums).scatter_add_(1, own, -weights * is_own).to(logits.dtype)
    return loss, torch.autograd.grad(logits, projected, gradient)[0] if logits.requires_grad else gradient
