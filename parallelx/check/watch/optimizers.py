"""What one of torch's optimizers holds for each parameter."""

from typing import Any

import torch

from parallelx.check.watch.engines.base import Held, is_a, settings_of
from parallelx.errors import Unsupported


class TorchOptimizer:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.kind = optimizer, type(optimizer)
        self._groups = {id(each): settings_of(group) for group in optimizer.param_groups for each in group["params"]}
        self.tensors = [each for group in optimizer.param_groups for each in group["params"]]
        # A fused optimizer removes a GradScaler's scale by itself.
        scale = getattr(optimizer, "grad_scale", None)
        self.scale = 1.0 if scale is None else float(scale)
        if is_a(optimizer, "ZeroRedundancyOptimizer"):
            self.kind = optimizer._optim_constructor

    def settings(self, held: Held) -> dict[str, Any] | None:
        """The hyperparameters of the parameter's group, or None if the optimizer does not have it."""
        return self._groups.get(id(held.handles[0]))

    def state(self, held: Held) -> dict[str, Any]:
        if is_a(self._optimizer, "ZeroRedundancyOptimizer") and self._optimizer.optim.state:
            raise Unsupported(
                "A ZeroRedundancyOptimizer that goes on from saved state cannot be watched. Start afresh."
            )
        return dict(self._optimizer.state.get(held.handles[0], {}))

    def clipping(self, unkept_norm: Any) -> None:
        """None: torch's optimizers do not clip."""

    def has_skipped(self, gradients_are_finite: bool) -> bool:
        return bool(getattr(self._optimizer, "found_inf", torch.zeros(())))
