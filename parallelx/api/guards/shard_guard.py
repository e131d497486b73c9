"""Puts a split model's shards under the rules of `shard_ops` while a script has them in its hands.

Between calls of the model, each shard has a subclass of its own class, which intercepts torch's functions. For a call
or an optimizer's step it gets its class back, so those run on plain parameters and pay nothing for each operation.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import handle_torch_function

from parallelx.api.guards.shard_ops import INITIALISERS, STAMP, Mark, Operation, Region, name_of
from parallelx.errors import UserError
from parallelx.models.structure import lookup, owner
from parallelx.parallel.model import ParallelModel
from parallelx.utils.internals import in_backward
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import tensors

_MARK = "_shard_mark"
_GUARDS: weakref.WeakSet["ShardGuard"] = weakref.WeakSet()
# Whoever has lifted the guards: calls of a model, and optimizers in their step.
_LIFTED_BY: list[object] = []


class ShardGuard:
    """Guards one model's shards, and lists an empty placeholder for each parameter of another pipeline stage.

    So `parameters()` has one device's names in one device's order on every rank, and a choice by position holds.
    """

    def __init__(self, model: ParallelModel, order: dict[nn.Module, dict[str, bool]]) -> None:
        """`order` has the names of each module's parameters before the split, and whether they were trained."""
        _route_initialisers()
        self._marked: list[tuple[torch.Tensor, Mark]] = []
        self._placeholders: dict[nn.Module, dict[str, nn.Parameter]] = {}
        self._order = order
        # The placeholders' gradients, which are there only for a script to see.
        self._set_aside: dict[torch.Tensor, torch.Tensor | None] = {}
        mesh, placement = model.mesh, model.placement
        for name, place in placement.places.items():
            region = Region(place, mesh.tensor.rank, mesh.expert.rank, is_elsewhere=name not in placement.held)
            tensor = lookup(model.module, name)
            if region.is_elsewhere:
                self._marked.append((tensor, Mark(region, "absent")))
                tensor = self._add_placeholder(model.module, region, tensor)
            if region.needs_other_ranks or isinstance(tensor, DTensor):
                self._marked.append((tensor, Mark(region, "stored")))
        for module in model.modules():
            if not self._placeholders.keys().isdisjoint(module.modules()):
                vars(module)["named_parameters"] = functools.partial(self._named_parameters, module)
        _GUARDS.add(self)
        if not _LIFTED_BY:
            self.apply()

    def apply(self) -> None:
        for placeholder, gradient in self._set_aside.items():
            placeholder.grad = gradient
        for tensor, mark in self._marked:
            _mark(tensor, mark)

    def lift(self) -> None:
        for tensor, _ in self._marked:
            _unmark(tensor)
            if tensor.is_leaf and tensor.grad is not None:
                _unmark(tensor.grad)
        for placeholder in self._set_aside:
            self._set_aside[placeholder], placeholder.grad = placeholder.grad, None

    @property
    def placeholders(self) -> list[torch.Tensor]:
        return list(self._set_aside)

    @property
    def has_gradients(self) -> bool:
        return any(gradient is not None for gradient in self._set_aside.values())

    def set_gradients(self, *, are_there: bool) -> None:
        """Give the trained placeholders an empty gradient after a step, as an update by hand expects, or none."""
        for each in self._set_aside:
            self._set_aside[each] = torch.empty_like(each) if are_there and each.requires_grad else None

    def _add_placeholder(self, root: nn.Module, region: Region, absent: torch.Tensor) -> nn.Parameter:
        holders = [owner(root, alias) for alias in region.place.names]
        is_trained = self._order[holders[0][0]][holders[0][1]]
        placeholder = nn.Parameter(absent.new_empty([0] * max(absent.ndim, 1)), is_trained)
        for module, attribute in holders:
            self._placeholders.setdefault(module, {})[attribute] = placeholder
        self._set_aside[placeholder] = None
        return placeholder

    def _named_parameters(self, module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        if _LIFTED_BY:
            return type(module).named_parameters(module, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            for each in self._placeholders.keys() & module.modules():
                known = each._parameters | self._placeholders[each]
                ordered = {name: known[name] for name in self._order[each] if name in known} | known
                stack.enter_context(temporarily(each, _parameters=ordered))
            return iter(list(type(module).named_parameters(module, *args, **kwargs)))


def lift_guards(holder: object) -> None:
    if not _LIFTED_BY:
        for guard in list(_GUARDS):
            guard.lift()
    _LIFTED_BY.append(holder)


def restore_guards(holder: object) -> None:
    if holder not in _LIFTED_BY:
        return
    _LIFTED_BY.remove(holder)
    if not _LIFTED_BY:
        for guard in list(_GUARDS):
            guard.apply()


def guards_are_lifted() -> bool:
    return bool(_LIFTED_BY)


@contextlib.contextmanager
def guards_lifted() -> Iterator[None]:
    lift_guards(holder := object())
    try:
        yield
    finally:
        restore_guards(holder)


def call_guarded(function: Callable, *args: Any, **kwargs: Any) -> Any:
    """Call a function of the user's, such as a hook, with the guards in place, whoever has lifted them."""
    holders = list(_LIFTED_BY)
    for holder in holders:
        restore_guards(holder)
    try:
        return function(*args, **kwargs)
    finally:
        for holder in holders:
            lift_guards(holder)


def _mark(tensor: torch.Tensor, mark: Mark) -> None:
    if type(tensor) in (torch.Tensor, nn.Parameter, DTensor):
        vars(tensor)[_MARK] = mark
        tensor.__class__ = _guarded(type(tensor))


def _unmark(tensor: torch.Tensor) -> Mark | None:
    if mark := vars(tensor).pop(_MARK, None):
        tensor.__class__ = type(tensor).__bases__[0]
    return mark


@functools.cache
def _guarded(base: Any) -> type:
    def routed(method: Callable) -> Callable:
        """These methods of a parameter do not ask `__torch_function__`."""
        return lambda self, *args, **kwargs: _intercept(type(self), method, (), (self, *args), kwargs)

    def to_local(self: Any, **options: Any) -> torch.Tensor:
        with _unmarked([self]):
            return self.to_local(**options) if base is DTensor else self.view_as(self)

    def pickled(self: Any, protocol: int) -> Any:
        """A plain tensor with a stamp. Pickle reads the attributes later, so it gets a dict of its own."""
        with _unmarked([self]) as marks:
            attributes, mark = vars(self), marks[id(self)]
            self.__dict__ = attributes | ({STAMP: mark.region.stamp} if mark.is_aligned else {})
            try:
                return self.__reduce_ex__(protocol)
            finally:
                self.__dict__ = attributes

    members = {name: routed(getattr(base, name)) for name in ("__deepcopy__", "__repr__")}
    members |= {"to_local": to_local, "__reduce_ex__": pickled}
    return type(base.__name__, (base,), {"__slots__": (), "__torch_function__": classmethod(_intercept), **members})


@contextlib.contextmanager
def _unmarked(operands: list[torch.Tensor]) -> Iterator[dict[int, Mark]]:
    marked = [(each, mark) for each in operands if (mark := _unmark(each))]
    try:
        yield {id(each): mark for each, mark in marked}
    finally:
        for each, mark in marked:
            _mark(each, mark)


def _intercept(_: type, func: Callable, __: Any, args: tuple = (), kwargs: Any = None) -> Any:
    kwargs, name = kwargs or {}, name_of(func)
    if name == "grad" and (len(args) == 1 or args[1] is None):
        return _access_gradient(func, *args)
    with _unmarked(tensors((args, kwargs))) as marks:
        if _LIFTED_BY or in_backward():
            return func(*args, **kwargs)
        if name in ("dim", "ndimension", "numel", "size", "shape") and _is_called_by_an_initialiser():
            raise UserError(
                "This initialiser would scale by the shape of one rank's shard. Call it as torch.nn.init.NAME after "
                "parallelize, or initialise before."
            )
        if not name.startswith("_foreach_"):
            outcomes = [Operation(func, args, kwargs, marks).run()]
        else:
            outcomes = [Operation(func, _item(args, at), kwargs, marks).run() for at in range(len(args[0]))]
    for result, mark in outcomes:
        if mark:
            for tensor in tensors(result):
                _mark(tensor, mark)
    if not name.startswith("_foreach_"):
        return outcomes[0][0]
    return [each for result, _ in outcomes for each in result or ()]


def _access_gradient(func: Callable, tensor: torch.Tensor, *value: None) -> torch.Tensor | None:
    """Read or clear `tensor.grad`. `zero_grad` does both for every parameter in every step, so this way is short."""
    mark: Any = _unmark(tensor)
    gradient = func(tensor, *value)
    _mark(tensor, mark)
    if gradient is not None and not (_LIFTED_BY or in_backward()):
        _mark(gradient, mark)
    return gradient


def _item(args: tuple, at: int) -> tuple:
    """The arguments of a `_foreach_` function for one of its tensors."""
    return tuple([each[at]] if isinstance(each, list | tuple) else each for each in args)


def _is_called_by_an_initialiser() -> bool:
    """Whether one of torch.nn.init has got past `_route_initialisers`, by a reference from before that."""
    frame: Any = inspect.currentframe()
    return frame.f_back.f_back is not None and frame.f_back.f_back.f_globals is vars(nn.init)


@functools.cache
def _route_initialisers() -> None:
    """Have torch's initialisers ask the guard before they read a shape. For other tensors they stay as they are."""

    def routed(initialiser: Callable) -> Callable:
        @functools.wraps(initialiser)
        def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if _MARK in vars(tensor):
                return handle_torch_function(initialiser, (tensor,), tensor, *args, **kwargs)
            return initialiser(tensor, *args, **kwargs)

        return call

    for name in INITIALISERS:
        setattr(nn.init, name, routed(getattr(nn.init, name)))
