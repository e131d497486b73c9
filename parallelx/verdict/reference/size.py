"""Estimates the plain model's memory for each way of running it. No weight is read."""

from collections.abc import Mapping
from typing import Any

import torch

from parallelx.data.batch import batch_rows
from parallelx.models.structure import text_config_of
from parallelx.utils.gpu import is_gpu
from parallelx.utils.memory import free_bytes
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.reference import dtype_name, wider_than
from parallelx.verdict.reference.streaming import block_members

# Copies of a weight, in the widest dtype. One that trains is in two models with its gradients, and is kept as it was at
# first and as it is rebuilt. A frozen one is only in the two models.
_TRAINED, _FROZEN, _INFERENCE = 6.0, 1.5, 1.2
# A weight is read in float32 before it is cast. If it trains, a tied one has two gradients and their sum, and
# the weights of a later step are rebuilt beside it.
_STREAMED_TRAINED, _STREAMED = 5.5, 1.6
# Values for each token and unit of width that a block holds at once in inference.
_BLOCK_INFERENCE = 12
# What a block keeps for the backward: for each unit of its width, and for each of its MLP's inner width.
_SAVED_BY_WIDTH, _SAVED_BY_INNER_WIDTH = 10, 4
# The two replays each keep a block's output and its gradient. What they keep of the modules inside it, at a row's
# sampled positions, is as much as of this many tokens more.
_KEPT, _SAMPLED_TOKENS = 3, 400


class ReferenceSize:
    """For batches like `example`."""

    def __init__(self, meta_model: Any, example: Mapping[str, Any], *, trains: bool = True) -> None:
        config, members = text_config_of(meta_model), block_members(meta_model)
        parameters = dict(meta_model.named_parameters())

        def copies(names: Any, trained: float, other: float) -> float:
            each = (parameters[name] for name in names)
            return sum(weight.numel() * (trained if trains and weight.requires_grad else other) for weight in each)

        streamed = {home: copies(names, _STREAMED_TRAINED, _STREAMED) for home, names in members.items()}
        self._streamed = streamed.pop("") + max(streamed.values(), default=0)
        self._whole = copies(parameters, _TRAINED, _FROZEN if trains else _INFERENCE)
        # Those of the truth and of the noise.
        self._gradients = copies(parameters, 2, 0)
        self._blocks = max(1, len(streamed))
        self._width, self._vocabulary = getattr(config, "hidden_size", 0), getattr(config, "vocab_size", 0)
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 5 * self._width
        experts = top_k if isinstance(top_k := getattr(config, "num_experts_per_tok", 1), int) else 1
        self._saved = _SAVED_BY_WIDTH * self._width + _SAVED_BY_INNER_WIDTH * inner * experts
        self._heads = heads if isinstance(heads := getattr(config, "num_attention_heads", 0), int) else 0
        self._rows = batch_rows(example)
        self._length = 1 if example.get("input_ids") is None else example["input_ids"].shape[-1]
        self._trains = trains

    def budget(
        self,
        device: str,
        dtype: torch.dtype,
        *,
        streamed: bool = False,
        rows: int | None = None,
        limit: float | None = None,
    ) -> ReferenceBudget:
        """What it takes to run `rows` rows at once, or the whole batch, with `dtype` as the widest."""
        tokens, spooled, kept = (rows or self._rows) * self._length, 0.0, 0.0
        # A GPU has no fused attention in float64, so it holds every score, before the softmax and after it.
        scores = 2 * self._heads * self._length if dtype == torch.float64 and is_gpu(device) else 0
        if self._trains:
            saved = (self._saved + scores) * tokens
            activations = saved * (1 if streamed else self._blocks) + 4 * self._vocabulary * tokens
            spooled = saved * self._blocks + self._gradients if streamed else 0.0
            kept = _KEPT * self._width * self._blocks * self._rows * (self._length + _SAMPLED_TOKENS)
        else:
            activations = (_BLOCK_INFERENCE * self._width + scores + self._vocabulary) * tokens
        needed = (self._streamed if streamed else self._whole) + activations
        needed, spooled, kept = (dtype.itemsize * values for values in (needed, spooled, kept))
        return ReferenceBudget(device, dtype_name(dtype), streamed, rows, needed, spooled, kept, limit)

    def budgets_for_script(self, device: torch.device, dtype: torch.dtype) -> list[ReferenceBudget]:
        """The ways to try for ranks that compute in `dtype`. The loss may be anything, so the batch stays whole."""
        whole, streamed = (self.budget(device.type, wider_than(dtype), streamed=each) for each in (False, True))
        return [whole, streamed] if whole.fits({device.type: free_bytes(device.type)}) else [streamed]
