"""Sends a script's module to the replay as it was before it was wrapped, sharded or patched, and without its weights.

The replay imports a library's classes anew, and so gets their stock code. What the script has put in its place, and
the script's hooks, travel apart as patches.
"""

import collections
import contextlib
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from parallelx.check.pickling import LenientPickler, home_of, is_from, is_machinery, is_own, pickled, unpickled
from parallelx.check.values import is_flat_view
from parallelx.models.structure import adapter_state, has_parameters, join, lookup
from parallelx.verdict.record.tensor_file import Reader

WRAPPER_ATTRIBUTES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
# What these put on a model is meant to leave its results as they are.
_ENGINES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "parallelx", "wandb")
# Hooks from these are a part of the module, as weight norm's is.
_PARTS = ("torch.nn.utils", "transformers.models", "peft.tuners")
_HOOKS = {"_forward_pre_hooks": "register_forward_pre_hook", "_forward_hooks": "register_forward_hook"}
# accelerate keeps the `forward` that it wraps in the last two.
_FORWARDS = ("forward", "_original_forward", "_old_forward")
_SWITCHED_OFF = {"gradient_checkpointing": False, "_output_capturing_hooks_installed": False}
_SCALARS = (bool, int, float, str)

# A module and the name of one of its own parameters.
Slot = tuple[nn.Module, str]
# By a module's name, and then by an attribute's.
State = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Patch:
    """A hook of the script's, or its code in the place of a module's or a library's."""

    # Such as "the forward of model.norm".
    label: str
    is_hook: bool
    contents: bytes


