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
from torch.nn.functional import pad

from parallelx.models.structure import ancestors, block_names, join, text_config_of
from parallelx.utils.hooks import WatchingHook
from parallelx.verdict.record.tensor_file import random_signs

# Rooms are in hidden values: tokens times the model's width times its blocks. All the modules of a block together
# return 15 to 50 times as many.
ROOM_FOR_A_STEP, ROOM_FOR_A_CHECK = 2**20, 2**23
_ROOM_FOR_BLOCKS = 2**28
# What a call gets once the room is used up: tokens at which each module is kept, and hidden values of whole blocks.
_FEWEST_TOKENS, _LEAST_FOR_BLOCKS = 8, 2**24
_MOST_LOGITS, _FEWEST_SUMS = 2**20, 128
# A head may rule a token out with a huge logit, which would drown the others in its sum.
_RULED_OUT, _IN_ITS_PLACE = 5e3, 30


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
    # Whether the blocks' branches are kept at all positions too, before the residual dilutes a fault in them.
    has_branches: bool


class ModuleSampler:
    """Shares a rank's room among the calls of its model. The choice depends on shapes alone, so all ranks agree.

    The outputs of the blocks and of their branches, such as attention and MLP, are kept at all positions, where a fault
    at any one still shows. The far larger number of values inside those are kept at a seeded sample of positions.
    """

    def __init__(self, model: nn.Module, room: int) -> None:
        self._blocks = {name: number for number, name in enumerate(block_names(model))}
        self._branches = {
            join(block, name)
            for block in self._blocks
            for name, child in model.get_submodule(block).named_children()
            if any(child.children())
        }
        self._width = getattr(text_config_of(model), "hidden_size", 0)
        self._rooms = room, _ROOM_FOR_BLOCKS
        self.refill()

    def refill(self) -> None:
        self._room, self._room_for_blocks = self._rooms

    def for_call(self, inputs: Mapping[str, Any], seed: str) -> CallSample | None:
        """None if the call is kept whole."""
        given = (inputs.get(name) for name in ("input_ids", "inputs_embeds"))
        tokens: Any = next((each for each in given if each is not None), None)
        if getattr(tokens, "ndim", 0) < 2 or not (per_position := len(tokens) * self._width * len(self._blocks)):
            return None
        rows, length = tokens.shape[:2]
        count = min(length, max(self._room // per_position, math.ceil(_FEWEST_TOKENS / rows)))
        blocks, room = per_position * length, max(self._room_for_blocks, _LEAST_FOR_BLOCKS)
        with_branches = blocks + blocks * len(self._branches) // len(self._blocks)
        stride, has_branches = math.ceil(blocks / room), with_branches <= room
        self._room -= count * per_position
        self._room_for_blocks -= with_branches if has_branches else blocks // stride
        if count == length:
            return None
        kept = sorted(random.Random(seed).sample(range(length), count))
        return CallSample(rows, Positions(length, tuple(kept)), stride, has_branches)

    def positions(self, sample: CallSample | None, module: str, output: torch.Tensor) -> Positions | None:
        """Those at which this output is kept, or None for all."""
        if sample is None or not sample.positions.fits(output, sample.rows):
            return None
        # An engine's wrapper holds a block under a private name.
        name = re.sub(r"(\._\w+)+$", "", module)
        if name in self._blocks:
            is_whole = (self._blocks[name] + 1) % sample.stride == 0
        elif name in self._branches:
            is_whole = sample.has_branches
        else:
            is_whole = self._blocks.keys().isdisjoint(ancestors(name)) and output.shape[-1] <= self._width
        return None if is_whole else sample.positions


@dataclass(frozen=True)
class LogitSketch:
    """Each position's logits, summed `terms` at a time with random signs, so that any wrong one changes a sum."""

    vocabulary: int
    terms: int

    @classmethod
    def for_batch(cls, batch: Mapping[str, Any], config: Any) -> "LogitSketch | None":
        """None if the logits are few enough to be kept whole."""
        vocabulary = getattr(config.get_text_config(), "vocab_size", 0)
        tokens = batch.get("labels" if config.is_encoder_decoder else "input_ids")
        if tokens is None:
            return None
        terms = min(math.ceil(tokens.numel() * vocabulary / _MOST_LOGITS), vocabulary // _FEWEST_SUMS)
        return cls(vocabulary, terms) if terms > 1 else None

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        """Any other output, and a sketch, come back as they are."""
        if logits.ndim != 3 or logits.shape[-1] != self.vocabulary:
            return logits
        dtype = torch.promote_types(logits.dtype, torch.float32)
        signs = random_signs(self.vocabulary).to(logits.device, dtype) / math.sqrt(self.terms)
        sums = []
        for part in logits.flatten(0, 1).split(max(1, _MOST_LOGITS // self.vocabulary)):
            values = torch.where(part.abs() > _RULED_OUT, part.sign() * _IN_ITS_PLACE, part) * signs
            sums.append(pad(values, (0, -self.vocabulary % self.terms)).unflatten(1, (self.terms, -1)).sum(1))
        return torch.cat(sums).unflatten(0, logits.shape[:2])


def sketching_logits(model: nn.Module, sketch: LogitSketch | None) -> contextlib.AbstractContextManager:
    """A context in which the model returns only the sketch of its logits, so that no rank gathers all of them."""

    def replace(taken: LogitSketch, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if hasattr(output, "to_tuple") and isinstance(logits := output.get("logits"), torch.Tensor):
            output["logits"] = taken.of(logits)

    return model.register_forward_hook(WatchingHook(replace, sketch)) if sketch else contextlib.nullcontext()
