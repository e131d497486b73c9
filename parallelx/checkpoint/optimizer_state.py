"""An optimizer's state and parameter groups, by parameter name, so that they resume under any layout."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from parallelx.checkpoint.shards import CheckpointTensors, stored_dtype
from parallelx.errors import UserError
from parallelx.models.cut import Shard
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.placement import STAMP, is_absent
from parallelx.parallel.training.optimizer import UPDATE_COUNTS, constructor_arguments, local_optimizer

# These say how the update is computed on this machine, and not what it is.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
# The entries of any optimizer's `state_dict`. A class may add others, such as one step count for all parameters.
_USUAL_STATE = ("state", "param_groups", STAMP)


@dataclass
class _RankState:
    """What one rank's optimizer has, without the tensors' values. Parameters go by name."""

    groups: list[set[str]]
    counters: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By key and parameter: its shape here, its dtype, and whether it is split over ranks.
    tensors: dict[tuple[str, str], tuple[torch.Size, torch.dtype, bool]] = field(default_factory=dict)
    updates: dict[str, int] = field(default_factory=dict)
    refusal: str | None = None


class SavedOptimizer:
    """An optimizer as a checkpoint keeps it. All ranks make it together.

    Its tensors are named `key.parameter`, and keep their own dtypes and shapes. `description` has the rest, for JSON.
    """

    def __init__(self, model: ParallelModel, optimizer: Any) -> None:
        self.model, self._optimizer = model, local_optimizer(optimizer)
        self._is_zero_1 = self._optimizer is not optimizer
        names = _names(model, optimizer)
        self._parameters = {name: parameter for parameter, name in names.items()}
        self._ranks: list[_RankState] = model.mesh.world.gather_objects(self._describe_own(optimizer, names))
        for rank in self._ranks:
            if rank.refusal:
                raise UserError(rank.refusal)
            if len(rank.groups) != len(optimizer.param_groups):
                raise UserError("The ranks' optimizers have different numbers of groups. Keep the empty ones too.")
        members = [set().union(*held) for held in zip(*(rank.groups for rank in self._ranks), strict=True)]
        self.description: dict[str, Any] = {
            "optimizer": type(self._optimizer).__name__,
            "groups": [
                {"settings": _settings(group), "parameters": sorted(held)}
                for group, held in zip(optimizer.param_groups, members, strict=True)
            ],
            "counters": {name: entries for rank in self._ranks for name, entries in rank.counters.items()},
            "updates": {name: count for rank in self._ranks for name, count in rank.updates.items()},
        }
        if type(self._optimizer).state_dict is not torch.optim.Optimizer.state_dict:
            entries = self._optimizer.state_dict().items()
            self.description["other state"] = {key: value for key, value in entries if key not in _USUAL_STATE}

    def own_shards(self) -> dict[str, Shard]:
        """This rank's shard of each tensor."""
        shards = {}
        for (key, name), (_, _, is_split) in self._ranks[self.model.mesh.world.rank].tensors.items():
            value = self._own_value(key, name)
            if is_split and name in self.model.placement.places:
                shards[f"{key}.{name}"] = self.model.placement.shard(name, value)
            elif value.shape == self._parameters[name].shape:
                shards[f"{key}.{name}"] = Shard.of(value)
            else:
                # Parameters may share one, as bitsandbytes' share a code table, and safetensors refuses that.
                shards[f"{key}.{name}"] = Shard.of(value.clone())
        return shards

    def whole_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather the whole tensors one at a time, on all ranks."""
        world = self.model.mesh.world
        for key, name in sorted({entry for rank in self._ranks for entry in rank.tensors}):
            holders = [number for number, rank in enumerate(self._ranks) if (key, name) in rank.tensors]
            shape, dtype, is_split = self._ranks[holders[0]].tensors[key, name]
            value = self._own_value(key, name)
            if is_split:
                value = self._joined(name, value)
            elif len(holders) < world.size:
                sent = torch.empty(shape, dtype=dtype, device=self.model.mesh.device)
                value = world.broadcast(sent.copy_(value) if world.rank == holders[0] else sent, holders[0])
            yield f"{key}.{name}", value

    def counters(self) -> dict[str, dict[str, Any]]:
        """For each parameter, the single numbers in its state, such as its step count."""
        return {name: decode_counters(entries) for name, entries in self.description["counters"].items()}

    def miscounted(self) -> list[str]:
        """The parameters whose step count, on some rank, is not the number of updates that they were seen to get."""
        wrong = []
        for rank in self._ranks:
            counts = {name: decode_counters(entries).get("step") for name, entries in rank.counters.items()}
            # SGD keeps no count.
            if any(count is not None for count in counts.values()):
                wrong += [name for name, updates in rank.updates.items() if counts.get(name) != updates]
        return wrong

    def shared_numbers(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What it keeps for all parameters together: the numbers in its first group, and those among its attributes.

        Its constructor's arguments are left out, since they are settings.
        """
        arguments = constructor_arguments(self._optimizer)

        def numbers(values: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if key not in arguments and type(value) in (int, float)}

        return numbers(self._optimizer.param_groups[0]), numbers(vars(self._optimizer))

    def _describe_own(self, optimizer: Any, names: dict[torch.Tensor, str]) -> _RankState:
        groups = [{names[each] for each in group["params"] if each in names} for group in optimizer.param_groups]
        own = _RankState(groups)
        own.updates = {names[each]: count for each, count in UPDATE_COUNTS.get(self._optimizer, {}).items()}
        for name, parameter in self._parameters.items():
            place = self.model.placement.places.get(name)
            is_split = isinstance(parameter, DTensor) or bool(place and place.is_cut)
            for key, value in self._optimizer.state.get(parameter, {}).items():
                is_tensor = isinstance(value, torch.Tensor)
                is_per_element = is_tensor and key != "step" and value.shape == parameter.shape
                if is_per_element or (is_tensor and value.ndim and not is_split):
                    own.tensors[key, name] = value.shape, value.dtype, is_split
                elif isinstance(value, int | float | str) or (is_tensor and not value.ndim):
                    own.counters.setdefault(name, {})[key] = _encode_counter(value)
                elif value is not None:
                    kind = type(self._optimizer).__name__
                    own.refusal = f"{kind} keeps {key}, which is not per element and cannot be joined."
        return own

    def _own_value(self, key: str, name: str) -> Any:
        return self._optimizer.state.get(self._parameters[name], {}).get(key) if name in self._parameters else None

    def _joined(self, name: str, value: Any) -> Any:
        placement = self.model.placement
        if name not in placement.places:
            return value.full_tensor()
        if self._is_zero_1 and name in placement.held and not placement.places[name].experts:
            # One data rank has all of a parameter's state.
            own = torch.zeros_like(placement.parameter(name).detach())
            value = self.model.mesh.copies.group.all_reduce(own if value is None else own.copy_(value))
        return placement.whole_of(name, value)


