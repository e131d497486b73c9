"""One model of the script, from its first call with gradients."""

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from parallelx.check.record import WRAPPER_ATTRIBUTES, Model, WatchedCall, plain_name
from parallelx.check.watch.engines import engine_of
from parallelx.check.watch.engines.base import Slot
from parallelx.errors import Unsupported, first_line
from parallelx.models.randomness import Randomness, batch_norms
from parallelx.models.structure import join, transformers_model
from parallelx.utils.hooks import Watched, WatchingHook
from parallelx.utils.trees import map_leaves
from parallelx.verdict.record.recorder import Recorder

# What these put on a model is meant to leave its results as they are.
_ENGINES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "parallelx", "wandb")
_MOST_LOGITS = 2**24


def recipe_of(model: Any, constructed_with: Mapping[Any, tuple[tuple, dict[str, Any]]]) -> bytes:
    """A pickled function that builds the model anew. It must refer to none of the model's modules."""
    inner = transformers_model(model)
    if getattr(inner, "is_quantized", False):
        raise Unsupported("The model's weights are quantised, and a plain model's are not.")
    kind, config = own_class(inner), copy.copy(inner.config)
    vars(config).pop("distributed_config", None)
    # A part that was handed in may be split. Models such as EncoderDecoderModel build it from the config instead.
    arguments, keywords = map_leaves(
        lambda each: None if isinstance(each, nn.Module) else each, constructed_with.get(inner, ((), {}))
    )
    numbers = [name for name, each in vars(inner).items() if isinstance(each, int | float) and name[0] != "_"]
    kept = {*numbers, "_loss_function", "loss_type"} - {"training"}
    attributes = {name: each for name, each in vars(inner).items() if name in kept}
    adapters = dict(getattr(model, "peft_config", {}))
    peft_kind: Any = None if model is inner else own_class(model)
    # Scripts often set the config's pad token after the embeddings have taken theirs from it.
    modules = ((plain_name(name), vars(module)) for name, module in model.named_modules())
    padding = {name: own["padding_idx"] for name, own in modules if "padding_idx" in own}

    def build() -> nn.Module:
        plain = kind(config, *arguments, **keywords)
        vars(plain).update(attributes)
        for name, adapter in adapters.items():
            import peft

            if isinstance(getattr(adapter, "init_lora_weights", None), str):
                # Such an initialisation reads weights. Its outcome is in those that were recorded.
                adapter.init_lora_weights = True
            if peft_kind is None:
                peft.inject_adapter_in_model(adapter, plain, name)
            elif isinstance(plain, peft_kind):
                plain.add_adapter(name, adapter)
            else:
                plain = peft_kind(plain, adapter, name)
        for name, module in plain.named_modules():
            if name in padding:
                module.padding_idx = padding[name]
        return plain

    return pickled(build, kind)


def pickled(value: Any, kind: type, dumps: Callable[[Any], bytes] = cloudpickle.dumps) -> bytes:
    """Pickle `value`, which refers to the class `kind`, for the replay.

    A class of the script's own is pickled by value, since importing the script would start its training.
    """
    module = sys.modules.get(kind.__module__)
    if module and (kind.__module__ == "__mp_main__" or getattr(module.__spec__, "_initializing", False)):
        cloudpickle.register_pickle_by_value(module)
    with contextlib.ExitStack() as restore:
        # torch wraps an optimizer's `step` in one that calls all hooks, the watcher's among them.
        for base in (each for each in kind.__mro__ if hasattr(vars(each).get("step"), "hooked")):
            restore.callback(setattr, base, "step", step := vars(base)["step"])
            base.step = step.__wrapped__  # type: ignore[attr-defined]
        try:
            return dumps(value)
        except Exception as error:
            raise Unsupported(f"{kind.__name__} cannot be sent to the replay ({first_line(error)}).") from error


def own_class(model: nn.Module) -> type:
    """The model's class, without the subclass that FSDP2 puts in its place."""
    kinds = (kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    return next(kind for kind in kinds if kind.__bases__[0].__name__ != "FSDPModule")


def _is_altered(module: nn.Module) -> bool:
    """Whether the script, or a library that is no engine, has put a hook or a `forward` on the module."""
    added = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]
    if "forward" in vars(module):
        added.append(module.forward)
    return any(_home(function) not in _ENGINES for function in added)


