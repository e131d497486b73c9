"""Runs a user's hooks on parameters as one device would: once in a step, and on the whole gradient of the whole batch.

Autograd would run them on this rank's shard, for each micro-batch.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parallelx.api.guards.shard_guard import call_guarded
from parallelx.parallel.comm.recovery import can_recover
from parallelx.parallel.model import ParallelModel
from parallelx.utils.hooks import graph_nodes, is_users, nodes_behind


class _OnWhole:
    """A user's hook on a shard, in a backward that the user has started."""

    def __init__(self, hook: Callable, apply: Callable[[list[Callable], torch.Tensor], None]) -> None:
        self.hook, self._apply = hook, apply

    def __call__(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None:
            self._apply([self.hook], gradient := gradient.clone())
        return gradient


def hooked_shards(model: ParallelModel) -> list[str]:
    """The parameters whose hooks need other ranks, and so must be there on those too."""
    hooked = (name for name, each in model.module.named_parameters() if _users(each._backward_hooks))
    places = model.placement.places
    return [name for name in hooked if name in places and (model.is_sharded or places[name].is_cut)]


@contextlib.contextmanager
def hooks_held_back(model: ParallelModel) -> Iterator[None]:
    """Keep the user's hooks out of the block's backward passes, and run them when it has ended."""
    held: list[Any] = []
    with contextlib.ExitStack() as put_back:
        for name, parameter in model.module.named_parameters():
            registries = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
            if any(registries):
                held.append((name, parameter, *(_take_out(each, put_back) for each in registries)))
        yield
    after_accumulation = []
    for name, parameter, on_gradient, on_parameter in held:
        if parameter.grad is None:
            continue
        if on_gradient:
            _apply(model.placement, name, on_gradient, parameter.grad)
        after_accumulation += [(hook, parameter) for hook in on_parameter]
    if after_accumulation:
        with torch.no_grad():
            call_guarded(lambda: [hook(parameter) for hook, parameter in after_accumulation])


def take_out_updating_hooks(model: ParallelModel, put_back: contextlib.ExitStack) -> None:
    """Leave out the hooks that follow a gradient's accumulation, which may step an optimizer."""
    for parameter in model.module.parameters():
        _take_out(parameter._post_accumulate_grad_hooks, put_back)


def make_hooks_whole(model: ParallelModel) -> None:
    """For a backward of the user's own. Each hook moves behind ours, which sum what several ranks have a term of."""
    for name, place in model.placement.held.items():
        hooks: Any = model.placement.parameter(name)._backward_hooks
        for key, hook in _users(hooks).items():
            del hooks[key]
            hooks[key] = _OnWhole(hook, functools.partial(_apply, model.placement, name)) if place.is_cut else hook


def _users(hooks: Any) -> dict[int, Callable]:
    unwrapped = {key: hook.hook if isinstance(hook, _OnWhole) else hook for key, hook in (hooks or {}).items()}
    return {key: hook for key, hook in unwrapped.items() if is_users(hook)}


def _take_out(hooks: Any, put_back: contextlib.ExitStack) -> list[Callable]:
    if users := _users(hooks):
        put_back.callback(hooks.update, {key: hooks.pop(key) for key in users})
    return list(users.values())


@torch.no_grad()
def _apply(placement: Any, name: str, hooks: list[Callable], gradient: torch.Tensor) -> None:
    whole = placement.joined(name, gradient)
    for hook in hooks:
        if (changed := hook(whole)) is not None:
            whole = changed
    placement.shard(name, gradient).copy_from(whole)


_MODEL = "parallelx model"


def prepare_backward(model: ParallelModel, output: Any) -> Any:
    """Mark `output`, so that a script's own `backward()` from it is a call of the model, which fails on all ranks."""
    if model.mesh.world.size > 1 and (nodes := graph_nodes(output)):
        _wrap_backward()
        make_hooks_whole(model)
        for node in nodes:
            node.metadata[_MODEL] = weakref.ref(model)
    return output


@functools.cache
def _wrap_backward() -> None:
    """autograd has no hook for a backward that fails. One that reaches no marked output runs as before."""
    start = torch.autograd.backward

    @functools.wraps(start)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not can_recover():
            mark = next((node.metadata[_MODEL] for node in nodes_behind(tensors) if _MODEL in node.metadata), None)
            if mark and (model := mark()) is not None:
                with model.together():
                    return start(tensors, *args, **kwargs)
        return start(tensors, *args, **kwargs)

    torch.autograd.backward = backward
