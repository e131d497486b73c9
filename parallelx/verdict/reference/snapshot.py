"""The code that a model runs, as it was at one moment.

A copy of a model shares its classes, the functions that those call, and torch itself. A wrong kernel that a script
puts in one of these places later would run in the reference too, and pass. A job's reference needs no snapshot: it runs
in a process that no patch has touched.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, MutableMapping
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils import _python_dispatch
from transformers.utils.generic import GeneralInterface

from parallelx.errors import UserError
from parallelx.utils.code import is_users_module, names_in

_MISSING = object()
_MODE_STACKS: list[tuple[Any, Any]] = [
    (torch.overrides._get_current_function_mode_stack, torch.overrides._pop_mode_temporarily),
    (_python_dispatch._get_current_dispatch_mode_stack, _python_dispatch._pop_mode_temporarily),
]
_ATEN_KERNEL = re.compile(r"aten/.*/(Autograd|(Autograd)?(CPU|CUDA))")


class CodeSnapshot:
    """Follows a model's classes to the methods, functions and registry entries that their code names."""

    def __init__(self) -> None:
        # The libraries whose code is followed, beside the user's own.
        self._packages = {"transformers", "peft"}
        self._classes: dict[type, dict[str, Any]] = {torch.Tensor: dict(vars(torch.Tensor))}
        self._functions: dict[FunctionType, Any] = {}
        # By the id of a module's namespace or of a registry: that table, and its entries.
        self._tables: dict[int, tuple[MutableMapping, dict[Any, Any]]] = {}
        self._global_hooks = {key for hooks in _global_hooks() for key in hooks}
        self._modes = [mode for stack, _ in _MODE_STACKS for mode in stack()]
        self._kernels = set(torch.library._impls)

    def add(self, model: nn.Module) -> None:
        """Take in the code of this model. What is in the snapshot already stays as it is there."""
        modules = list(model.modules())
        self._packages |= {_package(type(module).__module__) for module in modules} - {"torch", "parallelx"}
        waiting: list[Any] = [type(module) for module in modules]
        for module in modules:
            waiting += [value for value in vars(module).values() if callable(value)]
            waiting += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        seen: dict[int, Any] = {}
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen[id(value)] = value
                waiting.extend(self._take(value))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Take out every patch that has been made since the snapshot, and put it back after the block."""
        if name := next(filter(_ATEN_KERNEL.fullmatch, torch.library._impls - self._kernels), None):
            raise UserError(
                f"The kernel {name} was replaced through torch.library after parallelize, and the reference would run "
                "it too. Use `parallelx check`, whose reference has a process of its own."
            )
        with contextlib.ExitStack() as undo:
            for stack, suspend_last in _MODE_STACKS:
                while stack() and stack()[-1] not in self._modes:
                    undo.enter_context(suspend_last())
            if torch._C._autograd._top_saved_tensors_default_hooks(True):
                undo.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
            for kind in self._classes:
                for name, original in self._replaced_in(kind).items():
                    undo.enter_context(mock.patch.object(kind, name, original, create=True))
            for function, code in self._functions.items():
                if function.__code__ is not code:
                    undo.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = code
            for table, entries in self._tables.values():
                for key, original in entries.items():
                    if (patch := table.get(key, _MISSING)) is not original:
                        undo.callback(_put_back, table, key, patch)
                        table[key] = original
            for hooks in _global_hooks():
                if not hooks.keys() <= self._global_hooks:
                    earlier = {key: hook for key, hook in hooks.items() if key in self._global_hooks}
                    undo.enter_context(mock.patch.dict(hooks, earlier, clear=True))
            yield

    def _take(self, value: Any) -> Iterable[Any]:
        """Note what a class, function or registry holds, and return the code that it leads to."""
        kind = type(value)
        if issubclass(kind, type):
            if not self._follows(value.__module__):
                return ()
            return [*self._classes.setdefault(value, dict(vars(value))).values(), *value.__bases__]
        if kind is FunctionType:
            return self._take_function(value)
        if kind is dict or issubclass(kind, GeneralInterface):
            return self._take_entries(value, [key for key in list(value) if callable(value[key])])
        if issubclass(kind, property):
            return [value.fget]
        if issubclass(kind, staticmethod | classmethod) or inspect.ismethod(value):
            return [value.__func__]
        if issubclass(kind, functools.partial):
            return [value.func, *value.args]
        # The `kernels` library wraps a function in a module of its own.
        return [kind, vars(kind).get("forward")] if callable(value) else ()

    def _take_function(self, function: FunctionType) -> Iterable[Any]:
        # A decorator from anywhere may hold the model's own function.
        found = [vars(function).get("__wrapped__"), *closure_of(function)]
        if not self._follows(function.__globals__.get("__name__", "")):
            return found
        names = names_in(self._functions.setdefault(function, function.__code__))
        # `nn.functional.silu` leads through two modules, and each part of it is among the names.
        namespaces = [function.__globals__]
        for namespace in namespaces:
            named = {name: namespace[name] for name in names if name in namespace}
            self._take_entries(namespace, [name for name, value in named.items() if callable(value)])
            found += named.values()
            for module in (value for value in named.values() if issubclass(type(value), ModuleType)):
                is_known = any(vars(module) is each for each in namespaces)
                if not is_known and (_package(module.__name__) == "torch" or self._follows(module.__name__)):
                    namespaces.append(vars(module))
        return found

    def _take_entries(self, table: MutableMapping, keys: list[Any]) -> list[Any]:
        entries = self._tables.setdefault(id(table), (table, {}))[1] if keys else {}
        return [entries.setdefault(key, table[key]) for key in keys]

    def _follows(self, module: Any) -> bool:
        if not isinstance(module, str):
            return False
        is_layer = module.startswith(("torch.nn.modules.", "torch.nn.functional"))
        return is_layer or _package(module) in self._packages or is_users_module(module)

    def _replaced_in(self, kind: type) -> dict[str, Any]:
        """The methods that the class had or inherited, and that it has lost or overridden since."""
        before, now = self._classes[kind], vars(kind)
        tables = [self._classes.get(base, vars(base)) for base in kind.__mro__]
        replaced = {}
        for name in {*before, *now}:
            if now.get(name, _MISSING) is not before.get(name, _MISSING):
                original = next((table[name] for table in tables if name in table), None)
                if callable(original) or hasattr(original, "__get__"):
                    replaced[name] = original
        return replaced


def closure_of(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents


def _put_back(table: MutableMapping, key: Any, patch: Any) -> None:
    """In one of transformers' registries, an entry that is set hides the registered one until it is deleted."""
    del table[key]
    if table.get(key, _MISSING) is not patch:
        table[key] = patch


def _global_hooks() -> list[dict[int, Any]]:
    """torch's tables of the hooks that run for every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def _package(module: str) -> str:
    return module.partition(".")[0]
