"""An optimizer's state and parameter groups, by parameter name, so that they resume under any layout."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from parallelx.checkpoint.files import restored_counter
from parallelx.checkpoint.shards import ShardedTensors
from parallelx.errors import UserError
from parallelx.models.shard import Shard
from parallelx.models.stored import StoredWeights
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.placement import is_absent
from parallelx.training.optimizer import local_optimizer

# These say how the update is computed on this machine, and not what it is.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


class SavedOptimizer:
    """An optimizer as a checkpoint keeps it. All ranks make it together.

    Moments are the tensors that are shaped like their parameter, named `key.parameter`. `description` is the rest.
    """

    def __init__(self, model: ParallelModel, optimizer: Any) -> None:
        self._placement, self._data, self._names = model.placement, model.mesh.copies.group, _names(model, optimizer)
        self._states, self._is_zero_1 = local_optimizer(optimizer).state, local_optimizer(optimizer) is not optimizer
        names = self._names
        counters: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        # The parameters that have each kind of moment, on any rank.
        self._keys: dict[str, set[str]] = collections.defaultdict(set)
        refusal = None
        for parameter, name in names.items():
            for key, value in self._states.get(parameter, {}).items():
                if key != "step" and getattr(value, "shape", None) == parameter.shape:
                    self._keys[key].add(name)
                elif isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.ndim):
                    counters[name][key] = value.item() if isinstance(value, torch.Tensor) else value
                elif _is_factor(value, parameter) and self._is_whole(name, parameter):
                    counters[name][key] = value.tolist()
                elif value is not None:
                    refusal = f"{type(optimizer).__name__} keeps {key}, which is not per element and cannot be joined."
        members = [{names[each] for each in group["params"] if each in names} for group in optimizer.param_groups]
        for other_counters, other_keys, other_members, refusal in model.mesh.world.gather_objects(  # noqa: B020
            (dict(counters), dict(self._keys), members, refusal)
        ):
            if refusal:
                raise UserError(refusal)
            counters |= other_counters
            for key, having in other_keys.items():
                self._keys[key] |= having
            if len(other_members) != len(members):
                raise UserError("The ranks' optimizers have different numbers of groups. Keep the empty ones too.")
            members = [own | other for own, other in zip(members, other_members, strict=True)]
        groups = [
            {"settings": _settings(group), "parameters": sorted(held)}
            for group, held in zip(optimizer.param_groups, members, strict=True)
        ]
        kind = type(local_optimizer(optimizer)).__name__
        self.description: dict[str, Any] = {"optimizer": kind, "groups": groups, "counters": counters}

    def own_moments(self) -> dict[str, Shard]:
        """This rank's shard of each moment."""
        placement = self._placement
        return {
            f"{key}.{name}": placement.shard(name, value) if name in placement.places else Shard.of(value)
            for parameter, name in self._names.items()
            for key, value in self._states.get(parameter, {}).items()
            if name in self._keys.get(key, ())
        }

    def whole_moments(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Gather the whole moments one at a time, on all ranks."""
        placement = self._placement
        for key in sorted(self._keys):
            select = functools.partial(self._select, key)
            outside = [(name, select(name, each)) for each, name in self._names.items() if name not in placement.places]
            for name, whole in itertools.chain(placement.whole(select), outside):
                if whole is not None:
                    yield f"{key}.{name}", whole

    def _is_whole(self, name: str, parameter: torch.Tensor) -> bool:
        place = self._placement.places.get(name)
        return not isinstance(parameter, DTensor) and not (place and place.is_cut)

    def _select(self, key: str, name: str, parameter: torch.Tensor) -> torch.Tensor | None:
        if name not in self._keys[key]:
            return None
        value = self._states.get(parameter, {}).get(key)
        place = self._placement.places.get(name)
        if not self._is_zero_1 or (place and place.experts):
            return value
        # One data rank has all of a parameter's state.
        return self._data.all_reduce(torch.zeros_like(parameter.detach()) if value is None else value.clone())


def check_groups(model: ParallelModel, optimizer: Any, state: dict[str, Any]) -> None:
    """Refuse, on every rank, an optimizer of another class or with other groups than the saved one.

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
            f"The checkpoint is of {state['optimizer']} with {len(state['groups'])} parameter groups, which this "
            f"{kind} does not match. Build it as it was, or load the weights alone by passing no optimizer."
        )


def load_optimizer(
    model: ParallelModel, optimizer: Any, stored: ShardedTensors | StoredWeights, state: dict[str, Any]
) -> None:
    placement, names, counters = model.placement, _names(model, optimizer), state["counters"]
    keys = {key.partition(".")[0] for key in stored.shapes}
    for group, saved in zip(optimizer.param_groups, state.get("groups", []), strict=False):
        for key, value in saved["settings"].items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].copy_(torch.tensor(value))
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value

    def read(name: str, parameter: torch.Tensor, key: str) -> torch.Tensor:
        if name not in placement.places:
            return stored.read(key).to(parameter.device, copy=True)
        moment = torch.empty_like(parameter.detach())
        stored.fill(key, placement.shard(name, moment))
        return moment

    own = local_optimizer(optimizer)
    for group in own.param_groups:
        for parameter in filter(names.__contains__, group["params"]):
            name = names[parameter]
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            own.state[parameter] = {
                key: restored_counter(value, parameter, device) for key, value in counters.get(name, {}).items()
            } | {key: read(name, parameter, f"{key}.{name}") for key in keys if f"{key}.{name}" in stored}


def _is_factor(value: Any, parameter: torch.Tensor) -> bool:
    """Whether this state is much smaller than its parameter, as Adafactor's statistics of rows and columns are."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() < parameter.numel()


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
