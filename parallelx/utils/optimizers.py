"""What is known of an optimizer from its class, or from its state."""

from typing import Any

import torch
from torch import optim

# These update each element from its own gradient alone.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)
_LIBRARIES = ("torch.optim.", "transformers.", "bitsandbytes.optim.")


def is_per_parameter(kind: type) -> bool:
    """Whether the class is known to update each parameter, and count its steps, without regard to the others."""
    return getattr(kind, "__module__", "").startswith(_LIBRARIES) and kind is not optim.LBFGS


def is_quantised(state: dict[str, Any]) -> bool:
    return any(isinstance(each, torch.Tensor) and each.ndim and not each.is_floating_point() for each in state.values())
