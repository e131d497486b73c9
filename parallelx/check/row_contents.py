"""The rows of a call by their contents: without padding, and with packed documents apart."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from parallelx.data.batch import IGNORED_LABEL
from parallelx.utils.trees import raw_bytes

_LABELS = re.compile("label|target")
# These follow from the other inputs and from how a batch is laid out.
_LAYOUT = re.compile("mask|position|type_ids|^cu_seq|^seq_idx|_to_keep|^decoder_input_ids|num_items")


@dataclass
class RowContents:
    index: int
    # Its positions in that row of the batch. None for inputs without positions, such as images.
    span: torch.Tensor | None
    key: str
    tokens: torch.Tensor | None
    labels: dict[str, torch.Tensor]
    has_no_mask: bool


def main_input(given: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    names = [name for name, each in given.items() if each.ndim and not (_LABELS.search(name) or _LAYOUT.search(name))]
    return given["input_ids" if "input_ids" in names else names[0]] if names else None


def contents_of(given: Mapping[str, torch.Tensor], is_target: torch.Tensor | None = None) -> list[RowContents]:
    """Without a mask, a row of tokens ends at its last label, or else at the last position that `is_target`."""
    if (main := main_input(given)) is None:
        return []
    by_row = {name: each.detach().cpu() for name, each in given.items() if each.shape[:1] == main.shape[:1]}
    inputs = [each for name, each in by_row.items() if not (_LABELS.search(name) or _LAYOUT.search(name))]
    labels = {name: each for name, each in by_row.items() if _LABELS.search(name)}
    is_text, leading = main.ndim == 2 and not main.is_floating_point(), main.shape[:2]
    aligned = (each >= 0 for each in labels.values() if each.shape == leading)
    is_target = next(aligned, is_target) if is_text else None

    def of_row(values: torch.Tensor, index: int, span: torch.Tensor | None) -> torch.Tensor:
        return values[index][span] if span is not None and values.shape[:2] == leading else values[index]

    rows = []
    for index in range(len(main)):
        for span in _spans(by_row, leading, index, is_target, is_text=is_text):
            own = {name: _without_padding(of_row(each, index, span)) for name, each in labels.items()}
            tokens = of_row(main.detach().cpu(), index, span).long() if is_text else None
            key = digest([of_row(each, index, span) for each in inputs])
            rows.append(RowContents(index, span, key, tokens, own, is_text and "attention_mask" not in given))
    return rows


def digest(values: list[torch.Tensor]) -> str:
    """It depends neither on their order nor on their dtypes."""
    plain = (each.bfloat16() if each.is_floating_point() else each.long() for each in values)
    return hashlib.blake2b(b"".join(sorted(bytes(raw_bytes(each)) for each in plain)), digest_size=8).hexdigest()


def _spans(
    given: Mapping[str, torch.Tensor], leading: torch.Size, index: int, is_target: torch.Tensor | None, *, is_text: bool
) -> list[torch.Tensor | None]:
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if mask is not None and mask.shape == leading:
        span = mask[index].nonzero()[:, 0]
    elif not is_text:
        return [None]
    else:
        span = torch.arange(leading[1])
    if positions is not None and positions.shape == leading:
        own = positions[index][span]
        starts = [at for at in (own == 0).nonzero()[:, 0].tolist() if at]
        documents = [span[start:stop] for start, stop in itertools.pairwise([0, *starts, len(span)])]
        # Padding may have the position 0 throughout.
        if starts:
            return [each for each in documents if len(each) > 1]
    if mask is None and is_target is not None and is_target.shape == leading and is_target[index].any():
        span = span[: int(is_target[index].nonzero()[-1]) + 1]
    return [span] if len(span) else []


def _without_padding(labels: torch.Tensor) -> torch.Tensor:
    if labels.ndim != 1 or labels.is_floating_point():
        return labels
    real = (labels != IGNORED_LABEL).nonzero()
    return labels[: int(real[-1]) + 1 if len(real) else 0].long()
