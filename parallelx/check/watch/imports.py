"""Changes a library's functions once the script imports it. A process that never does so pays nothing."""

import collections
import functools
import importlib.abc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module before any other code can take names from it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _finder().actions[name].append(action)


def wrap(path: str, around: Callable[..., Any]) -> None:
    """Have calls of `module:name` go to `around`, with the original first. Passes over a name that is missing."""
    module_name, _, name = path.partition(":")

    def replace(module: Any) -> None:
        *owners, attribute = name.split(".")
        owner = functools.reduce(lambda holder, key: getattr(holder, key, None), owners, module)
        if (original := getattr(owner, attribute, None)) is not None:

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return around(original, *args, **kwargs)

            setattr(owner, attribute, wrapper)

    after_import(module_name, replace)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = collections.defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._finder.actions.pop(module.__name__, []):
            action(module)


@functools.cache
def _finder() -> _Finder:
    sys.meta_path.insert(0, finder := _Finder())
    return finder
