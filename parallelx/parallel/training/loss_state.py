"""Finds out whether a user's loss may be computed one micro-batch at a time: by trial calls, and by its state.

One device calls a loss once in a step. A loss with state, such as a count of steps or a running mean, must be called
once here too. So a step has to notice that state, and undo what its trial calls have done to it.
"""

import contextlib
import functools
import inspect
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from parallelx.data.batch import Batch
from parallelx.data.splitting import join_batches
from parallelx.errors import UserError
from parallelx.utils.code import LIBRARY_FOLDERS, is_our_module, is_users_module, names_in
from parallelx.utils.trees import map_tensors, tensors

STATEFUL = (
    "loss_fn keeps state between its calls that parallelx cannot restore, and a step may call it several times. "
    "Change that state outside loss_fn, once in a step."
)
# A snapshot is taken for every call, so it stays small. Of a longer container only the length is kept.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_VALUES = 512, 256, 2**16
_VALUES = (type(None), bool, int, float, complex, str, bytes)
# Calls the loss with an output and a batch, and takes back what that did. Returns None if the loss has raised.
TrialCall = Callable[[Any, Batch], Any]


class LossState:
    """A snapshot of what a function can reach: its closure, globals, defaults and object, and what those hold.

    It follows containers, tensors, arrays, generators, modules and the user's own classes. It leaves out libraries'
    other objects, such as a logger, and models.
    """

    def __init__(self, function: Callable | None, *, copies_tensors: bool) -> None:
        self._copies_tensors = copies_tensors
        # For each part, whether it is as it was, and how to make it so.
        self._parts: list[tuple[Callable[[], bool], Callable[[], object] | None]] = []
        seen: dict[int, Any] = {}
        waiting: deque[Any] = deque([function])
        while waiting and len(seen) < _MOST_OBJECTS:
            if not isinstance(value := waiting.popleft(), _VALUES) and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._take(value))
        self.models = [value for value in seen.values() if isinstance(value, nn.Module) and _is_model(value)]
        self.tensors = {key: value for key, value in seen.items() if isinstance(value, torch.Tensor)}

    @property
    def has_changed(self) -> bool:
        return not all(is_same() for is_same, _ in self._parts)

    def restore(self) -> None:
        for is_same, put_back in self._parts:
            if not is_same():
                if put_back is None:
                    raise UserError(STATEFUL)
                put_back()

    def _take(self, value: Any) -> Iterable[Any]:
        """Keep the value's own state, and return the values that it holds."""
        if isinstance(value, torch.Tensor):
            return self._take_tensor(value)
        if isinstance(value, torch.Generator):
            state = value.get_state()
            self._parts.append((lambda: value.get_state().equal(state), lambda: value.set_state(state)))
            return ()
        if isinstance(value, random.Random) or value is random:
            return () if isinstance(value, random.SystemRandom) else self._take_pickled(value.getstate, value.setstate)
        if isinstance(value, numpy.random.RandomState):
            return self._take_pickled(value.get_state, value.set_state)
        if isinstance(value, numpy.random.Generator):
            bits = value.bit_generator
            return self._take_pickled(lambda: bits.state, functools.partial(setattr, bits, "state"))
        if isinstance(value, numpy.ndarray) and value.size <= _MOST_VALUES and not value.dtype.hasobject:
            return self._take_pickled(value.copy, functools.partial(numpy.copyto, value))
        if isinstance(value, dict | list | set | deque):
            return self._take_container(value)
        if isinstance(value, tuple):
            return value[:_MOST_ITEMS]
        if isinstance(value, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.FunctionType):
            return self._take_function(value)
        if isinstance(value, type):
            return self._take_class(value) if is_users_module(value.__module__) else ()
        if isinstance(value, nn.Module):
            return () if _is_model(value) else [vars(value), type(value)]
        if isinstance(value, types.SimpleNamespace) or is_users_module(type(value).__module__):
            members = (
                item for kind in type(value).__mro__ if is_users_module(kind.__module__) for item in vars(kind).items()
            )
            slots = [name for name, each in members if inspect.ismemberdescriptor(each) and hasattr(value, name)]
            return [getattr(value, "__dict__", None), type(value), *(self._take_attribute(value, at) for at in slots)]
        return ()

    def _take_pickled(self, read: Callable[[], Any], write: Callable[[Any], object]) -> Iterable[Any]:
        """For a state with arrays or NaN in it, which `==` cannot compare."""
        before = pickle.dumps(state := read())
        self._parts.append((lambda: pickle.dumps(read()) == before, lambda: write(state)))
        return ()

    def _take_tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        if tensor.grad_fn is not None or tensor.is_inference():
            return ()
        versions = [tensor._version]
        copy = tensor.detach().clone() if self._copies_tensors else None

        def put_back() -> None:
            tensor.detach().copy_(copy)  # type: ignore[arg-type]
            versions.append(tensor._version)

        # `tensor.data = ...` counts no version.
        memory = tensor.detach() if type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_sparse else None
        if memory is not None:
            address = memory.data_ptr()
            self._parts.append((lambda: tensor.data_ptr() == address, lambda: setattr(tensor, "data", memory)))
        self._parts.append((lambda: tensor._version == versions[-1], put_back if self._copies_tensors else None))
        # Nor does `tensor.data.add_(...)`.
        if memory is not None and copy is not None and not tensor.is_meta:
            self._parts.append((lambda: memory.allclose(copy, rtol=0, atol=0, equal_nan=True), put_back))
        return ()

    def _take_container(self, container: Any) -> Iterable[Any]:
        if (length := len(container)) > _MOST_ITEMS and not isinstance(container, deque):
            shorten = (lambda: container.__delitem__(slice(length, None))) if isinstance(container, list) else None
            self._parts.append((lambda: len(container) == length, shorten))
            return container[-1:] if isinstance(container, list) else ()
        is_dict = isinstance(container, dict)

        def contents() -> list[Any]:
            return [*container, *container.values()] if is_dict else list(container)

        before = contents()
        values = before[length:] if is_dict else before
        if any(isinstance(each, torch.Tensor) and each.grad_fn and each.ndim for each in values):
            # A hook has left activations of this forward here, for the loss to take.
            return ()

        def put_back() -> None:
            container.clear()
            if is_dict:
                for key, value in zip(before[:length], values, strict=True):
                    container[key] = value
            elif isinstance(container, set):
                container.update(before)
            else:
                container.extend(before)

        self._parts.append((lambda: _are_same(contents(), before), put_back))
        return values[:_MOST_ITEMS]

    def _take_function(self, function: types.FunctionType) -> Iterable[Any]:
        held = [vars(function), function.__defaults__, function.__kwdefaults__]
        if function.__code__.co_filename.startswith(LIBRARY_FOLDERS) or is_our_module(
            function.__globals__.get("__name__", "")
        ):
            return [vars(function).get("__wrapped__")]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                held.append(self._take_attribute(cell, "cell_contents"))
        names = function.__globals__
        for name in names_in(function.__code__) & names.keys():
            value = names[name]
            put_back = functools.partial(names.__setitem__, name, value)
            self._parts.append((lambda name=name, value=value: _are_same([names[name]], [value]), put_back))  # type: ignore[misc]
            held.append(value)
        return held

    def _take_class(self, kind: type) -> Iterable[Any]:
        names = [name for name in vars(kind) if name == "__call__" or not name.startswith("__")]
        plain = [name for name in names if not hasattr(vars(kind)[name], "__get__")]
        methods = [getattr(vars(kind)[name], "__func__", vars(kind)[name]) for name in names if name not in plain]
        return [*(self._take_attribute(kind, name) for name in plain), *methods, *kind.__bases__]

    def _take_attribute(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        self._parts.append((lambda: _are_same([getattr(holder, name)], [value]), lambda: setattr(holder, name, value)))
        return value


class RefusingToRead(TorchFunctionMode):
    """Raises when code computes with what a hook has kept in a pass without gradients, from some of the rows."""

    def __init__(self, kept: Collection[int]) -> None:
        super().__init__()
        self._kept = kept

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(each) in self._kept for each in tensors((args, kwargs))):
            raise UserError(
                "loss_fn reads a tensor that a hook has kept, which has only some of the rows and no gradient. Ask for "
                "it as an output (output_hidden_states=True), or use the tensor axis without accumulation."
            )
        return func(*args, **(kwargs or {}))


