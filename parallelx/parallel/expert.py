"""The expert axis: each rank holds some experts of every stack, and tokens travel to them by all-to-all."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.models.calls import routed_arguments
from parallelx.models.cut import spans
from parallelx.parallel.context.partition import with_backward
from parallelx.parallel.context.running import running
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import ExpertPlan
from parallelx.utils.hooks import forward_of
from parallelx.utils.lazy import whole


class ExpertAxis:
    """Makes the stacks expect their shard of the experts, which is loaded separately. No token is dropped."""

    def __init__(self, model: nn.Module, plan: ExpertPlan, mesh: Mesh) -> None:
        self._mesh, self._group = mesh, mesh.expert
        # How many of this rank's tokens each expert has been sent.
        self._load = {name: torch.zeros(count, dtype=torch.int64) for name, count in plan.stacks.items()}
        self._shards = {name: spans(count, plan.ranks) for name, count in plan.stacks.items()}
        # Whether the tokens that are routed now count toward `load`.
        self.counts = False
        for name, shards in self._shards.items():
            stack: Any = model.get_submodule(name)
            start, stop = shards[self._group.rank]
            stack.num_experts = stop - start
            dispatch = functools.partial(self._dispatch, name, stack, forward_of(stack))
            stack.forward = functools.update_wrapper(dispatch, stack.forward)

    def mark_load(self) -> Callable[[], None]:
        """Returns a function that resets `load` to its present value."""
        return functools.partial(self._load.update, dict(self._load))

    def load(self) -> dict[str, list[int]]:
        """How many tokens each expert of each stack has had, from all ranks, which call this together."""
        own = torch.cat(list(self._load.values()))
        if self._mesh.tensor.rank > 0:
            # Tensor ranks all route the same tokens.
            own.zero_()
        totals = self._mesh.world.host.all_reduce(own).split([len(each) for each in self._load.values()])
        return {name: total.tolist() for name, total in zip(self._load, totals, strict=True)}

    def _dispatch(self, name: str, stack: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        tokens, chosen, weights = map(whole, routed_arguments(stack, args, kwargs))
        group, shards, experts = self._group, self._shards[name], chosen.flatten()
        order = experts.argsort(stable=True)
        # The host waits for the device here, as it needs the sizes of what it sends.
        counts = group.host.all_gather(experts.cpu().bincount(minlength=shards[-1][1]))
        # Context ranks that run the whole sequence all have the same tokens.
        if self.counts and (running().partition or self._mesh.context.rank == 0):
            self._load[name] = self._load[name] + counts[group.rank]
        sizes = torch.stack([counts[:, start:stop].sum(1) for start, stop in shards], 1)
        start, stop = shards[group.rank]
        own = torch.arange(stop - start).repeat(group.size).repeat_interleave(counts[:, start:stop].flatten())

        # Every rank's loss is scaled for an average, but an expert gets the sum of these ranks' gradients. So the
        # gradient is divided on its way to the experts, and multiplied again on its way back.
        arrived = self._send(tokens.index_select(0, order // chosen.shape[1]), sizes, group.size)
        if not len(arrived):
            # Kernels need a row, and the backward must reach these experts and both exchanges.
            arrived, own = nn.functional.pad(arrived, (0, 0, 0, 1)), own.new_zeros(1)
        outputs = forward(arrived, own.to(chosen.device, non_blocking=True)[:, None], weights.new_ones(len(own), 1))
        returned = self._send(outputs[: int(sizes[:, group.rank].sum())], sizes.T, 1 / group.size)
        by_token = returned.index_select(0, order.argsort()).unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(outputs.dtype)

    def _send(self, rows: torch.Tensor, sizes: torch.Tensor, gradient_factor: float) -> torch.Tensor:
        """All-to-all, in which rank s sends `sizes[s, t]` consecutive rows to rank t."""
        group = self._group

        def move(tensor: torch.Tensor, counts: list[list[int]]) -> torch.Tensor:
            parts = list(tensor.split(counts[group.rank]))
            return torch.cat(group.all_to_all(parts, lambda source, target: (counts[source][target], tensor.shape[1])))

        there, back = sizes.tolist(), sizes.T.tolist()
        return with_backward(rows, lambda each: move(each, there), lambda each: move(each, back).mul_(gradient_factor))


def imbalance(load: dict[str, list[int]]) -> float:
    """How many times its layer's mean the busiest expert has had."""
    return max((max(counts) * len(counts) / sum(counts) for counts in load.values() if any(counts)), default=1.0)
