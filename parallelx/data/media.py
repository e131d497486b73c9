"""Finds the row that each image, video or audio clip of a multimodal batch belongs to.

Processors list them one after another, whatever row they are in, and leave placeholder tokens in the text. So having
as many images as rows does not mean that each row has one.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# For each kind, the names of its inputs. The config has its placeholder as `<kind>_token_id`.
_KINDS = {
    "video": re.compile(r"video|second_per_grid"),
    "image": re.compile(r"pixel_(values|attention_mask|mask)|image_"),
    "audio": re.compile(r"input_(features|values)|feature_attention_mask|audio_"),
}


def is_multimodal(config: Any) -> bool:
    """Whether the model has towers that run only for rows with an image, a video or audio."""
    return any(placeholder_token(config, kind) is not None for kind in _KINDS)


def entry_names(batch: Mapping[str, Any], config: Any) -> list[str]:
    return [name for _, names in _kinds(batch, config) for name in names]


def bounds_by_row(batch: Mapping[str, Any], config: Any) -> dict[str, list[int]]:
    """For each entry that can be matched with the rows: row r has `entry[bounds[r] : bounds[r + 1]]`."""
    bounds: dict[str, list[int]] = {}
    for token, names in _kinds(batch, config):
        grid = next((batch[name] for name in names if "grid_" in name and batch[name].ndim == 2), None)
        # With a grid, the pixels are the patches of all images in one list.
        patches = [1] * min(len(batch[name]) for name in names) if grid is None else grid.prod(-1).tolist()
        is_proportional = grid is not None or len(names) == 1
        if (items := _items_before_each_row(batch["input_ids"] == token, patches, is_proportional)) is None:
            continue
        patches_before = [0, *itertools.accumulate(patches)]
        by_length = {patches_before[-1]: [patches_before[count] for count in items], len(patches): items}
        bounds |= {name: by_length[len(batch[name])] for name in names if len(batch[name]) in by_length}
    return bounds


def _items_before_each_row(is_placeholder: torch.Tensor, patches: list[int], is_proportional: bool) -> list[int] | None:
    """How many images, videos or clips precede each row, and their total; None if that cannot be told.

    Each run of placeholders is one item. Where items adjoin, the number of placeholders tells them apart.
    """
    runs = is_placeholder[:, 0].long() + (is_placeholder[:, 1:] & ~is_placeholder[:, :-1]).sum(1)
    if runs.sum() == len(patches):
        return [0, *runs.cumsum(0).tolist()]
    tokens = [0, *is_placeholder.sum(1).cumsum(0).tolist()]
    if not is_proportional or not tokens[-1]:
        return None
    # Both are scaled to the same total, so that whole numbers can be compared.
    ends = [count * tokens[-1] for count in [0, *itertools.accumulate(patches)]]
    wanted = [count * sum(patches) for count in tokens]
    return [ends.index(end) for end in wanted] if set(wanted) <= set(ends) else None


def _kinds(batch: Mapping[str, Any], config: Any) -> Iterator[tuple[int, list[str]]]:
    """The placeholder token and the entries of each kind that the batch has."""
    if config is None or batch.get("input_ids") is None:
        return
    left = [name for name, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim]
    for kind, pattern in _KINDS.items():
        names = [name for name in left if pattern.search(name)]
        left = [name for name in left if name not in names]
        if names and (token := placeholder_token(config, kind)) is not None and not _is_padded_by_row(batch, names):
            yield token, names


def _is_padded_by_row(batch: Mapping[str, Any], names: list[str]) -> bool:
    """Some processors stack each row's images, padded to one number, and say nothing of their sizes."""
    pixels = batch["pixel_values"] if "pixel_values" in names else None
    has_rows = all(len(batch[name]) == len(batch["input_ids"]) for name in names)
    return pixels is not None and pixels.ndim >= 5 and has_rows and "image_sizes" not in names


def placeholder_token(config: Any, kind: str) -> int | None:
    """The token that stands in the text for an "image", a "video" or "audio", if the model has one."""
    return getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))
