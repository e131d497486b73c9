"""Describes a watched model, so that the replay can build a plain one like it."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cloudpickle
from torch import nn

from parallelx.check.record import Recipe, plain_name
from parallelx.errors import Unsupported, first_line
from parallelx.models.structure import transformers_model
from parallelx.utils.trees import map_leaves

# What these put on a model is meant to leave its results as they are.
_ENGINES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "parallelx", "wandb")


def recipe_of(model: Any, constructed_with: Mapping[Any, tuple[tuple, dict[str, Any]]]) -> bytes:
    inner = transformers_model(model)
    if getattr(inner, "is_quantized", False):
        raise Unsupported("The model's weights are quantised, and a plain model's are not.")
    config = copy.copy(inner.config)
    vars(config).pop("distributed_config", None)
    is_setting = (bool, int, float)
    attributes = {name: each for name, each in vars(inner).items() if isinstance(each, is_setting) and name[0] != "_"}
    attributes |= {name: vars(inner)[name] for name in ("_loss_function", "loss_type") if name in vars(inner)}
    adapters, peft_kind = dict(getattr(model, "peft_config", {})), own_class(model) if model is not inner else None
    # A part that was handed in may be split. Models such as EncoderDecoderModel build it from the config instead.
    arguments, keywords = map_leaves(
        lambda each: None if isinstance(each, nn.Module) else each, constructed_with.get(inner, ((), {}))
    )
    modules = ((plain_name(name), vars(module)) for name, module in model.named_modules())
    padding = {name: own["padding_idx"] for name, own in modules if "padding_idx" in own}
    recipe = Recipe(own_class(inner), config, arguments, keywords, attributes, padding, adapters, peft_kind)
    return pickled(recipe, own_class(inner))


def pickled(value: Any, kind: type, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> bytes:
    """Pickle `value`, which refers to the class `kind`, for the replay.

    A class of the script's own is pickled by value, since importing the script would start its training.
    """
    module = sys.modules.get(kind.__module__)
    if module and (kind.__module__ == "__mp_main__" or getattr(module.__spec__, "_initializing", False)):
        cloudpickle.register_pickle_by_value(module)
    with contextlib.ExitStack() as restore:
        # torch wraps an optimizer's `step` in one that calls all hooks, ours among them.
        for base in (each for each in kind.__mro__ if hasattr(vars(each).get("step"), "hooked")):
            restore.callback(setattr, base, "step", step := vars(base)["step"])
            base.step = step.__wrapped__  # type: ignore[attr-defined]
        try:
            return dumps(value)
        except Exception as error:
            raise Unsupported(f"{kind.__name__} cannot be sent to the replay ({first_line(error)}).") from error


def own_class(model: nn.Module) -> type:
    """The model's class, without the subclass that FSDP2 puts in its place."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))


def altered_modules(model: nn.Module) -> list[str]:
    """The modules on which the script, or a library that is no engine, has put a hook or a `forward`."""
    return [
        plain_name(name) or "the model"
        for name, module in model.named_modules()
        if any(not _home(function).startswith(tuple(f"{each}." for each in _ENGINES)) for function in _added(module))
    ]


def _added(module: nn.Module) -> Iterator[Any]:
    yield from [vars(module)["forward"]] if "forward" in vars(module) else []
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks):
        yield from hooks.values()


def _home(function: Any) -> str:
    """The module that a function was written in, which `functools.wraps` hides."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    return f"{getattr(function, '__globals__', {}).get('__name__', type(function).__module__)}."
