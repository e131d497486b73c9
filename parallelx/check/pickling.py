"""Sends a script's own objects to the replay, which is a fresh process of the same Python."""

import contextlib
import enum
import functools
import inspect
import io
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from parallelx.errors import Unsupported, first_line

# What runs a training, and has no part in what a model computes.
_MACHINERY = (
    *("torch.distributed", "torch._dynamo", "torch.optim", "torch.utils.data", "transformers.trainer"),
    *("accelerate", "deepspeed", "parallelx", "wandb"),
)
# These are libraries also where they run from a checkout, or from the hub's cache of a model's own code.
_LIBRARIES = ("torch", "transformers", "transformers_modules", "peft", "trl", "accelerate", "deepspeed", "parallelx")
_ALWAYS_SENT = (type, types.FunctionType, types.ModuleType, enum.Enum)


def pickled(value: Any, kind: type, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> bytes:
    """Pickle `value`, which refers to the class `kind`."""
    send_by_value_if_own(kind)
    with contextlib.ExitStack() as restore:
        # torch wraps an optimizer's `step` in one that calls all hooks, the watcher's among them.
        for base in (each for each in kind.__mro__ if hasattr(vars(each).get("step"), "hooked")):
            restore.callback(setattr, base, "step", step := vars(base)["step"])
            base.step = step.__wrapped__  # type: ignore[attr-defined]
        try:
            return dumps(value)
        except OSError:
            raise
        except Exception as error:
            raise Unsupported(f"{kind.__name__} cannot be pickled for the replay ({first_line(error)}).") from error


def send_by_value_if_own(definition: Any) -> None:
    """Have a class, a function or a module from the script's own files pickled by value, as it is now.

    Importing the script would start its training, and importing its other files would lose what it has set in them.
    """
    is_module = isinstance(definition, types.ModuleType)
    module = sys.modules.get(definition.__name__ if is_module else getattr(definition, "__module__", None) or "")
    if module is not None and is_own(module):
        cloudpickle.register_pickle_by_value(module)


def is_own(module: types.ModuleType) -> bool:
    """Whether it is one of the script's files, and no installed library's."""
    if module.__name__ in ("__main__", "__mp_main__") or getattr(vars(module).get("__spec__"), "_initializing", False):
        return True
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or module.__name__.partition(".")[0] in _LIBRARIES:
        return False
    return "-packages" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def home_of(value: Any) -> str:
    """The module that a function was written in, which `functools.wraps` hides; or that of a class, or an object's."""
    while isinstance(value, functools.partial) and type(value) is functools.partial:
        value = value.func
    if inspect.ismethod(value):
        value = value.__self__ if isinstance(value.__self__, type) else value.__func__
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_from(value: Any, packages: tuple[str, ...]) -> bool:
    return f"{home_of(value)}.".startswith(tuple(f"{package}." for package in packages))


def is_machinery(value: Any) -> bool:
    return is_from(value, _MACHINERY)


class LenientPickler(cloudpickle.Pickler):
    """Puts None in the place of the training's machinery, and of what cannot be pickled, such as a lock or a file.

    A class goes with all the globals that its methods name, of which its forward needs few. One that it does need
    raises in the replay. `reference` gives the persistent id of a value, or None.
    """

    def __init__(self, reference: Callable[[Any], Any]) -> None:
        super().__init__(file := io.BytesIO())
        self._file, self._reference = file, reference

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        return self._reference(value)

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), _ALWAYS_SENT):
            send_by_value_if_own(value)
            return super().reducer_override(value)
        if inspect.ismethod(value) and isinstance(value.__self__, type):
            # Such as a function's `apply`, whose place a hook has taken here.
            return getattr, (value.__self__, value.__name__)
        if type(value).__name__ == "CustomOpDef":
            parts = value._qualname, value._schema, value._init_fn, value._backward_fn, value._setup_context_fn
            return _custom_operator, parts
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            return type(None), ()
        if type(value) in self.dispatch_table:
            return NotImplemented
        if not isinstance(value, functools.partial) and is_machinery(value):
            return type(None), ()
        try:
            return value.__reduce_ex__(self.proto)
        except Exception:
            return type(None), ()


def _custom_operator(name: str, schema: str, forward: Any, backward: Any, setup_context: Any) -> Any:
    """Define one of the script's `torch.library.custom_op`s again."""
    written = re.findall(r"!\)\S* (\w+)", schema)
    operator = torch.library.custom_op(name, forward, mutates_args=written, schema=schema)
    if backward:
        operator.register_autograd(backward, setup_context=setup_context)
    return operator


def unpickled(contents: bytes, resolve: Callable[[Any], Any]) -> Any:
    """`resolve` gives the value behind each persistent id."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return resolve(key)

    return Unpickler(io.BytesIO(contents)).load()
