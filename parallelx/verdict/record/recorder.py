"""Records what a rank's modules return, the gradients that come back to them, and which experts are chosen."""

import contextlib
import functools
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.utils.hooks import OutputReader, WatchingHook, as_it_is
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import map_tensors, named_tensors, raw_bytes, tensors
from parallelx.verdict.record.sampling import ROOM_FOR_A_CHECK, CallSample, ModuleSampler, Positions
from parallelx.verdict.record.tensor_file import Fingerprint, StoredTensor, TensorFile, fingerprint
from parallelx.verdict.reference.routing import intercepting_choices, routing_modules

# Past this, a rank records no more of the outputs that cannot be sampled by position, such as an image's.
MOST_RECORDED_BYTES = 2**30
CUT_SHORT = (
    "A rank records at most 1 GiB of module outputs that are not per token, such as an image's, so the later modules "
    "were compared as one. Use a smaller batch to compare each on its own."
)
# An output with more values than this is kept only at some positions. Faults at the others show in the gradients.
_SAMPLED_VALUES = 2**20
# The keys and indices that lead to one tensor in a model's output.
OutputPath = tuple[Any, ...]


@dataclass
class RecordedTensor:
    """A recorded tensor. Of the ranks that share its rows one stores it, and checksums show whether the rest agree."""

    checksum: int
    stored: StoredTensor | None
    # If they do not, these show by how much.
    fingerprint: Fingerprint

    @classmethod
    def of(cls, tensor: torch.Tensor, file: TensorFile | None, known: dict | None = None) -> "RecordedTensor":
        """A module often returns what its last layer did. A value that is `known` is not stored again."""
        # A copy makes an ordinary tensor of one that waits for a collective.
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        with torch.autocast("cpu", enabled=False):
            checksum, sums = zlib.crc32(raw_bytes(plain)), fingerprint(plain)
        known, key = {} if known is None else known, (plain.shape, plain.dtype, checksum, sums)
        if key not in known:
            known[key] = cls(checksum, file.keep(plain) if file else None, sums)
        return known[key]


