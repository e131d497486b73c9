"""What a run did not reach: parameters that nothing read, and those that got no gradient."""

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Set
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parallelx.utils.trees import tensors


@contextlib.contextmanager
def unread_parameters(
    model: nn.Module, order: list[str] | None = None, entries: Container[str] = ()
) -> Iterator[list[str]]:
    """Yields a list that gets, when the context ends, the parameters that no operation inside the model read.

    `order` gets each of the others when it is first read. `entries` are inner modules that are called by themselves.
    """
    unread: list[str] = []
    reads = _Reads(model, [] if order is None else order)
    with contextlib.ExitStack() as hooks:
        # `generate` calls an encoder past the model's own hooks.
        for name, module in model.named_modules():
            if name.count(".") < 2 or name in entries:
                hooks.enter_context(module.register_forward_pre_hook(reads.descend))
                hooks.enter_context(module.register_forward_hook(reads.ascend, always_call=True))
        yield unread
    unread.extend(reads.unread.values())


class _Reads(TorchFunctionMode):
    """Active only while the model runs, and only until every parameter has been seen."""

    def __init__(self, model: nn.Module, order: list[str]) -> None:
        super().__init__()
        self.unread = {id(parameter): name for name, parameter in model.named_parameters()}
        self._order = order
        self._depth = 0
        self._active = contextlib.ExitStack()

    def descend(self, *_: object) -> None:
        if not self._depth and self.unread:
            self._active.enter_context(self)
        self._depth += 1

    def ascend(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._active.close()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Asking for a parameter's dtype or shape is not reading it.
        if self.unread and tensors(result):
            read = {id(tensor) for tensor in tensors((args, kwargs or {}))} & self.unread.keys()
            # A weight comes before its bias, however the operation takes them.
            self._order += sorted((self.unread.pop(key) for key in read), reverse=True)
        return result


def without_gradient(
    model: nn.Module, gradients: Mapping[str, torch.Tensor], among: Set[str] | None = None
) -> list[str]:
    """The trained parameters whose gradient is absent or zero; in a stack of experts, each such expert."""
    names = []
    for name, parameter in model.named_parameters():
        if among is not None and name not in among:
            continue
        gradient = gradients.get(name)
        if parameter.requires_grad and (gradient is None or not gradient.count_nonzero()):
            names.append(name)
        elif gradient is not None and gradient.ndim == 3 and "expert" in name:
            names += [f"{name}[{index}]" for index, part in enumerate(gradient) if not part.count_nonzero()]
    return names
