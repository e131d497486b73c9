"""Records the parameters around each update: weights, gradients, and what the optimizer starts from."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from parallelx.check.pickled_optimizer import PickledOptimizer, dump_class, dump_optimizer
from parallelx.check.pickling import pickled
from parallelx.check.record import Parameter, ParameterUpdate, Step, WholeTensor
from parallelx.check.watch.engines.base import Held, WatchedOptimizer, whole
from parallelx.check.watch.model import WatchedModel, aliases_of
from parallelx.utils.optimizers import ELEMENTWISE
from parallelx.utils.trees import map_tensors
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import TensorFile, fingerprint, sample_of


class ParameterRecorder:
    """Fingerprints whole parameters on every rank, and stores them in `file`, which only the first rank has.

    One parameter is gathered at a time, and none is stored again while it is unchanged.
    """

    def __init__(self, file: TensorFile | None) -> None:
        self._file = file
        self._last: dict[str, WholeTensor] = {}
        self._other_names: dict[Any, str] = {}
        self._has_state: set[str] = set()
        # The parameters of the step that is being recorded.
        self.held: dict[str, Held] = {}

    def include(self, models: list[WatchedModel], engines_hold: list[Held], tensors: Iterable[Any]) -> None:
        """Name the parameters of these models, and any of `tensors` that they lack, such as those of a head."""
        names = {model.index: model.names() for model in models}
        known = {id(handle) for held in [*engines_hold, *self.held.values()] for handle in held.handles}
        others = {id(each): Held.of(each, []) for each in tensors if id(each) not in known}
        for held in [*engines_hold, *others.values()]:
            held.aliases = {index: found for index, each in names.items() if (found := aliases_of(held.slots, each))}
            if held.aliases:
                index, (first, *_) = min(held.aliases.items())
                name = f"model {index + 1}: {first}" if index else first
            else:
                key = held.slots[0] if held.slots else id(held.handles[0])
                name = self._other_names.setdefault(key, f"parameter {len(self._other_names) + 1} outside the model")
            self.held[name] = held

    def names_of(self, tensors: list[Any]) -> list[str]:
        given = set(map(id, tensors))
        return [name for name, held in self.held.items() if not given.isdisjoint(map(id, held.handles))]

    def before_update(self, step: Step, optimizer: WatchedOptimizer) -> dict[str, ParameterUpdate]:
        """Record the weights and gradients in `step`, and return the updates that `optimizer` is about to make.

        With several optimizers, a parameter that this one does not update is not recorded again.
        """
        updates = {}
        as_built = self._pickle(optimizer)
        for name, held in self.held.items():
            group = held.agreed(optimizer.settings(held)) if held.trains else None
            if name in step.parameters and group is None:
                continue
            is_new, weight = name not in self._last, held.weight()
            parameter = Parameter(held.aliases, held.dtype, self.value(name, weight), held.trains)
            parameter.looks_uninitialised = is_new and _looks_uninitialised(weight)
            del weight
            if held.trains and (gradient := held.gradient()) is not None:
                parameter.gradient = self.value(f"gradient of {name}", gradient)
                parameter.scale = optimizer.scale if group else 1.0
                if gradient.numel():
                    step.is_finite &= bool(torch.stack(gradient.aminmax()).isfinite().all())
                del gradient
            if group is not None:
                # The replay derives the tensors of later states. A flat buffer's step count is not the parameter's.
                is_first = name not in self._has_state
                state, has_state = None, bool(held.agreed(optimizer.has_state(held) or None))
                if is_first or not held.is_flattened:
                    state = self._state(name, optimizer, with_tensors=is_first)
                parameter.update = updates[name] = ParameterUpdate(as_built, group, state, has_state)
            step.parameters[name] = parameter
        return updates

    def after_update(self, optimizer: WatchedOptimizer, updates: dict[str, ParameterUpdate]) -> None:
        is_elementwise = type(optimizer.stepper) in ELEMENTWISE
        for name, update in updates.items():
            held = self.held[name]
            update.after = self.value(name, held.weight())
            update.keeps_state = bool(held.agreed(optimizer.has_state(held) or None))
            if not held.is_flattened:
                update.state_after = self._state(name, optimizer, with_tensors=not is_elementwise)
            elif not is_elementwise:
                # Only to refuse a quantised state, which the first update has just made.
                optimizer.state(held)

    def end_step(self, step: Step | None) -> None:
        """Forget the step's parameters. `step` is None if it was skipped."""
        if step:
            self._has_state |= {name for name, each in step.parameters.items() if each.update}
        self.held = {}

    def value(self, name: str, tensor: torch.Tensor) -> WholeTensor:
        tensor = tensor.detach().cpu().contiguous()
        with torch.autocast("cpu", enabled=False):
            value = WholeTensor(fingerprint(tensor), tuple(tensor.shape), tensor.dtype)
        if name in self._last and self._last[name].equals(value):
            return self._last[name]
        value.stored = self._file.keep(tensor) if self._file else None
        self._last[name] = value
        return value

    def _pickle(self, optimizer: WatchedOptimizer) -> PickledOptimizer | None:
        if self._file is None:
            return None
        kind = type(optimizer.stepper)
        names = {id(held.handles[0]): name for name, held in self.held.items() if not held.is_flattened}
        dump = functools.partial(dump_optimizer, groups=optimizer.groups, names=names)
        return PickledOptimizer(pickled(kind, kind, dump_class), pickled(optimizer.stepper, kind, dump))

    def _state(self, name: str, optimizer: WatchedOptimizer, *, with_tensors: bool) -> ParameterState:
        """The optimizer's state for one parameter. All ranks call this together."""
        held = self.held[name]
        state = optimizer.state(held, with_tensors=with_tensors)

        def described(value: Any) -> Any:
            """`...` stands for a tensor that is stored as the parameter is, and so may have to be joined."""
            if getattr(value, "ndim", 0) and (held.is_flattened or value.shape == held.handles[0].shape):
                return ...
            return map_tensors(lambda each: whole(each).to("cpu", copy=True), value)

        entries = held.agreed({key: described(value) for key, value in state.items()} or None) or {}
        counters, tensors = {}, {}
        for key, entry in entries.items():
            if entry is not ... and not getattr(entry, "ndim", 0):
                counters[key] = entry
            elif with_tensors:
                value = held.state_tensor(state.get(key)) if entry is ... else entry
                tensors[key] = self.value(f"{key} of {name}", value)
        return ParameterState(counters, tensors if with_tensors else None, is_from_cpu=held.handles[0].is_cpu)


def _looks_uninitialised(weight: torch.Tensor) -> bool:
    """Whether it has NaN, or mostly the sizes that pointers and small integers have when they are read as numbers."""
    if not weight.is_floating_point() or not weight.numel():
        return False
    sizes = sample_of(weight, 2**12).double().abs()
    sizes = sizes[(sizes != 0) & sizes.isfinite()]
    is_wild = (sizes < 1e-30) | (sizes > 1e15)
    return bool(weight.max().isnan()) or 2 * int(is_wild.sum()) > len(sizes)