@dataclass(frozen=True)
class OutputSample:
    """Some of the vectors along the last dim of one of a model's outputs."""

    path: OutputPath
    shape: tuple[int, ...]
    positions: torch.Tensor

    @classmethod
    def spread_over(cls, path: OutputPath, output: torch.Tensor, mask: torch.Tensor | None) -> "OutputSample":
        """The positions in `mask`, or evenly spaced ones among them if they are many."""
        count, width = vectors_of(output).shape
        with torch.device("cpu"):
            positions = torch.arange(count)
            if mask is not None and mask.shape == output.shape[:-1]:
                positions = positions[mask.flatten().cpu()]
            if len(positions) > (most := max(1, _SAMPLED_VALUES // width)):
                positions = positions[torch.linspace(0, len(positions) - 1, most, dtype=torch.float64).long()]
        return cls(path, tuple(output.shape), positions)

    def of(self, output: torch.Tensor) -> torch.Tensor:
        return vectors_of(output)[self.positions]


@dataclass
class ModuleCall:
    time: int
    output: RecordedTensor | None
    gradient: RecordedTensor | None = None
    # Those at which both were kept, or None for all.
    positions: Positions | None = None


@dataclass
class ModelCall:
    """One call of the model on one rank: a micro-batch, one stage of one, or a whole generation."""

    inputs: dict[str, Any]
    modules: dict[str, list[ModuleCall]] = field(default_factory=dict)
    choices: dict[str, list[ModuleCall]] = field(default_factory=dict)
    # The gradients that reached the model's outputs. The loss's is the call's share of the batch's, times any scale.
    seeds: dict[OutputPath, RecordedTensor] = field(default_factory=dict)
    sample: CallSample | None = None


@dataclass
class Recording:
    """All that one rank recorded, by section: a named part of the task, such as one training step."""

    file: TensorFile
    # The rank's place on the data and pipeline axes.
    data_rank: int = 0
    stage: int = 0
    calls: dict[str, list[ModelCall]] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    is_cut_short: bool = False
    # It may come from another machine, with another clock.
    has_travelled: bool = False

    def take_along(self) -> None:
        self.file.take_along()
        self.has_travelled = True


class Recorder:
    """Hooks on one rank's model. `modules` are those whose outputs are real on this rank and can be watched.

    Once its calls have used up the `room`, they are sampled.
    """

    def __init__(
        self,
        model: nn.Module,
        path: Path,
        *,
        modules: Callable[[str], bool],
        routers: Callable[[str], bool],
        stores: bool = True,
        data_rank: int = 0,
        stage: int = 0,
        watch: OutputReader = as_it_is,
        room: int = ROOM_FOR_A_CHECK,
    ) -> None:
        self.sampler = ModuleSampler(model, room)
        self._watch = watch
        self._model = model
        # Whether the gradients that come back to the modules are recorded too.
        self.with_backward = True
        self._modules = {name: module for name, module in model.named_modules() if modules(name)}
        self._routers = [name for name in routing_modules(model) if routers(name)]
        self.recording = Recording(TensorFile(path), data_rank, stage)
        self.recording.classes = {name: type(module).__name__ for name, module in model.named_modules()}
        self._known: dict[tuple, RecordedTensor] = {}
        file = self.recording.file if stores else None
        self._value = functools.partial(RecordedTensor.of, file=file, known=self._known)
        self._open: ModelCall | None = None
        self._is_paused = False
        self._bytes = 0

    @contextlib.contextmanager
    def watching(
        self, name: str, *, modules: bool, gradients: bool = False, inputs: dict[str, Any] | None = None
    ) -> Iterator[None]:
        """Record each call of the model; with `gradients`, only those that can have a backward.

        Given `inputs`, all that runs counts as one call on them, as the steps of a generation do.
        """
        watched = self._modules if modules else {}
        if not watched and not self._routers:
            yield
            return
        calls = self.recording.calls[name] = []
        self._known.clear()

        def start(_: nn.Module | None, args: tuple, kwargs: dict[str, Any]) -> None:
            if not self._is_paused and (torch.is_grad_enabled() or not gradients):
                given = ({str(self._model.main_input_name): args[0]} if args else {}) | kwargs
                self._open = ModelCall(map_tensors(lambda value: value.detach().cpu().clone(), given))
                self._open.sample = self.sampler.for_call(given, name) if watched else None
                calls.append(self._open)

        with contextlib.ExitStack() as hooks:
            hooks.callback(setattr, self, "_open", None)
            hooks.enter_context(intercepting_choices(self._model, self._routers, self._note_choice))
            for path, module in watched.items():
                hooks.enter_context(module.register_forward_hook(WatchingHook(self._note_output, path)))
            if inputs is None:
                hooks.enter_context(self._model.register_forward_pre_hook(start, with_kwargs=True, prepend=True))
                hooks.enter_context(self._model.register_forward_hook(WatchingHook(self._finish)))
            else:
                start(None, (), inputs)
            yield

    def paused(self) -> contextlib.AbstractContextManager:
        """Record no call of the model, such as one that a loss makes. A call that is open stays so."""
        return temporarily(self, _open=None, _is_paused=True)

    def _finish(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        call, self._open = self._open, None
        if call is None or not call.modules or not hasattr(output, "to_tuple") or not torch.is_grad_enabled():
            return None
        views = {}
        for path, value in named_tensors(output):
            if value.requires_grad and id(value) not in views and not isinstance(value, DTensor):
                views[id(value)] = _watched_view(value, functools.partial(self._note_seed, call, path))
        return map_tensors(lambda value: views.get(id(value), value), output)

    def _note_seed(self, call: ModelCall, path: OutputPath, gradient: torch.Tensor) -> None:
        if gradient.numel():
            call.seeds[path] = self._value(gradient)
        else:
            # A micro-batch that counts for nothing goes backward from its logits, which a chunked loss leaves empty.
            call.seeds.setdefault(("loss",), self._value(gradient.sum()))

    def _note_choice(self, name: str, _scores: torch.Tensor, chosen: torch.Tensor) -> None:
        if self._open and not isinstance(chosen, DTensor) and (whole := self._watch(name, chosen).values()) is not None:
            self._open.choices.setdefault(name, []).append(ModuleCall(time.time_ns(), self._value(whole)))

    def _note_output(self, name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        # A stage that is not the last returns a transcript in place of the model's output.
        if self._open is None or not (name or hasattr(output, "to_tuple")):
            return None
        has_no_logits = not name and isinstance(logits := output.get("logits"), torch.Tensor) and not logits.numel()
        value = None if has_no_logits else main_output(output)
        call = ModuleCall(time.time_ns(), None)
        self._open.modules.setdefault(name, []).append(call)
        is_idle = isinstance(module, nn.Identity | nn.Dropout) and any(value is each for each in inputs)
        if value is None or (is_idle and self._open.sample):
            return None
        watched, sample = self._watch(name, value), self._open.sample

        def keep(whole: torch.Tensor) -> RecordedTensor | None:
            if isinstance(whole, DTensor):
                return None
            if sample and sample.positions.fits(whole, sample.rows):
                call.positions = self.sampler.positions(sample, name, whole)
                return self._value(call.positions.of(whole.detach()) if call.positions else whole)
            self._bytes += whole.numel() * whole.element_size()
            self.recording.is_cut_short = self._bytes > MOST_RECORDED_BYTES
            return None if self.recording.is_cut_short else self._value(whole)

        outline = value if watched.outline is None else watched.outline
        if watched.some and (positions := self.sampler.positions(sample, name, outline)):
            call.output, call.positions = self._value(watched.some(positions.of)), positions
        elif (whole := watched.values()) is not None:
            call.output = keep(whole)
        records_gradient = name and self.with_backward and torch.is_grad_enabled()
        if watched.own is None or not (records_gradient and watched.own.requires_grad):
            return None
        whole_gradient = watched.gradient

        def note_gradient(gradient: torch.Tensor) -> None:
            call.gradient = keep(whole_gradient(gradient))

        return replaced(output, value, watched.rebuilt(_watched_view(watched.own, note_gradient)))


def _watched_view(value: torch.Tensor, note: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """A view of `value` that passes its gradient to `note`.

    `value` itself may also feed code inside the module. The view gets only the gradient from what follows the module,
    as its stand-in in a replay does.
    """
    view, witness, version = value.view_as(value), value.detach(), value._version

    def hook(gradient: torch.Tensor | None) -> None:
        # After a write in place, part of the gradient passes the view by.
        if gradient is not None and witness._version == version and not gradient.is_sparse:
            note(gradient)

    view.register_hook(hook)
    return view


def main_output(output: Any) -> torch.Tensor | None:
    """The first tensor in a module's output that has vectors of real numbers."""
    value = next((tensor for tensor in tensors(output) if tensor.is_floating_point() and tensor.ndim > 1), None)
    return None if value is None or isinstance(value, DTensor) or not value.numel() else value


def vectors_of(output: torch.Tensor) -> torch.Tensor:
    return output.detach().flatten(0, -2) if output.ndim > 1 else output.detach()[:, None]


def replaced(output: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    return map_tensors(lambda tensor: new if tensor is old else tensor, output)
