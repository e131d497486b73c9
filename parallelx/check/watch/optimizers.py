"""What one of torch's optimizers holds for each parameter."""

from typing import Any

import torch
import torch.distributed as dist

from parallelx.check.watch.engines.base import Held, is_a, refuse_quantised_shards, settings_of
from parallelx.utils.trees import map_tensors


class TorchOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # What computes the update on this rank.
        self.stepper = optimizer.optim if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer
        self.groups = optimizer.param_groups
        self._settings = {id(each): settings_of(group) for group in self.groups for each in group["params"]}
        self.tensors = [each for group in self.groups for each in group["params"]]
        # A fused optimizer removes a GradScaler's scale by itself.
        scale = getattr(optimizer, "grad_scale", None)
        self.scale = 1.0 if scale is None else float(scale)

    def settings(self, held: Held) -> dict[str, Any] | None:
        """The hyperparameters of the parameter's group, or None if the optimizer does not have it."""
        return self._settings.get(id(held.handles[0]))

    def state(self, held: Held, *, with_tensors: bool = True) -> dict[str, Any]:
        """All ranks call this together."""
        state = self.stepper.state.get(held.handles[0], {})
        state = {key: each for key, each in state.items() if with_tensors or not getattr(each, "ndim", 0)}
        if held.is_flattened:
            refuse_quantised_shards(self.stepper, state)
        if self.stepper is self._optimizer:
            return state
        # Under ZeRO 1, one rank has all of a parameter's state.
        group = self._optimizer.process_group
        states: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(states, map_tensors(torch.Tensor.cpu, state), group=group)
        return map_tensors(lambda each: each.to(held.handles[0].device), next(filter(None, states), {}))

    def clipping(self, unkept_norm: Any) -> None:
        """None: torch's optimizers do not clip."""

    def has_skipped(self, gradients_are_finite: bool) -> bool:
        return bool(getattr(self._optimizer, "found_inf", torch.zeros(())))