def _home(function: Any) -> str:
    """The package that a function was written in, which `functools.wraps` hides."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__func__", function)
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__).partition(".")[0]


class WatchedModel:
    """Records a model's modules and describes it for the replay. It switches the model's dropout off for good."""

    def __init__(self, index: int, module: nn.Module, folder: Path) -> None:
        self.index, self.module, self._folder = index, module, folder
        self._inner = transformers_model(module)
        self._randomness, self._batch_norms = Randomness(module), batch_norms(module)
        self._has_run_batch_norm = False
        self._randomness.switch(on=False)
        self._split_by: Any = None
        self.autocast: torch.dtype | None = None
        # accelerate starts autocast inside the model's own `forward`.
        inside = [each for each in self._inner.modules() if isinstance(each, PreTrainedModel | nn.Embedding)]
        for each in [each for each in inside if each is not self._inner] or self._inner.children():
            each.register_forward_pre_hook(WatchingHook(self._note_autocast))

    def find_engine(self, wrappers: list[Any]) -> None:
        """Find the engine that runs the model, again if that has changed: a script may call it before splitting it."""
        module = self.module
        split_by = list(map(id, wrappers)), any(isinstance(each, DTensor) for each in module.parameters())
        if split_by == self._split_by:
            return
        self._split_by, self.engine = split_by, engine_of(module, wrappers)
        modules, head = dict(module.named_modules()), self._inner.get_output_embeddings()

        def is_recorded(name: str) -> bool:
            is_wrapper = any(attribute in modules[name]._modules for attribute in WRAPPER_ATTRIBUTES)
            return bool(name) and self.engine.computes(name) and not is_wrapper

        def watch(name: str, output: torch.Tensor) -> Watched:
            watched = self.engine.watch(name, output)
            if modules[name] is not head:
                return watched
            # Logits are large. Their gradient is not watched, since scripts write into them.
            return Watched(watched.values if output.numel() <= _MOST_LOGITS else lambda: None)

        self._recorder = Recorder(
            module,
            self._folder / f"modules-{self.index}",
            modules=is_recorded,
            routers=self.engine.computes,
            stores=self.engine.setup.tensor_rank == 0,
            stage=self.engine.setup.stage,
            watch=watch,
        )

    def running(
        self, call: WatchedCall, inputs: dict[str, Any], *, modules: bool, is_compiled: bool
    ) -> contextlib.ExitStack:
        """The context of one forward. It records the choices of experts, and with `modules` what each returns."""
        self.autocast = None
        for norm in self._batch_norms:
            self._has_run_batch_norm |= norm.training
            norm.eval()
        hooks = contextlib.ExitStack()
        hooks.callback(lambda: setattr(call, "autocast", self.autocast))
        # Hooks would break a compiled graph, and so change what is being checked.
        is_compiled = is_compiled or any(map(_is_compiled, self.module.modules()))
        if not is_compiled and call.section not in self._recorder.recording.calls:
            hooks.enter_context(self._recorder.watching(call.section, modules=modules, inputs=inputs))
        return hooks

    def names(self) -> dict[nn.Module, list[str]]:
        """Each module's names in the plain model."""
        names: dict[nn.Module, list[str]] = {}
        for name, module in self.module.named_modules(remove_duplicate=False):
            names.setdefault(module, []).append(plain_name(name))
        return names

    def describe(self, constructed_with: Any, *, with_recipe: bool) -> Model:
        """The model's record for one step. It takes the modules' outputs that were recorded since the last."""
        own = self._recorder.recording
        recording = dataclasses.replace(own, classes=_renamed(own.classes), calls=dict(own.calls))
        own.calls.clear()
        # The modules' backward is replayed in the first step only.
        self._recorder.with_backward = False
        for call in (call for calls in recording.calls.values() for call in calls):
            call.modules, call.choices, call.inputs = _renamed(call.modules), _renamed(call.choices), {}
        with self._randomness.as_configured():
            recipe = recipe_of(self.module, constructed_with) if with_recipe else None
        return Model(
            own_class(self._inner).__name__,
            self._inner.config.name_or_path,
            self.engine.setup,
            recipe,
            [plain_name(name) or "the model" for name, each in self.module.named_modules() if _is_altered(each)],
            list(getattr(self._inner, "all_tied_weights_keys", ())),
            bool(self._randomness),
            self._has_run_batch_norm,
            recording,
        )

    def _note_autocast(self, *_: Any) -> None:
        accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
        for device in ("cpu", accelerator.type):
            if torch.is_autocast_enabled(device):
                self.autocast = torch.get_autocast_dtype(device)


def aliases_of(slots: list[Slot], names: dict[nn.Module, list[str]]) -> list[str]:
    """A parameter's names in the model that has `names`, in that model's order."""
    order = {module: at for at, module in enumerate(names)} if len(slots) > 1 else {}
    ordered = sorted((slot for slot in slots if slot[0] in names), key=lambda slot: order.get(slot[0], 0))
    return list(dict.fromkeys(join(path, attribute) for module, attribute in ordered for path in names[module]))


def _renamed(by_name: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in by_name.items()}


def _is_compiled(module: nn.Module) -> bool:
    has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return has_compiled_forward or module._compiled_call_impl is not None or "_orig_mod" in module._modules
