"""A cross-entropy for the truth, which float32's sum over a large vocabulary does not spoil.

transformers computes its loss in float32 whatever the model's dtype. There torch's `log_softmax` adds one term after
another, and loses the many that are tiny beside a confident prediction: up to 1e-4 of the gradient. If the truth shared
that error with the plain model, it would not count as noise, and a more exact loss would fail.
"""

import contextlib
from typing import Any
from unittest import mock

import torch
from torch import nn

_TORCH = nn.functional.cross_entropy


def exact_cross_entropy(*, enabled: bool = True) -> contextlib.AbstractContextManager:
    """While the block runs, `cross_entropy` in float32 sums pairwise, as `torch.sum` does."""
    return mock.patch.object(nn.functional, "cross_entropy", _summed_pairwise) if enabled else contextlib.nullcontext()


def _summed_pairwise(input: torch.Tensor, target: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    is_plain = input.dtype == torch.float32 and input.ndim > 1 and not target.is_floating_point()
    if not is_plain or args or options.get("label_smoothing"):
        return _TORCH(input, target, *args, **options)
    options.pop("label_smoothing", None)
    shifted = input - input.detach().amax(1, keepdim=True)
    return nn.functional.nll_loss(shifted - shifted.exp().sum(1, keepdim=True).log(), target, **options)
