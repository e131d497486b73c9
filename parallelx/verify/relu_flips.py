"""Shows in the plain model's error what a ReLU that rounds to the other side does to the gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# How near to zero is within rounding, as a share of the typical input: in units of the dtype's epsilon.
_WIDTHS = {torch.float32: 32, torch.float16: 2, torch.bfloat16: 1}


class ReluFlips(TorchFunctionMode):
    """Flips every ReLU whose input is within rounding of zero.

    A correct run may flip any of them, and a flip changes a gradient by far more than rounding does. With all of them
    flipped, the plain model's error covers that.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self.found = _WIDTHS[dtype] * torch.finfo(dtype).eps, False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.relu, torch.Tensor.relu, torch.nn.functional.relu) and args[0].requires_grad:
            values = args[0].detach()
            near = (values.abs() < self._width * values.float().square().mean().sqrt()) & (values != 0)
            if near.any():
                self.found = True
                args = (args[0] - 2 * values * near, *args[1:])
        return func(*args, **(kwargs or {}))
