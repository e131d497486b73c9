"""Stores a CPU rank's weights for decoding, where each token reads all of them once and does little else."""

import torch

from parallelx.parallel.comm.serialize import aligned
from parallelx.utils.huge_pages import map_huge_pages


class DecodingMemory:
    """Allocates weights from one mapping in huge pages.

    With 4 KiB pages, looking up addresses takes up to a tenth of a token's time.
    """

    def __init__(self, sizes: list[int]) -> None:
        self._memory = map_huge_pages(sum(map(aligned, sizes)))
        self._used = 0

    def empty(self, shape: torch.Size, dtype: torch.dtype, *, by_columns: bool) -> torch.Tensor:
        if not shape.numel():
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(self._memory, dtype=dtype, count=shape.numel(), offset=self._used)
        self._used += aligned(flat.nbytes)
        return flat.view(shape[::-1]).T if by_columns else flat.view(shape)
