"""Hooks on modules and parameters: which of them only watch, and one that keeps no model alive."""

import functools
import weakref
from collections.abc import Callable, Mapping

import torch
from torch.utils.hooks import RemovableHandle


class WatchingHook(functools.partial):
    """A hook that leaves every value as it is, such as the verdict's."""


def changing_hooks(hooks: Mapping[int, Callable]) -> list[int]:
    """The ids of those of a module's hooks that are not known only to watch."""
    return [key for key, hook in hooks.items() if not isinstance(hook, WatchingHook)]


def after_accumulating(
    parameter: torch.Tensor, method: Callable[[str, torch.Tensor], None], name: str
) -> RemovableHandle:
    """Call `method(name, parameter)` whenever a gradient has been added, for as long as the method's object lives.

    The garbage collector cannot see through this kind of hook, so one that led back to the model would leak it.
    """
    weak = weakref.WeakMethod(method)

    def hook(parameter: torch.Tensor) -> None:
        if alive := weak():
            alive(name, parameter)

    return parameter.register_post_accumulate_grad_hook(hook)
