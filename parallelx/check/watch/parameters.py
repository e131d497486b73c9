"""Records the parameters around each update: weights, gradients, and what the optimizer starts from."""

from collections.abc import Iterable
from typing import Any

import torch

from parallelx.check.record import Parameter, Step, Update, Value
from parallelx.check.watch.description import pickled
from parallelx.check.watch.engines.base import Held
from parallelx.check.watch.engines.deepspeed import DeepSpeedOptimizer
from parallelx.check.watch.model import WatchedModel, aliases_of
from parallelx.check.watch.optimizers import TorchOptimizer
from parallelx.verify.compact import fingerprint
from parallelx.verify.tensor_file import TensorFile

Optimizer = TorchOptimizer | DeepSpeedOptimizer


class ParameterRecorder:
    """Fingerprints whole parameters on every rank, and stores them in `file`, which only the first rank has.

    One parameter is gathered at a time, and none is stored again while it is unchanged.
    """

    def __init__(self, file: TensorFile | None) -> None:
        self._file = file
        self._last: dict[str, Value] = {}
        self._other_names: dict[Any, str] = {}
        self._has_state: set[str] = set()
        # The parameters of the step that is being recorded.
        self.held: dict[str, Held] = {}
        self._aliases: dict[str, dict[int, list[str]]] = {}

    def include(self, models: list[WatchedModel], engines_hold: list[Held], tensors: Iterable[Any]) -> None:
        """Name the parameters of these models, and any of `tensors` that they lack, such as those of a head."""
        names = {model.index: model.names() for model in models}
        known = {id(handle) for held in [*engines_hold, *self.held.values()] for handle in held.handles}
        others = {id(each): Held.of(each, []) for each in tensors if id(each) not in known}
        for held in [*engines_hold, *others.values()]:
            aliases = {index: found for index, each in names.items() if (found := aliases_of(held.slots, each))}
            if aliases:
                index = min(aliases)
                name = f"model {index + 1}: " * bool(index) + aliases[index][0]
            else:
                key = held.slots[0] if held.slots else id(held.handles[0])
                name = self._other_names.setdefault(key, f"parameter {len(self._other_names) + 1} outside the model")
            self.held[name], self._aliases[name] = held, aliases

    def names_of(self, tensors: list[Any]) -> list[str]:
        given = set(map(id, tensors))
        return [name for name, held in self.held.items() if not given.isdisjoint(map(id, held.handles))]

    def before_update(self, step: Step, optimizer: Optimizer) -> list[str]:
        """Record the weights and gradients in `step`, and return the names of those that `optimizer` updates.

        With several optimizers, a parameter that this one does not update is not recorded again.
        """
        updated, kind = [], pickled(optimizer.kind, optimizer.kind)
        for name, held in self.held.items():
            group = held.agreed(optimizer.settings(held)) if held.trains else None
            if name in step.parameters and group is None:
                continue
            parameter = Parameter(self._aliases[name], held.dtype, self.value(name, held.weight()), held.trains)
            if held.trains and (gradient := held.gradient()) is not None:
                parameter.gradient = self.value(f"gradient of {name}", gradient)
                parameter.scale = optimizer.scale if group else 1.0
                step.is_finite &= bool(torch.stack(gradient.aminmax()).isfinite().all()) if gradient.numel() else True
                del gradient
            if group is not None:
                parameter.update = Update(kind, group, self._first_state(name, held, optimizer))
                updated.append(name)
            step.parameters[name] = parameter
        return updated

    def after_update(self, step: Step, names: list[str]) -> None:
        for name in names:
            update = step.parameters[name].update
            assert update is not None
            update.after = self.value(name, self.held[name].weight())

    def end_step(self, step: Step | None) -> None:
        """Forget the step's parameters. `step` is None if it was skipped."""
        self._has_state |= {name for name, each in step.parameters.items() if each.update} if step else set()
        self.held, self._aliases = {}, {}

    def value(self, name: str, tensor: torch.Tensor) -> Value:
        tensor = tensor.detach().cpu().contiguous()
        with torch.autocast("cpu", enabled=False):
            value = Value(fingerprint(tensor).numpy(), tuple(tensor.shape), tensor.dtype)
        if name in self._last and self._last[name].equals(value):
            return self._last[name]
        value.stored = self._file.keep(tensor) if self._file else None
        self._last[name] = value
        return value

    def _first_state(self, name: str, held: Held, optimizer: Optimizer) -> dict[str, Any] | None:
        """The optimizer's state before the parameter's first update; None for later ones, which the replay derives.

        It is empty unless the script goes on from a checkpoint.
        """
        if name in self._has_state:
            return None
        state = optimizer.state(held)
        entries = (
            held.agreed({key: _number(each) if _is_counter(each) else ... for key, each in state.items()} or None) or {}
        )
        return {
            key: self.value(f"{key} of {name}", held.moment(state.get(key))) if each is ... else each
            for key, each in entries.items()
        }


def _is_counter(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or not value.ndim


def _number(value: Any) -> Any:
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value