def check_optimizer_fits(
    model: ParallelModel, optimizer: Any, stored: CheckpointTensors, state: dict[str, Any]
) -> None:
    """Refuse, on every rank, an optimizer that cannot take the saved state.

    The first release saved no groups, so its checkpoints are not checked.
    """
    if "groups" not in state:
        return
    names, kind = _names(model, optimizer), type(local_optimizer(optimizer)).__name__
    saved = {name: index for index, group in enumerate(state["groups"]) for name in group["parameters"]}
    fits = kind == state["optimizer"] and len(optimizer.param_groups) == len(state["groups"])
    for index, group in enumerate(optimizer.param_groups):
        fits &= all(saved.get(names[each], index) == index for each in group["params"] if each in names)
    if not all(model.mesh.world.gather_objects(fits)):
        raise UserError(
            f"The checkpoint was saved with {state['optimizer']} with {len(state['groups'])} parameter groups, which "
            f"this {kind} does not match. Build it as it was, or load the weights alone by passing no optimizer."
        )
    for full_name, shape in stored.shapes.items():
        place = model.placement.places.get(full_name.partition(".")[2])
        if place and shape != place.shape and (place.is_cut or model.is_sharded):
            raise UserError(
                f"{kind} keeps {full_name} for the whole parameter, and {model.mesh.layout.name} splits that. Resume "
                "on a layout that keeps parameters whole, such as dp2 or pp2."
            )


