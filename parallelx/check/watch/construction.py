"""Notes what a script does to its modules while it builds and shards them, which no later look at them would show."""

import collections
import weakref
from collections.abc import Callable
from typing import Any

from parallelx.check.watch.imports import after_import, wrap


class Construction:
    def __init__(self) -> None:
        # The slots of each parameter that had several, as (module, attribute).
        self.ties: list[list[tuple[Any, str]]] = []
        # By a module's id: the whole numbers that the script has divided, as it does its heads for tensor ranks.
        self._divided: dict[int, tuple[weakref.ref, dict[str, int]]] = {}
        self._restore: Callable[[], object] = lambda: None

    def install(self) -> None:
        wrap("torch.nn.modules.module:Module.to_empty", self._to_empty)
        wrap("torch.distributed.tensor.parallel.api:parallelize_module", self._noting_ties)
        after_import("torch.nn.modules.module", lambda module: self._watch_attributes(module.Module))

    def end(self) -> None:
        """Training has begun, and a compiler must find torch's own `__setattr__`."""
        self._restore()

    def undivided(self, ranks: int) -> dict[Any, dict[str, int]]:
        """The earlier values of the attributes that have been divided by `ranks`."""
        alive = ((module, values) for weak, values in self._divided.values() if (module := weak()) is not None)
        return {
            module: {name: whole for name, whole in values.items() if whole == ranks * vars(module).get(name, 0)}
            for module, values in alive
        }

    def _watch_attributes(self, kind: Any) -> None:
        original = kind.__setattr__

        def __setattr__(module: Any, name: str, value: Any) -> None:
            if type(value) is int and type(old := vars(module).get(name)) is int and old > value:
                self._divided.setdefault(id(module), (weakref.ref(module), {}))[1].setdefault(name, old)
            original(module, name, value)

        def restore() -> None:
            if kind.__setattr__ is __setattr__:
                kind.__setattr__ = original

        kind.__setattr__, self._restore = __setattr__, restore

    def _to_empty(self, original: Callable, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Fill the new memory with NaN. Fresh pages hold zeros, which would pass for weights."""
        self._noting_ties(original, module, *args, **kwargs)
        recurse = kwargs.get("recurse", True)
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            if tensor.is_floating_point() and not tensor.is_meta:
                tensor.detach().fill_(float("nan"))
        return module

    def _noting_ties(self, original: Callable, module: Any, *args: Any, **kwargs: Any) -> Any:
        slots = collections.defaultdict(list)
        for each in module.modules():
            for name, parameter in each._parameters.items():
                if parameter is not None:
                    slots[id(parameter)].append((weakref.ref(each), name))
        self.ties += [each for each in slots.values() if len(each) > 1]
        return original(module, *args, **kwargs)
