"""Ways into a module's calls, and hooks that only watch or that keep no model alive."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from parallelx.utils.trees import tensors


class WatchingHook(functools.partial):
    """A hook that leaves every value as it is, such as the verdict's."""


@dataclass(frozen=True)
class Watched:
    """How to read one output whole. All ranks that hold a part of it must call `values` and `gradient` together."""

    values: Callable[[], torch.Tensor | None]
    # The tensor in this rank's graph, if there is one.
    own: torch.Tensor | None = None
    # From the gradient of `own` to that of the whole.
    gradient: Callable[[torch.Tensor], torch.Tensor] = lambda gradient: gradient
    # What takes the output's place, given a view of `own`.
    rebuilt: Callable[[torch.Tensor], torch.Tensor] = lambda view: view
    # Given a function that picks positions, the values at those alone, where that is cheaper than `values`.
    some: Callable[[Callable[[torch.Tensor], torch.Tensor]], torch.Tensor] | None = None
    # A tensor with the shape of `values`, where that is not the output's.
    outline: torch.Tensor | None = None


# Takes the module's name and its output, while its hooks run.
OutputReader = Callable[[str, torch.Tensor], Watched]


def as_it_is(_name: str, output: torch.Tensor) -> Watched:
    return Watched(lambda: output, output)


def changing_hooks(hooks: Mapping[int, Callable]) -> list[int]:
    """The ids of those of a module's hooks that are not known only to watch."""
    return [key for key, hook in hooks.items() if not _only_watches(hook)]


def _only_watches(hook: Callable) -> bool:
    """Whether the hook is a `WatchingHook`, or one by which transformers collects hidden states or router logits."""
    return isinstance(hook, WatchingHook) or getattr(hook, "__name__", "") == "output_capturing_hook"


def has_users_hooks(module: nn.Module) -> bool:
    """Whether the module itself has a hook from outside parallelx and the libraries that it builds on."""
    kinds = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(is_users(hook) for hooks in kinds for hook in hooks.values())


def is_users(hook: Any) -> bool:
    while isinstance(hook, functools.partial) and not isinstance(hook, WatchingHook):
        hook = hook.func
    return not str(getattr(hook, "__module__", "")).startswith(("parallelx.", "torch.", "transformers."))


def inherit_forward(subclass: type) -> None:
    """Undo transformers' wrapping of a new subclass's `forward`.

    It checkpoints only in the outermost wrapper, which a `forward` that was taken from the module earlier is not.
    """
    if "forward" in vars(subclass):
        delattr(subclass, "forward")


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


def forward_of(module: nn.Module) -> Callable:
    """The module's `forward`, for a wrapper to call. Unlike a bound method, it follows a later patch of the class."""
    if "forward" in vars(module):
        return module.forward
    return functools.wraps(module.forward)(functools.partial(_forward_of_class, module))


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def replace_forward(module: nn.Module, forward: Callable) -> contextlib.ExitStack:
    """Give the module another `forward`, until the returned stack is closed."""
    undo = contextlib.ExitStack()
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward
    return undo


def intercept_calls(module: nn.Module, role: str, handler: Callable) -> contextlib.ExitStack:
    """Route the module's calls through `handler(call, args, kwargs)`, until the returned stack is closed.

    This wraps `__call__`, not `forward`, and so comes before the module's hooks. Each `role` has one handler.
    """
    undo = contextlib.ExitStack()
    undo.callback(setattr, module, "__class__", type(module))
    base: Any = type(module)
    module.__class__ = _intercepting(base, f"_{role}_handler")
    vars(module)[f"_{role}_handler"] = handler
    return undo


@functools.cache
def _intercepting(base: Any, attribute: str) -> type[nn.Module]:
    """The subclass of `base` whose `__call__` goes to the handler in `attribute`.

    There is one for each class, since only blocks of the same class can share a compiled graph.
    """

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, attribute)(functools.partial(base.__call__, self), args, kwargs)

    subclass = type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})
    inherit_forward(subclass)
    return subclass


def graph_nodes(tree: Any) -> set[Any]:
    return {get_gradient_edge(value).node for value in tensors(tree) if value.requires_grad}


def nodes_from(roots: Iterable[Any], is_end: Callable[[Any], bool]) -> Iterator[Any]:
    """The nodes that a backward from these reaches, up to and with those that are ends."""
    seen, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if not is_end(node):
                waiting += [earlier for earlier, _ in node.next_functions]


def nodes_behind(tree: Any, given: Container[Any] = ()) -> Iterator[Any]:
    """The nodes that a backward from `tree` reaches, by ways that lead through no node `given`."""
    roots = [get_gradient_edge(each).node for each in tensors(tree) if each.requires_grad]
    return (node for node in nodes_from(roots, given.__contains__) if node not in given)


def other_leaves(loss: Any, given: set[Any]) -> list[torch.Tensor]:
    """The tensors that `loss` has gradients for by a way that does not lead through the nodes `given`."""
    return [node.variable for node in nodes_behind(loss, given) if hasattr(node, "variable")]