def load_optimizer(model: ParallelModel, optimizer: Any, stored: CheckpointTensors, state: dict[str, Any]) -> None:
    own, names = local_optimizer(optimizer), _names(model, optimizer)
    if state.get("other state"):
        own.load_state_dict(own.state_dict() | state["other state"])
    for group, saved in zip(optimizer.param_groups, state.get("groups", []), strict=False):
        for key, value in saved["settings"].items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].copy_(torch.tensor(value))
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value
    keys = {full_name.partition(".")[0] for full_name in stored.shapes}
    # torch's optimizers need their state in the parameter's dtype, which may have changed since the save.
    follows_parameter = type(own).__module__.startswith("torch.optim.")

    def read(full_name: str, parameter: torch.Tensor) -> torch.Tensor:
        name = names[parameter]
        dtype = parameter.dtype if follows_parameter else stored_dtype(stored, full_name)
        place = model.placement.places.get(name)
        if place is None or stored.shapes[full_name] != place.shape:
            return stored.read(full_name).to(parameter.device, dtype, copy=True)
        value = torch.empty_like(parameter.detach(), dtype=dtype)
        stored.fill(full_name, model.placement.shard(name, value))
        return value

    for group in own.param_groups:
        for parameter in filter(names.__contains__, group["params"]):
            name = names[parameter]
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            counters = decode_counters(state["counters"].get(name, {}), device, parameter)
            tensors = {key: read(f"{key}.{name}", parameter) for key in keys if f"{key}.{name}" in stored}
            own.state[parameter] = counters | tensors
            # Released versions saved no count of their own.
            updates = state.get("updates", {}).get(name, int(counters.get("step", 0)))
            if own in UPDATE_COUNTS and updates:
                UPDATE_COUNTS[own][parameter] = updates


def decode_counters(entries: dict[str, Any], device: Any = "cpu", parameter: Any = None) -> dict[str, Any]:
    """A parameter's counters as the optimizer keeps them, from JSON."""

    def decode(value: Any) -> Any:
        match value:
            case float():
                return torch.tensor(value, device=device)
            case {"float": number}:
                return number
            case {"tensor": number, "dtype": dtype}:
                return torch.tensor(number, dtype=getattr(torch, dtype), device=device)
            # Released versions stored small tensors so, such as Adafactor's row statistics.
            case list() if parameter is not None:
                return torch.tensor(value, dtype=parameter.dtype, device=parameter.device)
        return value

    return {key: decode(value) for key, value in entries.items()}


def _encode_counter(value: Any) -> Any:
    """A bare float stands for a float32 tensor, which is what torch's step counts are."""
    if not isinstance(value, torch.Tensor):
        return {"float": value} if isinstance(value, float) else value
    if value.dtype == torch.float32:
        return value.item()
    return {"tensor": value.item(), "dtype": str(value.dtype).removeprefix("torch.")}


def _names(model: ParallelModel, optimizer: Any) -> dict[torch.Tensor, str]:
    """The optimizer's parameters that this rank holds. Those from outside the model, such as a loss's, are numbered."""
    known = {model.placement.parameter(name): name for name in model.placement.held}
    held = [
        each for group in optimizer.param_groups for each in group["params"] if each in known or not is_absent(each)
    ]
    numbers = itertools.count()
    return {each: known[each] if each in known else f"outside the model {next(numbers)}" for each in held}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}
