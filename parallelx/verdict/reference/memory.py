"""How much memory the plain model needs, whole or with one block's weights at a time."""

from collections.abc import Mapping
from typing import Any

import torch

from parallelx.utils.memory import free_bytes
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.reference import dtype_name, wider_than
from parallelx.verdict.reference.row_parts import count_rows
from parallelx.verdict.reference.streaming import block_members

# Copies of the weights: in training two models with their gradients, the first weights and the rebuilt ones.
_WHOLE_TRAINING, _WHOLE_INFERENCE = 6.0, 1.2
# A weight is read in float32 before it is cast; in training, a tied one has two gradients and their sum, and
# the weights of a later step are rebuilt beside it.
_STREAMED_TRAINING, _STREAMED_INFERENCE = 5.5, 1.6
# Values for each token and unit of width that a block holds at once, or keeps for the backward.
_BLOCK_INFERENCE, _BLOCK_TRAINING = 12, 30


class ReferenceSize:
    """An estimate for a model, whose weights are not read, on batches like `example`."""

    def __init__(self, meta_model: Any, example: Mapping[str, Any], *, trains: bool = True) -> None:
        config, members = meta_model.config.get_text_config(), block_members(meta_model)
        sizes = {home: sum(meta_model.get_parameter(name).numel() for name in names) for home, names in members.items()}
        self._parameters = sum(sizes.values())
        self._held_at_once = sizes.pop("") + max(sizes.values(), default=0)
        self._blocks = max(1, len(sizes))
        self._width, self._vocabulary = getattr(config, "hidden_size", 0), getattr(config, "vocab_size", 0)
        self._rows = count_rows(example) if example else 0
        self._length = 1 if example.get("input_ids") is None else example["input_ids"].shape[-1]
        self._trains = trains

    def needed(self, dtype: torch.dtype, *, streamed: bool = False, rows: int | None = None) -> float:
        """Bytes for the weights and for the activations of `rows` rows, or of the whole batch."""
        if self._trains:
            copies = _STREAMED_TRAINING if streamed else _WHOLE_TRAINING
            per_token = _BLOCK_TRAINING * self._width * (1 if streamed else self._blocks) + 4 * self._vocabulary
        else:
            copies = _STREAMED_INFERENCE if streamed else _WHOLE_INFERENCE
            per_token = _BLOCK_INFERENCE * self._width + self._vocabulary
        weights = copies * (self._held_at_once if streamed else self._parameters)
        return dtype.itemsize * (weights + (rows or self._rows) * self._length * per_token)

    def budget(self, device: torch.device, dtype: torch.dtype) -> ReferenceBudget:
        """For a script whose ranks compute in `dtype`. Its loss may be anything, so its batch stays whole."""
        widest = wider_than(dtype)
        return ReferenceBudget(device.type, dtype_name(widest), self.needed(widest) > free_bytes(device.type))
