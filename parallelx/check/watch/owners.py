"""Decides which calls are watched, and which model each belongs to."""

import gc
import types
from typing import Any

from torch import nn

from parallelx.check.pickled_module import unwrapped
from parallelx.check.pickling import is_from
from parallelx.check.watch.engines.base import is_a
from parallelx.check.watch.engines.fsdp1 import FSDP1

_ENGINES = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "ParallelModel")


def passes_on(module: nn.Module, arguments: list[Any]) -> bool:
    """Whether to watch the calls that this one makes, and not itself, since no plain module could repeat it.

    That holds for an engine's wrapper and what contains one, and for a call that is led to other code: Lightning and
    TRL enter DDP with the model's `forward` swapped for a function of theirs.
    """
    forward = vars(module).get("forward")
    is_redirected = isinstance(forward, types.FunctionType) and not hasattr(forward, "__wrapped__")
    return (
        unwrapped(module) is not module
        or (is_redirected and not is_from(forward, ("torch", "transformers", "accelerate", "parallelx")))
        or any(isinstance(each, nn.Module) for each in arguments)
        or holds_an_engine(module)
    )


def holds_an_engine(module: nn.Module) -> bool:
    bases = {base.__name__ for kind in set(map(type, module.modules())) for base in kind.__mro__}
    return not bases.isdisjoint(_ENGINES)


def may_train(module: nn.Module, wrappers: list[Any]) -> bool:
    """Whether any of its parameters requires a gradient. FSDP 1 keeps a module's on the wrapper around it."""
    if any(parameter.requires_grad for parameter in module.parameters()):
        return True
    flat = (each for each in wrappers if is_a(each, FSDP1) and _contains(each, module))
    return any(parameter.requires_grad for wrapper in flat for parameter in wrapper.parameters())


def owner_of(module: nn.Module, wrappers: list[Any]) -> nn.Module:
    """The model of a module that is called: the smallest that holds it and all that trains beside it.

    A script that calls `forward` or a method of its own is seen only through the modules that those call.
    """
    engines = [each for each in wrappers if isinstance(each, nn.Module) and _contains(each, module)]
    if engines:
        owner = unwrapped(engines[-1].module)
        if is_a(engines[-1], FSDP1) or is_a(engines[-1], "ParallelModel"):
            return owner
    else:
        # A module does not know its parent.
        everything = [
            each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)
        ]
        owner = _outermost(module, everything)
    while owner is not module:
        trained = {id(each) for each in owner.parameters() if each.requires_grad}
        inner = next(unwrapped(child) for child in owner.children() if _contains(child, module))
        if not trained <= set(map(id, inner.parameters())):
            break
        owner = inner
    return owner


def _outermost(module: nn.Module, everything: list[nn.Module]) -> nn.Module:
    parents = [each for each in everything if any(child is module for child in each._modules.values())]
    above = [_outermost(parent, everything) for parent in parents if not holds_an_engine(parent)]
    return unwrapped(max(above, key=lambda each: len(list(each.modules())), default=module))


def _contains(outer: nn.Module, module: nn.Module) -> bool:
    return any(each is module for each in outer.modules())
