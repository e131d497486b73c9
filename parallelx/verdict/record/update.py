"""What an optimizer did in one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Readers = Mapping[str, Callable[[], torch.Tensor]]


@dataclass
class ParameterState:
    """What an optimizer on the ranks keeps for one parameter, by key and in its own dtypes."""

    # Single numbers, such as the step count.
    counters: dict[str, Any]
    # Whole, or sampled as the parameter is. None if only the counters were recorded.
    tensors: Readers | None = None
    # Whether the step count is not the number of updates that the parameter was seen to get.
    is_miscounted: bool = False
    is_from_cpu: bool = True


@dataclass
class Update:
    """One step of one optimizer. An elementwise optimizer's tensors may all be samples; any other's are whole."""

    step: int
    kind: Any
    # Makes the optimizer as it was built, with this step's settings, for these tensors in place of its parameters.
    build: Callable[[dict[str, torch.Tensor]], torch.optim.Optimizer]
    before: Readers
    # As the optimizer got them: clipped, and without a loss scale. A parameter without one must stay as it is.
    gradients: Readers
    after: Readers
    # By parameter, as far as it was recorded.
    state_before: Mapping[str, ParameterState] = field(default_factory=dict)
    state_after: Mapping[str, ParameterState] = field(default_factory=dict)
