"""Changes a library's functions once the script imports it. A process that never does so pays nothing.

A hook whose name is gone would go off in silence, and the check would judge what it had not seen. So it is reported.
"""

import collections
import functools
import importlib.abc
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from parallelx.errors import Unsupported

# The names that came with a later version of their library than the oldest that can be watched. An older version has
# nothing there to hook. In any other, a name that is missing is reported.
_SINCE = {
    "torch.distributed.tensor.experimental._context_parallel._attention": (2, 10),
    "transformers.utils.output_capturing": (5, 2),
    "deepspeed.runtime.engine.torch_autocast_z0_gradscaler": (0, 19),
    "deepspeed.runtime.zero.stage_1_and_2.torch_autocast_gradscaler": (0, 18),
    "deepspeed.runtime.zero.stage3.torch_autocast_gradscaler": (0, 18),
    "deepspeed.runtime.fp16.fused_optimizer.loss_scale_config": (0, 19),
    "deepspeed.runtime.fp16.unfused_optimizer.loss_scale_config": (0, 19),
}


def when_missing(report: Callable[[str], object]) -> None:
    """Have `report` called with a sentence about each name that a library turns out to lack."""
    _finder().report = report


def after_import(path: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module of `module[:name]` before any other code can take names from it."""
    name, _, needed = path.partition(":")
    library, _, inner = name.partition(".")

    def find_source(package: ModuleType) -> None:
        # A folder without __init__.py, such as one of W&B's runs, can be imported in a missing library's place.
        if package.__file__:
            source = os.path.join(os.path.dirname(package.__file__), *inner.split("."))
            if not (os.path.isdir(source) or os.path.exists(f"{source}.py")):
                _report(name)

    def act(module: ModuleType) -> None:
        try:
            action(module)
        except AttributeError as error:
            _report(f"{name}:{needed or error.name or error}")

    if inner:
        _after_import(library, find_source)
    _after_import(name, act)


def expect_mention(path: str) -> None:
    """Expect the source of `module:name` to mention that name.

    This is for an attribute that only some objects have. There its absence tells nothing, so a rename would not show.
    """
    name = path.partition(":")[2]

    def search(module: ModuleType) -> None:
        if not re.search(rf"\b{name}\b", Path(str(module.__file__)).read_text(encoding="utf-8")):
            _report(path)

    after_import(path, search)


def lacks(library: str, name: str) -> str:
    """The sentence that says that the installed `library` has no `name`."""
    version = _version_text(library) or "(unknown version)"
    return (
        f"{library} {version} has no {name}, which the check needs in order to watch the script. "
        f"Upgrade parallelx, or run the script with a version of {library} that it supports."
    )


@functools.cache
def version_of(library: str) -> tuple[int, ...]:
    """The installed library's major and minor version; empty if it is unknown."""
    return tuple(map(int, re.findall(r"\d+", _version_text(library))[:2]))


def _version_text(library: str) -> str:
    # Every Python of the command loads this module, and few need that one.
    import importlib.metadata

    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return ""


def wrap(path: str, around: Callable[..., Any]) -> None:
    """Have calls of `module:name` go to `around`, with the original first."""
    *owners, attribute = path.partition(":")[2].split(".")

    def replace(module: Any) -> None:
        owner = functools.reduce(getattr, owners, module)
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, attribute, wrapper)

    after_import(path, replace)


def _after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _finder().actions[name].append(action)


def _report(path: str) -> None:
    name = path.replace(":", ".")
    library = name.partition(".")[0]
    since = next((version for start, version in _SINCE.items() if name.startswith(start)), ())
    if not () < version_of(library) < since:
        _finder().report(lacks(library, name))


def _raise(reason: str) -> None:
    raise Unsupported(reason)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = collections.defaultdict(list)
        self.report: Callable[[str], object] = _raise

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
