"""Shows in the plain model's error what a ReLU that rounds to the other side does to the gradients.

A correct run may flip any ReLU whose input is within rounding of zero, which changes a gradient by far more than
rounding does. With all of them flipped, the plain model's error covers that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

LOOSE_GRADIENTS = "Rounding could flip a ReLU on or off, so the tolerances on gradients are loose."
# How near to zero is within rounding, as a fraction of the typical input: in units of the dtype's epsilon.
_WIDTHS = {torch.float32: 32, torch.float16: 2, torch.bfloat16: 1}
_RELUS = (torch.relu, torch.Tensor.relu, torch.nn.functional.relu)


class _Near(NamedTuple):
    """The inputs of one call that are near zero, by their place in the flattened tensor."""

    shape: torch.Size
    places: torch.Tensor
    values: torch.Tensor


class NearZero(TorchFunctionMode):
    """Notes the ReLU inputs that are within the rounding of `dtype` of zero."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._width = _WIDTHS[dtype] * torch.finfo(dtype).eps
        self.calls: list[_Near] = []
        # Whether any ReLU has run, even without gradients.
        self.has_relu = False

    @property
    def found(self) -> bool:
        return any(len(call.places) for call in self.calls)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_relu |= func in _RELUS
        if func in _RELUS and args[0].requires_grad:
            values = args[0].detach().flatten()
            places = ((values.abs() < self._width * values.float().square().mean().sqrt()) & (values != 0)).nonzero()
            self.calls.append(_Near(args[0].shape, places.flatten(), values[places.flatten()]))
            args = (self._input(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))

    def _input(self, given: torch.Tensor) -> torch.Tensor:
        return given


class ReluFlips(NearZero):
    """Moves each ReLU input that is near zero to the other side.

    Given the `truth`, they go opposite to its inputs, since this run's own may have flipped already.
    """

    def __init__(self, dtype: torch.dtype, truth: NearZero | None = None) -> None:
        super().__init__(dtype)
        self._truth = truth.calls if truth else []

    def _input(self, given: torch.Tensor) -> torch.Tensor:
        at = len(self.calls) - 1
        if at < len(self._truth) and self._truth[at].shape == given.shape:
            _, places, values = self._truth[at]
            # In a replay by module, both runs are handed the ranks' own input, and so round it to the same side.
            can_flip = given.detach().flatten()[places].to(values) != values
            self.calls[at] = _Near(given.shape, places[can_flip], values[can_flip])
        _, places, values = self.calls[at]
        if not len(places):
            return given
        flat = given.flatten()
        return flat.index_add(0, places, -values.to(flat) - flat.detach()[places]).view(given.shape)
