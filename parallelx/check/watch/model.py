"""One model of the script, from the first call with gradients of any of its modules."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.pickled_module import (
    WRAPPER_ATTRIBUTES,
    ModuleSender,
    PickledModule,
    Slot,
    State,
    carried_tensors,
    is_4_bit,
    own_class,
    patched_forward,
    plain_modules,
    scalar_state,
)
from parallelx.check.pickling import is_from
from parallelx.check.record import Model, WatchedCall, plain_name
from parallelx.check.watch.engines import engine_of
from parallelx.check.watch.engines.base import parameters_in
from parallelx.check.watch.process import Process
from parallelx.errors import Unsupported
from parallelx.models.randomness import Randomness, batch_norms
from parallelx.models.structure import config_of, join, transformers_model
from parallelx.utils.hooks import Watched, WatchingHook
from parallelx.utils.trees import map_tensors, tensors
from parallelx.verdict.record.recorder import Recorder
from parallelx.verdict.record.tensor_file import Reader, TensorFile

_MOST_LOGITS = 2**24


def send_unsplit(module: nn.Module) -> PickledModule:
    """A module that `parallelize` is about to take apart. The tensors that are not its weights go along in memory."""
    slots = [slot for _, own in parameters_in(module) for slot in own]
    return ModuleSender(module, slots, lambda tensor: tensor.detach().cpu().clone().detach).send()


class WatchedModel:
    """Records a model's modules and describes it for the replay. It switches the model's dropout off for good."""

    def __init__(self, index: int, module: nn.Module, process: Process, folder: Path) -> None:
        self.index, self.module, self._process, self._folder = index, module, process, folder
        self.modules = plain_modules(module)
        self.paths = {id(each): name for name, each in reversed(self.modules.items())}
        _refuse_opaque(self.modules)
        self._randomness, self._batch_norms = Randomness(module), batch_norms(module)
        self._is_compiled = False
        self._randomness.switch(on=False)
        self._dropout: dict[str, float] = {}
        self._frozen_norms: dict[str, str] = {}
        self._split_by: Any = None
        # The module as it was pickled for this step, and its attributes then.
        self._sent: PickledModule | None = None
        self._state: State | None = None
        self._versions: dict[tuple[str, str], list] = {}
        # The buffers that a forward changes. None until one has run.
        self._changing: set[str] | None = None
        self.autocast: torch.dtype | None = None
        # accelerate starts autocast inside the model's own `forward`.
        inner = transformers_model(module)
        inside = [each for each in inner.modules() if isinstance(each, nn.Embedding) or hasattr(each, "can_generate")]
        for each in [each for each in inside if each is not inner] or inner.children():
            each.register_forward_pre_hook(WatchingHook(self._note_autocast))

    def find_engine(self) -> None:
        """Find the engine that runs the model, again if that has changed: a script may call it before splitting it."""
        module, wrappers = self.module, list(self._process.wrappers.values())
        split_by = list(map(id, wrappers)), any(isinstance(each, DTensor) for each in module.parameters())
        if split_by == self._split_by:
            return
        self._split_by, self.engine, self._state = split_by, engine_of(module, wrappers), None
        modules = dict(module.named_modules())
        heads = [each.get_output_embeddings() for each in modules.values() if hasattr(type(each), "can_generate")]

        def is_recorded(name: str) -> bool:
            is_wrapper = any(attribute in modules[name]._modules for attribute in WRAPPER_ATTRIBUTES)
            return bool(name) and self.engine.computes(name) and not is_wrapper

        def watch(name: str, output: torch.Tensor) -> Watched:
            watched = self.engine.watch(name, output)
            if not any(modules[name] is head for head in heads):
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

    def note_state(self, call: WatchedCall, file: TensorFile, keep: Callable[[torch.Tensor], Reader]) -> None:
        """Pickle the model at a step's first call, and give each call the attributes that have changed since."""
        for norm in (each for each in self._batch_norms if each.training):
            kind = "SyncBatchNorm" if isinstance(norm, nn.SyncBatchNorm) else "BatchNorm"
            self._frozen_norms[self.paths[id(norm)]] = f"{kind} with momentum {norm.momentum}"
            norm.eval()
        for rate in (each for each in self._randomness.rates if id(each.holder) in self.paths and each.holder.training):
            self._dropout[join(self.paths[id(rate.holder)], rate.name)] = rate.value
        state, carried = scalar_state(self.module), carried_tensors(self.module)
        versions = {key: [_version_of(each) for each in tensors(value)] for key, value in carried.items()}
        if self._state is None:
            self._state, self._versions = state, versions
            self._sent = self._send(keep) if self._process.rank == 0 else None
        for key in (key for key in carried if versions[key] != self._versions.get(key, [])):
            call.carried[key] = map_tensors(file.keep, carried[key])
        for name, values in state.items():
            known = self._state.get(name, {})
            call.state[name] = {
                key: each for key, each in values.items() if key == "training" or known.get(key) != each
            }

    def running(
        self, call: WatchedCall, inputs: dict[str, Any], file: TensorFile, *, modules: bool, is_compiled: bool
    ) -> contextlib.ExitStack:
        """The context of one forward. It records the choices of experts, and with `modules` what each returns."""
        self.autocast = None
        self._note_autocast()
        called = self.modules[call.path or ""]
        if "_original_forward" in vars(called) and not any(called.children()):
            self.autocast = _accelerates_autocast()
        hooks = contextlib.ExitStack()
        hooks.callback(lambda: setattr(call, "autocast", self.autocast))
        buffers = {plain_name(name): each for name, each in self.module.named_buffers() if type(each) is torch.Tensor}
        names = buffers.keys() if self._changing is None else self._changing & buffers.keys()
        hooks.callback(self._note_buffers, call, {name: buffers[name].detach().clone() for name in names}, file)
        # Hooks would break a compiled graph, and so change what is being checked.
        is_compiled = is_compiled or any(map(_is_compiled, self.module.modules()))
        self._is_compiled |= is_compiled
        if not is_compiled and not self.engine.runs_backward:
            hooks.enter_context(call.draws.recording(file))
        if not is_compiled and call.section not in self._recorder.recording.calls:
            hooks.enter_context(self._recorder.watching(call.section, modules=modules, inputs=inputs))
        return hooks

    def names(self) -> dict[nn.Module, list[str]]:
        """Each module's names in the plain model."""
        names: dict[nn.Module, list[str]] = {}
        for name, module in self.module.named_modules(remove_duplicate=False):
            names.setdefault(module, []).append(plain_name(name))
        return names

    def describe(self) -> Model:
        """The model's record for one step. It takes the modules' outputs that were recorded since the last."""
        own = self._recorder.recording
        recording = dataclasses.replace(own, classes=_renamed(own.classes), calls=dict(own.calls))
        own.calls.clear()
        # The modules' backward is replayed in the first step only.
        self._recorder.with_backward = False
        for call in (call for calls in recording.calls.values() for call in calls):
            call.modules, call.choices, call.inputs = _renamed(call.modules), _renamed(call.choices), {}
        if not self.engine.runs_backward:
            self._state = None
        return Model(
            own_class(transformers_model(self.module)).__name__,
            getattr(config_of(self.module), "name_or_path", ""),
            dataclasses.replace(self.engine.setup, **self._process.communication),
            self._sent,
            self._untied(),
            self._temperature(),
            getattr(config_of(self.module), "is_encoder_decoder", False),
            self._is_compiled,
            self._dropout,
            self._frozen_norms,
            recording,
        )

    def _send(self, keep: Callable[[torch.Tensor], Reader]) -> PickledModule:
        if self.engine.runs_backward:
            return self._process.unsplit[id(self.module)]
        undivided = self._process.construction.undivided(self.engine.setup.layout.get("tensor", 1))
        return ModuleSender(self.module, self.engine.slots(self.module), keep, undivided).send()

    def _note_buffers(self, call: WatchedCall, before: dict[str, torch.Tensor], file: TensorFile) -> None:
        """Keep the values from before the call of each buffer that it has changed, as a codebook's average."""
        now = {plain_name(name): each for name, each in self.module.named_buffers()}
        changed = {name for name, old in before.items() if name in now and not _are_same(old, now[name])}
        self._changing = (self._changing or set()) | changed
        call.buffers = {name: file.keep(before[name]) for name in self._changing & before.keys()}

    def _untied(self) -> tuple[str, str] | None:
        if self.engine.runs_backward or not self._process.construction.ties:
            return None
        held = {slot: each for each in self.engine.parameters() for slot in each.slots if each.trains}
        for tie in self._process.construction.ties:
            slots = [slot for weak, name in tie if (slot := (weak(), name)) in held and id(slot[0]) in self.paths]
            if apart := [slot for slot in slots if held[slot] is not held[slots[0]]]:
                first, other = (join(self.paths[id(module)], name) for module, name in (slots[0], apart[0]))
                return first, other
        return None

    def _temperature(self) -> float:
        forwards = (patched_forward(module) for module in self.modules.values())
        fused = next((each for each in forwards if inspect.ismethod(each) and is_from(each, ("trl",))), None)
        return inspect.getclosurevars(fused.__func__).nonlocals.get("temperature", 1.0) if fused else 1.0

    def _note_autocast(self, *_: Any) -> None:
        for device in ("cpu", self._process.accelerator):
            if torch.is_autocast_enabled(device):
                self.autocast = torch.get_autocast_dtype(device)


