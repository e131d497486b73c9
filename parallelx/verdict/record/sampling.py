"""Which values of a large step are recorded, so that its record stays small and still has every row and every block."""

import contextlib
import functools
import math
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.models.structure import ancestors, block_names, transformers_model
from parallelx.utils.hooks import WatchingHook

# Rooms are in hidden values: tokens times the model's width times its blocks. All the modules of a block together
# return 15 to 50 times as many.
ROOM_FOR_A_STEP, ROOM_FOR_A_CHECK = 2**20, 2**23
_ROOM_FOR_BLOCKS = 2**28
# What a call gets once the room is used up: tokens at which each module is kept, and hidden values of whole blocks.
_FEWEST_TOKENS, _LEAST_FOR_BLOCKS = 8, 2**24
_MOST_LOGITS = 2**20


@dataclass(frozen=True)
class Positions:
    """Some positions of rows that have `length`, the same in every row."""

    length: int
    kept: tuple[int, ...]

    def fits(self, tensor: torch.Tensor, rows: int) -> bool:
        """Whether the tensor runs along rows and positions, be they two dims or one."""
        return tensor.shape[:-1] == (rows * self.length,) or tensor.shape[:-1][:2] == (rows, self.length)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._by_rows(tensor).index_select(1, _index(self.kept, tensor.device))

    def put(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        self._by_rows(tensor).index_copy_(1, _index(self.kept, tensor.device), values.to(tensor))

    def _by_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.ndim > 2 else tensor.unflatten(0, (-1, self.length))


@functools.lru_cache(64)
def _index(kept: tuple[int, ...], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(kept, device=device)


@dataclass(frozen=True)
class CallSample:
    """What is kept of one call: its modules at `positions`, and at all positions every `stride`th block."""

    rows: int
    positions: Positions
    stride: int


class ModuleSampler:
    """Shares a rank's room among the calls of its model. The choice depends on shapes alone, so all ranks agree.

    The blocks' outputs are kept at all positions, where a fault at any one still shows. The far larger number of
    values inside the blocks are kept at a seeded sample of positions.
    """

    def __init__(self, model: nn.Module, room: int) -> None:
        self._blocks = {name: number for number, name in enumerate(block_names(model))}
        self._width = getattr(transformers_model(model).config.get_text_config(), "hidden_size", 0)
        self._rooms = room, _ROOM_FOR_BLOCKS
        self.refill()

    def refill(self) -> None:
        self._room, self._room_for_blocks = self._rooms

    def for_call(self, inputs: Mapping[str, Any], seed: str) -> CallSample | None:
        """None if the call is kept whole."""
        tokens = next((inputs[name] for name in ("input_ids", "inputs_embeds") if inputs.get(name) is not None), None)
        if tokens is None or tokens.ndim < 2 or not (per_position := len(tokens) * self._width * len(self._blocks)):
            return None
        rows, length = tokens.shape[:2]
        count = min(length, max(self._room // per_position, math.ceil(_FEWEST_TOKENS / rows)))
        stride = math.ceil(per_position * length / max(self._room_for_blocks, _LEAST_FOR_BLOCKS))
        self._room -= count * per_position
        self._room_for_blocks -= per_position * length // stride
        if count == length:
            return None
        kept = sorted(random.Random(seed).sample(range(length), count))
        return CallSample(rows, Positions(length, tuple(kept)), stride)

    def positions(self, sample: CallSample | None, module: str, output: torch.Tensor) -> Positions | None:
        """Those at which this output is kept, or None for all."""
        if sample is None or not sample.positions.fits(output, sample.rows):
            return None
        # An engine's wrapper holds a block under a private name.
        name = re.sub(r"(\._\w+)+$", "", module)
        if name in self._blocks:
            is_whole = (self._blocks[name] + 1) % sample.stride == 0
        else:
            is_whole = self._blocks.keys().isdisjoint(ancestors(name)) and output.shape[-1] <= self._width
        return None if is_whole else sample.positions


@dataclass(frozen=True)
class LogitSample:
    """Every `stride`th logit of each position, starting one token further at the next position.

    So a wrong position shows, and so does a token that is wrong everywhere.
    """

    vocabulary: int
    stride: int

    @classmethod
    def for_batch(cls, batch: Mapping[str, Any], config: Any) -> "LogitSample | None":
        """None if the logits are few enough to be kept whole."""
        vocabulary = getattr(config.get_text_config(), "vocab_size", 0)
        tokens = batch.get("labels" if config.is_encoder_decoder else "input_ids")
        if tokens is None or tokens.ndim != 2:
            return None
        stride = min(math.ceil(tokens.numel() * vocabulary / _MOST_LOGITS), tokens.shape[1] // 4)
        return cls(vocabulary, stride) if stride > 1 else None

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        """Any other output, and a sample that has been taken already, come back as they are."""
        if logits.ndim != 3 or logits.shape[-1] != self.vocabulary:
            return logits
        first = torch.arange(logits.shape[1], device=logits.device) % self.stride
        columns = (
            first[:, None] + torch.arange(0, self.vocabulary, self.stride, device=logits.device)
        ) % self.vocabulary
        return logits.gather(-1, columns.expand(len(logits), -1, -1))


def sampling_logits(model: nn.Module, sample: LogitSample | None) -> contextlib.AbstractContextManager:
    """A context in which the model returns only the sample of its logits, so that no rank gathers all of them."""

    def replace(taken: LogitSample, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if hasattr(output, "to_tuple") and isinstance(logits := output.get("logits"), torch.Tensor):
            output["logits"] = taken.of(logits)

    return model.register_forward_hook(WatchingHook(replace, sample)) if sample else contextlib.nullcontext()
