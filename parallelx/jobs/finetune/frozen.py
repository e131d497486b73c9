"""Shows that frozen weights are still those that were proved, without gathering or copying them."""

from collections.abc import Iterator, Set

import torch
from torch import nn

from parallelx.parallel import data


class FrozenWeights:
    """One rank's shards of the parameters in `names`, as they are now."""

    def __init__(self, model: nn.Module, names: Set[str]) -> None:
        self._model, self._names = model, names
        self._sums = dict(self._current_sums())

    def changed(self) -> list[str]:
        now = dict(self._current_sums())
        return [name for name, sums in self._sums.items() if now.get(name) != sums]

    def _current_sums(self) -> Iterator[tuple[str, int]]:
        """The bits are summed along the rows and along the columns, so a value that has moved shows too."""
        for name, parameter in self._model.named_parameters():
            if name in self._names and (shard := data.local(parameter).detach()).numel():
                bits = shard.reshape(len(shard) if shard.ndim else 1, -1).contiguous().view(torch.int16)
                sums = torch.cat([bits.sum(dim, dtype=torch.int32) for dim in (0, 1)])
                yield name, hash(sums.cpu().numpy().tobytes())