def aliases_of(slots: list[Slot], names: dict[nn.Module, list[str]]) -> list[str]:
    """A parameter's names in the model that has `names`, in that model's order."""
    order = {module: at for at, module in enumerate(names)} if len(slots) > 1 else {}
    ordered = sorted((slot for slot in slots if slot[0] in names), key=lambda slot: order.get(slot[0], 0))
    return list(dict.fromkeys(join(path, attribute) for module, attribute in ordered for path in names[module]))


def _refuse_opaque(modules: dict[str, nn.Module]) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules.values()):
        raise Unsupported("A TorchScript module cannot be replayed. Check the script without torch.jit.")
    is_quantised = any(vars(module).get("is_quantized") for module in modules.values())
    has_8_bits = any(type(module).__name__ == "Linear8bitLt" for module in modules.values())
    if has_8_bits or (is_quantised and not any(map(is_4_bit, modules.values()))):
        raise Unsupported(
            "Of quantised weights, only bitsandbytes' 4-bit ones can be replayed, and not under FSDP 1. Check the "
            "script with those, or with 16-bit weights."
        )


def _accelerates_autocast() -> torch.dtype | None:
    precision = sys.modules["accelerate.state"].AcceleratorState().mixed_precision
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)


def _version_of(tensor: torch.Tensor) -> tuple:
    """Equal only for the same tensor with the same values. An id alone may be used again."""
    return vars(tensor).setdefault("_parallelx_identity", object()), 0 if tensor.is_inference() else tensor._version


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and bool(one.isclose(other, 0, 0, True).all())


def _renamed(by_name: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in by_name.items()}


def _is_compiled(module: nn.Module) -> bool:
    has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return has_compiled_forward or module._compiled_call_impl is not None or "_orig_mod" in module._modules
