"""Sends a script's optimizer to the replay as it was built: its class, its attributes and its groups.

Constructor arguments need not be in the groups, and a script may change an attribute later, so the object itself is
pickled before each update. Its parameters go by name, and the replay puts its own tensors in their places.
"""

import collections
import functools
import io
import pickle
import types
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import nn

from parallelx.check.pickling import unpickled
from parallelx.errors import Unsupported
from parallelx.utils.optimizers import ELEMENTWISE

# What torch, a scheduler, a GradScaler or accelerate has put on the object, and the replay must do without.
_NOT_SENT = ("state", "param_groups", "step", "grad_scale", "found_inf")


@dataclass(frozen=True)
class PickledOptimizer:
    kind: bytes
    contents: bytes

    def build(self, parameters: dict[str, torch.Tensor], settings: dict[str, dict[str, Any]]) -> torch.optim.Optimizer:
        """The optimizer, without state, for `parameters`. One that its groups lack gets a group with its `settings`."""
        optimizer = object.__new__(pickle.loads(self.kind))
        optimizer.state = collections.defaultdict(dict)
        # A parameter that is not being replayed is an empty one, which gets no gradient.
        known = collections.defaultdict(nn.Parameter, parameters)
        attributes = unpickled(self.contents, functools.partial(_resolve, optimizer, known))
        torch.optim.Optimizer.__setstate__(optimizer, attributes)
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for name, parameter in parameters.items():
            if parameter not in held:
                optimizer.param_groups.append(optimizer.defaults | settings[name] | {"params": [parameter]})
        return optimizer


def dump_class(kind: type) -> bytes:
    """The `kind` of a PickledOptimizer. A script's class goes with the globals that it names, but for a model."""
    file = io.BytesIO()
    _ClassPickler(file).dump(kind)
    return file.getvalue()


def dump_optimizer(optimizer: Any, groups: list[dict[str, Any]], names: dict[int, str]) -> bytes:
    """The `contents` of a PickledOptimizer. `names` are those of the parameters, by their ids."""
    if type(optimizer) in ELEMENTWISE:
        # Each parameter's settings say all, also where an engine has put flat buffers into the groups.
        attributes = {"defaults": optimizer.defaults, "param_groups": []}
    else:
        attributes = {key: value for key, value in vars(optimizer).items() if _is_sent(key)} | {"param_groups": groups}
    file = io.BytesIO()
    _Pickler(file, optimizer, names).dump(attributes)
    return file.getvalue()


def _is_sent(attribute: str) -> bool:
    return attribute not in _NOT_SENT and not attribute.endswith("_hooks") and not attribute.startswith("_accelerate")


class _ClassPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (_AbsentModel, ()) if isinstance(value, nn.Module) else super().reducer_override(value)


class _AbsentModel:
    """A copy of the model would hold other tensors than those that the replay steps."""

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(
            f"The optimizer's step reads `{name}` of a global model, which the replay does not have. "
            "Keep the parameters that it needs as attributes of the optimizer."
        )


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, optimizer: Any, names: dict[int, str]) -> None:
        super().__init__(file)
        self._optimizer, self._names = optimizer, names

    def persistent_id(self, value: Any) -> tuple | None:
        if value is self._optimizer:
            return ("optimizer",)
        if value is self._optimizer.state:
            return ("state",)
        # bitsandbytes, for one, looks up a parameter's own settings by its id.
        if type(value) is int and value in self._names:
            return ("id", self._names[value])
        if id(value) in self._names or isinstance(value, nn.Parameter):
            marks = {key: each for key, each in vars(value).items() if type(each) in (bool, int, float, str)}
            return ("parameter", self._names.get(id(value), str(id(value))), marks)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            # Only its own parameters, by which bitsandbytes knows the embeddings that Trainer keeps in 32 bits.
            return types.SimpleNamespace, (), dict(value.named_parameters(recurse=False))
        if isinstance(value, torch.Tensor) and getattr(value, "is_paged", False):
            return torch.empty, (0,)
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return torch.as_tensor, (value.detach().cpu(),)
        return super().reducer_override(value)


def _resolve(optimizer: Any, parameters: dict[str, torch.Tensor], key: tuple) -> Any:
    match key:
        case ("optimizer",):
            return optimizer
        case ("state",):
            return optimizer.state
        case ("id", name):
            return id(parameters[name])
    _, name, marks = key
    vars(parameters[name]).update(marks)
    return parameters[name]
