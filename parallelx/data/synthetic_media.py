"""Random images and audio for a language model that takes them, so that its towers run too.

A model wants pixels of a certain shape, and as many placeholder tokens as it makes features of them. Both are found by
trying the usual shapes on the model, with weights of zero, up to where its language model starts.
"""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from parallelx.data.batch import IGNORED_LABEL, ModelInputs, place
from parallelx.data.media import placeholder_token
from parallelx.utils.trees import tensors

# Inputs that mark each placeholder with 1, where a model has them.
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


@dataclass(frozen=True)
class SyntheticMedium:
    """One image or audio clip for each row."""

    # The placeholder token, and how many of it each row gets.
    token: int
    count: int
    # The inputs for one row. The first holds the values; the others describe them.
    inputs: ModelInputs
    token_types: str | None

    def added_to(self, batch: ModelInputs, column: int, generator: torch.Generator) -> ModelInputs:
        """`batch` with the placeholders before `column`, and the inputs that they stand for."""
        rows, added = len(batch["input_ids"]), dict(batch)
        if self.token_types:
            added.setdefault(self.token_types, torch.zeros_like(batch["input_ids"]))
        fillers = {"input_ids": self.token, "attention_mask": 1, "labels": IGNORED_LABEL}
        for name, filler in (fillers | {kind: int(kind == self.token_types) for kind in _TOKEN_TYPES}).items():
            if name in added and added[name].shape == batch["input_ids"].shape:
                before, after = added[name].tensor_split([column], 1)
                added[name] = torch.cat([before, before.new_full((rows, self.count), filler), after], 1)
        added |= {name: torch.cat([value] * rows) for name, value in self.inputs.items()}
        values = next(iter(self.inputs))
        return added | {values: torch.randn(added[values].shape, generator=generator)}


def media_of(model: Any, ordinary_token: int) -> list[SyntheticMedium]:
    """The kinds of media that can be made for a decoder on the meta device; none for one that reads only text."""
    accepted = inspect.signature(model.forward).parameters
    found = []
    for kind, candidates in (("image", _images), ("audio", _audio_clips)):
        token = placeholder_token(model.config, kind)
        if not isinstance(token, int) or model.config.is_encoder_decoder:
            continue
        types = next((name for name in _TOKEN_TYPES if name in accepted), None) if kind == "image" else None
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for inputs in candidates(model.config):
                inputs = {name: value for name, value in inputs.items() if name in accepted}
                if medium := _fitted(model, SyntheticMedium(token, 2, inputs, types), ordinary_token):
                    found.append(medium)
                    break
    return found


def _images(config: Any) -> Iterator[ModelInputs]:
    vision = getattr(config, "vision_config", None)
    patch, size = getattr(vision, "patch_size", None), getattr(vision, "image_size", None)
    channels = getattr(vision, "num_channels", getattr(vision, "in_channels", 3))
    if isinstance(patch, int) and isinstance(merge := getattr(vision, "spatial_merge_size", None), int):
        # The patches of all images lie in one list, and a grid says how they are arranged.
        values = channels * getattr(vision, "temporal_patch_size", 1) * patch**2
        side = 2 * merge
        yield {"pixel_values": torch.zeros(side**2, values), "image_grid_thw": torch.tensor([[1, side, side]])}
    if size:
        size = tuple(size) if isinstance(size, list | tuple) else (size, size)
        yield {"pixel_values": torch.zeros(1, channels, *size)}
        # With its size, whole or in tiles.
        for tiles in ((), (1,), (2,)):
            yield {"pixel_values": torch.zeros(1, *tiles, channels, *size), "image_sizes": torch.tensor([size])}


def _audio_clips(config: Any) -> Iterator[ModelInputs]:
    audio = getattr(config, "audio_config", None)
    bins = getattr(audio, "num_mel_bins", None)
    frames = 2 * (getattr(audio, "max_source_positions", None) or getattr(audio, "max_position_embeddings", None) or 0)
    if bins and frames:
        mask = torch.ones(1, frames, dtype=torch.long)
        yield {
            "input_features": torch.zeros(1, bins, frames),
            "feature_attention_mask": mask,
            "input_features_mask": mask,
        }


class _Started(BaseException):
    """The language model has been called. It is no Exception, so that the model cannot swallow it."""


def _fitted(model: Any, medium: SyntheticMedium, ordinary_token: int) -> SyntheticMedium | None:
    """`medium` with the number of placeholders that the model accepts: that of the vectors which a tower gave."""
    decoder = model.get_decoder()
    width = model.config.get_text_config().hidden_size
    if not medium.inputs or not next(iter(medium.inputs.values())).is_floating_point() or decoder is model:
        return None
    # Each parameter is one zero, repeated, which takes no memory.
    zeros = {name: torch.zeros((), dtype=each.dtype).expand(each.shape) for name, each in model.named_parameters()}
    counts: list[int] = []

    def note(module: nn.Module, _inputs: Any, output: Any) -> None:
        if not isinstance(module, nn.Embedding):
            counts.extend(each.numel() // width for each in tensors(output) if each.shape[-1:] == (width,))

    def stop(*_: object) -> None:
        raise _Started

    def is_accepted(count: int) -> bool:
        text = {"input_ids": torch.full((1, 2), ordinary_token), "attention_mask": torch.ones(1, 2, dtype=torch.long)}
        batch = replace(medium, count=count).added_to(text, 1, torch.Generator())
        # A shape that the model does not take may raise any exception.
        with contextlib.suppress(Exception):
            try:
                torch.func.functional_call(model, zeros, kwargs=place(batch, torch.device("cpu"), model.dtype))
            except _Started:
                return True
        return False

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(stop))
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        is_accepted(medium.count)
        candidates = list(dict.fromkeys(reversed(counts)))[:3]
        if candidates:
            # Some models add a separator to each line of features.
            candidates += [counts[-1] + round((counts[-1] / tiles) ** 0.5) for tiles in (1, 2)]
        for count in dict.fromkeys(candidates):
            if is_accepted(count):
                return replace(medium, count=count)
    return None
