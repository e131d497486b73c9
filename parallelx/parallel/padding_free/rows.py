"""The rows of a micro-batch joined into one row, and the way back to the padded ones."""

import functools
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from parallelx.data.batch import IGNORED_LABEL, ModelInputs

# A joined row has one of so many lengths between a power of two and the next, and each is a multiple of the second.
_LENGTHS_PER_DOUBLING, _ALIGNMENT = 32, 8


def joined_length(tokens: int) -> int:
    """The length of a row that holds so many tokens and at least one more.

    Lengths are rounded up since kernels, allocators and pipeline stages prepare themselves for each new shape.
    """
    step = max(_ALIGNMENT, 2 ** (tokens.bit_length() - 1) // _LENGTHS_PER_DOUBLING)
    return (tokens // step + 1) * step


@dataclass
class JoinedRows:
    """Where the tokens of right-padded rows lie in the joined row. A few tokens of padding follow the last row.

    Every index is made on the host from the lengths, so no GPU is waited for.
    """

    lengths: list[int]
    # The length of the padded rows.
    width: int
    device: torch.device
    # Whether attention is called for each row. On a GPU, starting so many kernels costs more than attention's padding.
    is_attended_singly: bool

    @property
    def length(self) -> int:
        return joined_length(sum(self.lengths))

    @property
    def spans(self) -> list[int]:
        """The lengths of the rows, and that of the padding."""
        return [*self.lengths, self.length - sum(self.lengths)]

    def inputs(self, padded: ModelInputs) -> ModelInputs:
        """The model's arguments for the joined row.

        Its padding has the padded rows' last position, as some rotary embeddings scale by the largest that they see.
        The mask is all ones, or transformers would make one of the joined length squared from the positions.
        """
        positions = torch.arange(self.width, device=self.device).expand(len(self.lengths), -1)
        tokens = padded["input_ids"]
        joined = {
            "input_ids": tokens.flatten()[pad(self._sources, (0, self.spans[-1]))][None],
            "position_ids": self.join(positions, self.width - 1),
            "attention_mask": tokens.new_ones(1, self.length),
        }
        if (labels := padded.get("labels")) is not None:
            # The last token of one row must not learn the first of the next.
            joined["labels"] = self.join(labels.where(positions > 0, IGNORED_LABEL), IGNORED_LABEL)
        return padded | joined

    def join(self, values: torch.Tensor, padding: int) -> torch.Tensor:
        """From [rows, width] to [1, length]."""
        return pad(values.flatten()[self._sources], (0, self.spans[-1]), value=padding)[None]

    def padded(self, values: torch.Tensor) -> torch.Tensor:
        """From [1, length, ...] to [rows, width, ...], with zeros at the padding."""
        zeros = values.new_zeros(len(self.lengths) * self.width, *values.shape[2:])
        real = values[0, : sum(self.lengths)]
        return zeros.index_copy(0, self._sources, real).unflatten(0, (-1, self.width))

    @functools.cached_property
    def grid(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Indices into the joined row that lay it out as [rows, longest row], and those that lead back from there."""
        lengths, columns = torch.tensor(self.lengths)[:, None], torch.arange(max(self.lengths))
        starts = lengths.cumsum(0) - lengths
        there = starts + columns.minimum(lengths - 1)
        back = pad((columns < lengths).flatten().nonzero()[:, 0], (0, self.spans[-1]))
        return self._placed(there), self._placed(back)

    @functools.cached_property
    def _sources(self) -> torch.Tensor:
        """Each token's place in the flattened padded rows."""
        is_token = torch.arange(self.width) < torch.tensor(self.lengths)[:, None]
        return self._placed(is_token.flatten().nonzero()[:, 0])

    def _placed(self, index: torch.Tensor) -> torch.Tensor:
        return index.to(self.device, non_blocking=True)
