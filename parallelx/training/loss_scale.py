"""Dynamic loss scaling for float16."""

import math
from dataclasses import dataclass

import torch

# Low enough that a sound model does not overflow, so that no run skips a step that another takes.
INITIAL_LOSS_SCALE = 1024.0
_STEPS_BEFORE_GROWTH = 2000


@dataclass
class LossScaler:
    """torch's GradScaler, driven by the global gradient norm. torch's own cannot see another rank's overflow."""

    is_enabled: bool
    scale: float
    steps_at_scale: int = 0

    @classmethod
    def for_autocast(cls, dtype: torch.dtype | None) -> "LossScaler":
        return cls(True, INITIAL_LOSS_SCALE) if dtype == torch.float16 else cls(False, 1.0)

    def update(self, gradient_norm: float) -> bool:
        """Adjust the scale after a backward. Returns whether the optimizer should take the step."""
        if not self.is_enabled:
            return True
        is_finite = math.isfinite(gradient_norm)
        self.steps_at_scale = (self.steps_at_scale + 1) % _STEPS_BEFORE_GROWTH if is_finite else 0
        if self.steps_at_scale == 0:
            self.scale *= 2.0 if is_finite else 0.5
        return is_finite

    def state_dict(self) -> dict[str, float]:
        return {"loss_scale": self.scale, "steps_at_scale": self.steps_at_scale}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """A run that did not scale its loss leaves this one at its start."""
        if self.is_enabled and state["loss_scale"] != 1:
            self.scale, self.steps_at_scale = state["loss_scale"], int(state["steps_at_scale"])
