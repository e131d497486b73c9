"""Stand-ins for the gradients and the cache that an output lacks. They raise when used, where None would not."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from parallelx.errors import UserError
from parallelx.utils.trees import map_tensors, tensors

_LEAVES_THE_GRAPH = (torch.Tensor.detach, torch.Tensor.data.__get__, torch.Tensor.__reduce_ex__)  # type: ignore[attr-defined]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class OutputWithoutGraph(torch.Tensor):
    """An output whose gradients were not recorded. What is computed from it is one too, and refuses `backward`."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad or getattr(func, "__name__", "") == "backward":
            raise UserError(
                "Under a data or pipeline split, a call of the model records no gradients. Train with "
                "model.step(batch, loss_fn=...), or detach() the output if the model is not to learn from it."
            )
        if func in _LEAVES_THE_GRAPH:
            return func(args[0].as_subclass(torch.Tensor), *args[1:])
        return super().__torch_function__(func, types, args, kwargs or {})

    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.detach())


def unrecorded(output: Any, model: torch.nn.Module, inputs: Any) -> Any:
    """Mark the output, if the plain model would have recorded gradients for its parameters or for `inputs`."""
    sources = itertools.chain(tensors(inputs), model.parameters())
    if not torch.is_grad_enabled() or not any(each.requires_grad for each in sources):
        return output
    return map_tensors(lambda v: v.detach().as_subclass(OutputWithoutGraph) if v.is_floating_point() else v, output)


class Refusing:
    """Takes the place of a value or a method, and raises UserError with `message` on any use."""

    def __init__(self, message: str) -> None:
        self._message = message

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(self._message)

    __call__ = __iter__ = __getitem__ = __len__ = refuse

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()


def mark_missing_cache(output: Any) -> Any:
    """Put a `Refusing` in place of a missing cache. With None, a decoding loop would continue from one token alone."""
    fields = [field.name for field in dataclasses.fields(output)] if dataclasses.is_dataclass(output) else []
    for name in (name for name in _CACHE_NAMES if name in fields and getattr(output, name) is None):
        vars(output)[name] = Refusing(
            "This output has no cache, as its rows ran in micro-batches. Pass use_cache=True or a cache of your own, "
            "with which the batch runs whole."
        )
    return output
