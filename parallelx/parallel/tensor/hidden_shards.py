"""Stops a model from computing with a split layer's weight anywhere but in that layer's `forward`.

A plan is proved on the paths that the sketch takes. Another path, such as a kernel that runs only on a GPU, would take
one rank's shard for the whole weight, and leave out the layer's collectives.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallelx.errors import UserError
from parallelx.models.structure import block_names, join, transformers_model
from parallelx.planning.plan import TensorPlan
from parallelx.utils.hooks import forward_of
from parallelx.utils.trees import map_tensors, tensors

_METADATA = {"dtype", "device", "shape", "ndim", "layout", "requires_grad", "size", "dim", "numel", "element_size"}
# With a number for the other operand, these do to a shard what they would to the whole.
_IN_PLACE = {"clamp_", "mul_", "div_"}


def hide_shards(model: nn.Module, plan: TensorPlan) -> None:
    """While a block runs, its split layers show their parameters to themselves alone. Likewise the model's others."""
    layers: dict[nn.Module, _Layer] = {}
    cuts = plan.cuts()
    for name in plan.layers():
        if (module := model.get_submodule(name)) not in layers:
            layers[module] = _Layer(module, name, [key for key in module._parameters if join(name, key) in cuts])
    outside = dict(layers)
    for block in map(model.get_submodule, block_names(model)):
        _hide_during(block, [layers[module] for module in block.modules() if module in layers and module is not block])
        for module in block.modules():
            outside.pop(module, None)
    _hide_during(transformers_model(model), list(outside.values()))


class _Layer:
    """Hides a layer's shards behind attributes of the same names, which its `forward` and hooks see past."""

    def __init__(self, module: nn.Module, name: str, cut: list[str]) -> None:
        self._module, self.is_hidden = module, False
        self._stand_ins = {key: _Hidden.of(module, key, name) for key in cut}
        module.forward = self._showing(forward_of(module))
        module._call_impl = self._showing(module._call_impl)  # type: ignore[method-assign]

    def _showing(self, forward: Callable) -> Callable:
        @functools.wraps(forward)
        def showing(*args: Any, **kwargs: Any) -> Any:
            if not self.is_hidden:
                return forward(*args, **kwargs)
            self.show()
            try:
                return forward(*args, **kwargs)
            finally:
                self.hide()

        return showing

    def hide(self) -> None:
        self.is_hidden = True
        for key, stand_in in self._stand_ins.items():
            # What another stage holds is no parameter here, and is NaN already.
            if key in self._module._parameters:
                self._module.__dict__[key] = stand_in

    def show(self) -> None:
        self.is_hidden = False
        for key in self._stand_ins:
            if key in self._module._parameters:
                self._module.__dict__.pop(key, None)


def _hide_during(module: nn.Module, layers: list[_Layer]) -> None:
    forward = forward_of(module)

    @functools.wraps(forward)
    def hiding(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        for layer in layers:
            layer.hide()
        try:
            return forward(*args, **kwargs)
        finally:
            for layer in layers:
                layer.show()

    if layers:
        module.forward = hiding


class _Hidden(torch.Tensor):
    """Answers for a parameter's dtype, device and shape, and raises for its values. A raw kernel finds it empty."""

    module: nn.Module
    key: str
    layer: str

    @classmethod
    def of(cls, module: nn.Module, key: str, layer: str) -> "_Hidden":
        hidden = torch.empty(0).as_subclass(cls)
        hidden.module, hidden.key, hidden.layer = module, key, layer
        return hidden

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name in ("data", "detach"):
            return args[0]
        if name in _IN_PLACE and len(tensors((args, kwargs))) == 1:
            func(args[0].module._parameters[args[0].key].data, *args[1:], **(kwargs or {}))
            return args[0]
        is_metadata = name in _METADATA or name.startswith(("is_", "new_")) or name.endswith("_like")
        if not is_metadata and (name not in ("to", "type_as") or isinstance(args[0], cls)):
            hidden = next(each for each in tensors((args, kwargs)) if isinstance(each, cls))
            raise UserError(
                f"The model reads {hidden.layer}.{hidden.key} outside that layer's forward, on a path that the planner "
                "did not see, and would get only this rank's shard. Switch that path off, give example inputs that "
                f"take it, or remove the split of {hidden.layer} from plan.yaml and pass the file as parallel.plan."
            )
        args, kwargs = map_tensors(
            lambda each: each.module._parameters[each.key] if isinstance(each, cls) else each, (args, kwargs or {})
        )
        return func(*args, **kwargs)
