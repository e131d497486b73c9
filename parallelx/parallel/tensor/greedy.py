"""A greedy token from the ranks' shards of the vocabulary, without gathering the logits."""

from collections.abc import Callable
from typing import Any

import torch

from parallelx.parallel.comm.group import Group
from parallelx.utils.lazy import LazyTensor


class LogitShards(LazyTensor):
    """Follows `generate` as it takes the last position, widens it and asks for the largest. All else gathers."""

    group: Group
    widths: list[int]

    @classmethod
    def of(cls, shard: torch.Tensor, group: Group, widths: list[int]) -> "LogitShards":
        lazy = cls.around(shard, (*shard.shape[:-1], sum(widths)), shard.dtype)
        lazy.group, lazy.widths = group, widths
        return lazy

    def compute(self) -> torch.Tensor:
        return torch.cat(self.group.gather_uneven(self.carrier, -1, self.widths), -1)

    def defer(self, func: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if self.computed is not None or not args or args[0] is not self:
            return None
        index = args[1] if name == "__getitem__" and isinstance(args[1], tuple) else ()
        is_position = self.ndim == 3 and len(index) == 2 and index[0] == slice(None) and isinstance(index[1], int)
        is_widening = name == "to" and kwargs.get("dtype") == torch.float32 and kwargs.get("device") == self.device
        if is_position or is_widening:
            return self.of(func(self.carrier, *args[1:], **kwargs), self.group, self.widths)
        return self._argmax() if name == "argmax" and len(args) == 1 and kwargs == {"dim": -1} else None

    def _argmax(self) -> torch.Tensor:
        """Of equal logits the first wins, and NaN wins over all, as on one device."""
        largest, place = self.carrier.max(-1)
        first = sum(self.widths[: self.group.rank])
        own = torch.stack([largest.double(), (place + first).double()], -1)
        offers = self.group.all_gather(own)
        return offers[..., 1].gather(0, offers[..., 0].argmax(0, keepdim=True))[0].long()
