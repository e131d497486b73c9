"""Estimates the plain model's memory for each way of running it. No weight is read."""

from collections.abc import Mapping
from typing import Any

import torch

from parallelx.utils.memory import free_bytes
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.reference import dtype_name, wider_than
from parallelx.verdict.reference.row_parts import count_rows
from parallelx.verdict.reference.streaming import block_members

# Copies of a weight, in the widest dtype. One that trains is in two models with its gradients, and is kept as it was at
# first and as it is rebuilt. A frozen one is only in the two models.
_TRAINED, _FROZEN, _INFERENCE = 6.0, 1.5, 1.2
# A weight is read in float32 before it is cast. If it trains, a tied one has two gradients and their sum, and
# the weights of a later step are rebuilt beside it.
_STREAMED_TRAINED, _STREAMED = 5.5, 1.6
# Values for each token and unit of width that a block holds at once, or keeps for the backward.
_BLOCK_INFERENCE, _BLOCK_TRAINING = 12, 30


class ReferenceSize:
    """For batches like `example`."""

    def __init__(self, meta_model: Any, example: Mapping[str, Any], *, trains: bool = True) -> None:
        config, members = meta_model.config.get_text_config(), block_members(meta_model)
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
        self._rows = count_rows(example) if example else 0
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
        tokens, spooled = (rows or self._rows) * self._length, 0.0
        if self._trains:
            saved = _BLOCK_TRAINING * self._width * tokens
            activations = saved * (1 if streamed else self._blocks) + 4 * self._vocabulary * tokens
            spooled = saved * self._blocks + self._gradients if streamed else 0.0
        else:
            activations = (_BLOCK_INFERENCE * self._width + self._vocabulary) * tokens
        needed = (self._streamed if streamed else self._whole) + activations
        size = dtype.itemsize
        return ReferenceBudget(device, dtype_name(dtype), streamed, rows, size * needed, size * spooled, limit)

    def budgets_for_script(self, device: torch.device, dtype: torch.dtype) -> list[ReferenceBudget]:
        """The ways to try for ranks that compute in `dtype`. The loss may be anything, so the batch stays whole."""
        whole, streamed = (self.budget(device.type, wider_than(dtype), streamed=each) for each in (False, True))
        return [whole, streamed] if whole.fits({device.type: free_bytes(device.type)}) else [streamed]