def _is_model(module: nn.Module) -> bool:
    return any(isinstance(each, PreTrainedModel) for each in module.modules())


def _are_same(now: list[Any], before: list[Any]) -> bool:
    pairs = zip(now, before, strict=False)
    return len(now) == len(before) and all(
        one is other or (isinstance(one, _VALUES) and type(one) is type(other) and one == other) for one, other in pairs
    )


@torch.no_grad()
def changes_its_answer(call: TrialCall, output: Any, batch: Batch) -> torch.Tensor | bool:
    """Whether two calls with the same arguments, state and random numbers differ by more than rounding."""
    first, second = (tensors(call(map_tensors(torch.clone, output), batch)) for _ in range(2))
    if not (first and second and first[0].is_floating_point()):
        return False
    return ~first[0].isclose(second[0], rtol=8 * torch.finfo(first[0].dtype).eps, atol=0, equal_nan=True).all()


@torch.no_grad()
def adds_up(call: TrialCall, output: Any, batch: Batch, entries: list[str]) -> bool:
    """Whether the (total, count) of two rows that differ in their outputs and `entries` is the sum of each one's.

    It is not if such an entry is a table that happens to be as long as the batch, such as a weight for each class or
    domain, or if the loss normalises it over the rows.
    """
    first = batch.take(0, 1)
    second = first.with_options(**{name: _altered(first[name]) for name in entries if name in first})
    values = [
        call(map_tensors(functools.partial(_first_row, of=batch.rows, divisors=divisors), output), rows)
        for rows, divisors in ((first, [1]), (second, [2]), (join_batches([first, second]), [1, 2]))
    ]
    try:
        one, other, both = ([float(total), float(count)] for total, count in values)
    except (TypeError, ValueError, RuntimeError):
        return False
    rounding = max(1e-5, *(4 * torch.finfo(each.dtype).eps for each in tensors(output) if each.is_floating_point()))
    is_sum = all(abs(a + b - c) <= rounding * (abs(a) + abs(b)) for a, b, c in zip(one, other, both, strict=True))
    # Zeros, as for a row without labels, prove nothing.
    return is_sum and other[0] != 0


def _altered(value: torch.Tensor) -> torch.Tensor:
    """Other values that are likely to be valid too. Masks and tokens stay as they are."""
    if value.is_floating_point():
        return value / 2 + 0.1234
    return value // 2 if value.ndim == 1 and value.dtype != torch.bool else value


def _first_row(value: torch.Tensor, *, of: int, divisors: list[int]) -> torch.Tensor:
    """An output's first row, once for each divisor. The micro-batch may have no second one."""
    if not value.ndim or len(value) != of:
        return value.clone()
    return torch.cat([value[:1] / each if value.is_floating_point() else value[:1] for each in divisors])