@dataclass
class PickledModule:
    contents: bytes
    patches: list[Patch]
    # The tensors that are neither parameters nor buffers of the model.
    constants: list[Reader]
    # The modules whose class has been put in the place of one of a library's.
    swapped: list[str]
    # The modules of torch and transformers that define its classes.
    libraries: list[str]

    def build(self, tensor: Callable[[str], torch.Tensor], place: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """The module without patches. `tensor` gives a parameter or buffer by name, and `place` takes a constant."""

        def resolve(key: Any) -> torch.Tensor:
            return tensor(key) if isinstance(key, str) else place(self.constants[key]())

        with _kept_stock(self.libraries):
            return unpickled(self.contents, resolve)

    def apply(self, patches: list[Patch], model: nn.Module, place: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Put the patches on a model. Those of libraries hold only in a context, which the returned function makes."""

        def resolve(key: Any) -> Any:
            if isinstance(key, int):
                return place(self.constants[key]())
            return lookup(model, key) if key else model

        shared = []
        for patch in patches:
            with _kept_stock(self.libraries):
                holder, name, value, options = unpickled(patch.contents, resolve)
            if not isinstance(holder, nn.Module):
                shared.append((holder, name, value, options))
            elif patch.is_hook:
                getattr(holder, name)(value, **options)
            else:
                vars(holder)[name] = value

        @contextlib.contextmanager
        def with_shared() -> Iterator[None]:
            with contextlib.ExitStack() as undo:
                for holder, name, value, options in shared:
                    undo.enter_context(_patched(holder, name, value, **options))
                yield

        return with_shared


def _patched(holder: Any, name: str, value: Any, key: Any = None) -> contextlib.AbstractContextManager:
    """A context with `value` as a hook on all modules, as an attribute, or as the entry `key` of a registry."""
    if holder is None:
        return getattr(nn.modules.module, name)(value)
    if key is None:
        return mock.patch.object(holder, name, value, create=True)
    registry = getattr(holder, name)
    # transformers' interfaces keep what is set on them in a dict of their own.
    return mock.patch.dict(getattr(registry, "_local_mapping", registry), {key: value})


class Dequantised(nn.Linear):
    """Stands for a 4-bit layer, whose weight the replay has in the dtype that the layer computes in."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(self.weight.dtype)
        return nn.functional.linear(input.to(self.weight.dtype), self.weight, bias).to(input.dtype)


@dataclass
class ModuleSender:
    """`slots` are all of the model's parameters. `keep` stores a tensor, and `undivided` has attributes to put back."""

    model: nn.Module
    slots: list[Slot]
    keep: Callable[[torch.Tensor], Reader]
    undivided: Mapping[nn.Module, dict[str, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._modules = plain_modules(self.model)
        self._names = {id(module): name for name, module in reversed(self._modules.items())}
        self._constants: list[Reader] = []
        self._parameters = collections.defaultdict(list)
        # For each parameter and buffer, and for each placeholder of one.
        self._tensor_names: dict[int, str] = {}
        self._placeholders: list[object] = []
        for module, attribute in (slot for slot in self.slots if id(slot[0]) in self._names):
            self._parameters[id(module)].append(attribute)
        for name, module in self._modules.items():
            for attribute in [*self._parameters[id(module)], *module._buffers]:
                if (tensor := getattr(module, attribute, None)) is not None:
                    self._tensor_names.setdefault(id(tensor), join(name, attribute))

    def send(self) -> PickledModule:
        pickler = _ModulePickler(self._tensor_id, self._plain_state)
        contents = pickled(self.model, own_class(self.model), pickler.dumps)
        holders = _libraries_of({own_class(module) for module in self._modules.values()})
        shared = list(_patches_in(holders))
        patches = []
        for label, is_hook, parts in [*self._patches_on_modules(), *shared]:
            # The replay does without one that cannot be sent. If that matters, it shows as a difference.
            with contextlib.suppress(Exception):
                patches.append(Patch(label, is_hook, _ModulePickler(self._any_id, self._plain_state).dumps(parts)))
        classes = {value for _, _, (_, _, value, _) in shared if isinstance(value, type)}
        swapped = [name for name, module in self._modules.items() if own_class(module) in classes]
        names = [each.__name__ for each in holders if isinstance(each, types.ModuleType)]
        libraries = [name for name in names if name.startswith(("torch.", "transformers."))]
        return PickledModule(contents, patches, self._constants, swapped, libraries)

    def _tensor_id(self, value: Any) -> str | int | None:
        if id(value) in self._tensor_names:
            return self._tensor_names[id(value)]
        if type(value) not in (torch.Tensor, nn.Parameter) or value.is_meta or not value.untyped_storage().nbytes():
            return None
        self._constants.append(self.keep(value))
        return len(self._constants) - 1

    def _any_id(self, value: Any) -> str | int | None:
        return self._names.get(id(value)) if issubclass(type(value), nn.Module) else self._tensor_id(value)

    def _plain_state(self, module: nn.Module) -> dict[str, Any]:
        """The module's attributes, without what engines and the script have put on it."""
        # A parametrised module refuses to give its state, and some leave out of it what is not theirs.
        own: Any = vars(module) if hasattr(module, "parametrizations") else module.__getstate__()
        state = {key: value for key, value in own.items() if key not in _FORWARDS and not is_machinery(value)}
        state = {key: value for key, value in state.items() if not isinstance(value, RemovableHandle)}
        state |= {key: value for key, value in _SWITCHED_OFF.items() if key in state} | self.undivided.get(module, {})
        for key in (key for key, value in state.items() if key.endswith("_hooks") and isinstance(value, dict)):
            hooks = state[key].items() if key in _HOOKS else ()
            state[key] = collections.OrderedDict((at, hook) for at, hook in hooks if is_from(hook, _PARTS))
        state["_parameters"] = dict(module._parameters)
        state["_modules"] = {name: unwrapped(child) for name, child in module._modules.items()}
        if id(module) in self._names:
            state["_parameters"] = {name: None for name, value in module._parameters.items() if value is None}
            for attribute in self._parameters[id(module)]:
                state.pop(attribute, None)
                state["_parameters"][attribute] = self._placeholder(join(self._names[id(module)], attribute))
        return state

    def _placeholder(self, name: str) -> object:
        self._placeholders.append(placeholder := object())
        self._tensor_names[id(placeholder)] = name
        return placeholder

    def _patches_on_modules(self) -> Iterator[tuple[str, bool, tuple]]:
        for key, register in _HOOKS.items():
            for hook in getattr(nn.modules.module, f"_global{key}").values():
                if not is_from(hook, _ENGINES):
                    yield "a hook on all modules", True, (None, register.replace("_", "_module_", 1), hook, {})
        for name, module in self._modules.items():
            where = name or "the model"
            for key, register in _HOOKS.items():
                for at, hook in getattr(module, key).items():
                    if not is_from(hook, _ENGINES):
                        options = {"with_kwargs": at in getattr(module, f"{key}_with_kwargs")}
                        yield f"a hook on {where}", True, (module, register, hook, options)
            if forward := patched_forward(module):
                yield f"the forward of {where}", False, (module, "forward", forward, {})


class _ModulePickler(LenientPickler):
    def __init__(self, reference: Callable[[Any], Any], state_of: Callable[[nn.Module], dict[str, Any]]) -> None:
        super().__init__(reference)
        self._state_of = state_of

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), torch.Tensor):
            # One that is neither the model's nor a plain tensor, such as another model's shard.
            return type(None), ()
        if not issubclass(type(value), nn.Module):
            return super().reducer_override(value)
        if is_from(own_class(value), ("torch.nn.parallel", "deepspeed.runtime", "parallelx")):
            return type(None), ()
        if unwrapped(value) is not value:
            return unwrapped, (unwrapped(value),)
        if type(value).__reduce__ is not object.__reduce__ and not has_parameters(value):
            return super().reducer_override(value)
        # A lazy module has its parameters by the time they are recorded.
        kind = Dequantised if is_4_bit(value) else getattr(type(value), "cls_to_become", None) or own_class(value)
        return object.__new__, (kind,), self._state_of(value)


def patched_forward(module: nn.Module) -> Any:
    """The `forward` that the script, or a library that is no engine, has put on the module. None if there is none."""
    own = type(module).forward
    given = (vars(module)[name] for name in _FORWARDS if name in vars(module))
    return next(
        (each for each in given if not is_from(each, _ENGINES) and getattr(each, "__func__", 0) is not own), None
    )


def _patches_in(holders: list[Any]) -> Iterator[tuple[str, bool, tuple]]:
    """Functions and classes from elsewhere, in these classes and modules of libraries."""
    for holder in holders:
        package = (holder.__module__ if isinstance(holder, type) else holder.__name__).partition(".")[0]
        for name, value in list(vars(holder).items()):
            label = f"{holder.__name__.rpartition('.')[2]}.{name}"
            if _is_foreign(value, package) and (isinstance(holder, type) or _is_replaced(holder, name, value)):
                yield label, False, (holder, name, value, {})
            elif name.isupper() and package == "transformers" and isinstance(value, Mapping):
                # A registry, such as that of activations or of attention functions.
                entries = dict.items(value) if isinstance(value, dict) else value.items()
                for key, entry in (pair for pair in entries if _is_foreign(pair[1], package)):
                    yield f"{name}[{key!r}]", False, (holder, name, entry, {"key": key})


def _is_foreign(value: Any, package: str) -> bool:
    """Whether it is a function or a class from outside the package, and from outside those that decorate its own."""
    usual = (package, *_ENGINES, "huggingface_hub", "kernels", "typing_extensions")
    is_code = issubclass(type(value), types.FunctionType | type)
    return is_code and not is_from(value, usual) and home_of(value).partition(".")[0] not in sys.stdlib_module_names


def _is_replaced(module: Any, name: str, value: Any) -> bool:
    """Whether the value stands in the place of the module's own, and is more than a name that it has imported."""
    if (home := sys.modules.get(home_of(value))) and is_own(home):
        return True
    source = getattr(module.__loader__, "get_source", lambda _: None)(module.__name__) or ""
    return f"\ndef {name}(" in source or f"\nclass {name}(" in source


def _libraries_of(classes: set[type]) -> list[Any]:
    """The libraries' classes among these and their bases, and the modules that define them."""
    bases = {base for kind in classes for base in kind.__mro__ if issubclass(base, nn.Module)}
    homes = {base: sys.modules.get(base.__module__) for base in bases}
    holders = {each for base, home in homes.items() if home and not is_own(home) for each in (base, home)}
    return sorted(holders, key=lambda each: each.__name__)


@contextlib.contextmanager
def _kept_stock(names: list[str]) -> Iterator[None]:
    """Undo what the block does to these modules and their classes. A package of kernels may patch them on import."""
    holders: list[Any] = []
    for module in map(importlib.import_module, names):
        own = (each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__)
        holders += [module, *own]
    before = [(holder, dict(vars(holder))) for holder in holders]
    yield
    for holder, attributes in before:
        for name, value in attributes.items():
            if callable(value) and vars(holder).get(name) is not value:
                setattr(holder, name, value)


def unwrapped(module: Any) -> Any:
    """The module inside the wrappers of FSDP 1, checkpointing and `torch.compile`."""
    while module is not None and (inner := next(filter(module._modules.__contains__, WRAPPER_ATTRIBUTES), None)):
        module = module._modules[inner]
    return module


def plain_modules(model: nn.Module, name: str = "") -> dict[str, nn.Module]:
    """Each module under each name that it has without wrappers."""
    found = {name: (model := unwrapped(model))}
    for own, child in model._modules.items():
        if child is not None:
            found |= plain_modules(child, join(name, own))
    return found


def own_class(module: nn.Module) -> type:
    """The module's class, without the subclass that FSDP2 or another of torch's engines has put in its place."""
    kind = type(module)
    while len(kind.__bases__) == 2 and is_from(kind.__bases__[0], ("torch.distributed",)):
        kind = kind.__bases__[1]
    return kind


def is_4_bit(module: nn.Module) -> bool:
    return type(module._parameters.get("weight")).__name__ == "Params4bit"


def carried_tensors(model: nn.Module) -> dict[tuple[str, str], Any]:
    """By module and attribute, what may carry a state from one call to the next: a tensor, a sequence, or None."""

    def is_carried(value: Any) -> bool:
        parts = value if isinstance(value, tuple | list) else [value]
        return all(each is None or (type(each) is torch.Tensor and not is_flat_view(each)) for each in parts)

    modules = plain_modules(model).items()
    return {(name, key): each for name, module in modules for key, each in vars(module).items() if is_carried(each)}


@contextlib.contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Put each module's attributes back after the block, since a forward may count its calls or keep a state."""
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        yield
    finally:
        for own, earlier in before:
            kept = {key: own[key] for key in _SWITCHED_OFF if key in own}
            own.clear()
            own.update(earlier | kept)


def scalar_state(model: nn.Module) -> State:
    """What a forward may depend on beside tensors, and a script may change between two calls."""
    state = {
        name: {key: each for key, each in vars(module).items() if type(each) in _SCALARS and key not in _SWITCHED_OFF}
        for name, module in plain_modules(model).items()
    }
    names = {module: name for name, module in plain_modules(model).items()}
    for name, values in adapter_state(model).items():
        state[names[unwrapped(model.get_submodule(name))]] |= values
    return state
