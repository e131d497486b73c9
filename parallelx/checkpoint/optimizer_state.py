"""An optimizer's state and parameter groups, by parameter name, so that they resume under any layout."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from parallelx.errors import UserError
from parallelx.models.weights import StoredWeights
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.placement import is_absent
from parallelx.training.optimizer import local_optimizer

# These say how the update is computed on this machine, and not what it is.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def gather_optimizer(model: ParallelModel, optimizer: Any) -> tuple[Iterator[tuple[str, torch.Tensor]], dict[str, Any]]:
    """The tensors that are shaped like their parameter, as `key.parameter`, and the rest for state.json."""
    placement, mesh, names = model.placement, model.mesh, _names(model, optimizer)
    states = local_optimizer(optimizer).state
    counters: dict[str, dict[str, float]] = collections.defaultdict(dict)
    keys: dict[str, set[str]] = collections.defaultdict(set)
    refusal = None
    for parameter, name in names.items():
        for key, value in states.get(parameter, {}).items():
            if key != "step" and getattr(value, "shape", None) == parameter.shape:
                keys[key].add(name)
            elif isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.ndim):
                counters[name][key] = value.item() if isinstance(value, torch.Tensor) else value
            elif value is not None:
                refusal = f"{type(optimizer).__name__} keeps {key}, which is not per element and cannot be joined."
    members = [{names[each] for each in group["params"] if each in names} for group in optimizer.param_groups]
    for other_counters, other_keys, other_members, refusal in mesh.world.gather_objects(  # noqa: B020
        (dict(counters), dict(keys), members, refusal)
    ):
        if refusal:
            raise UserError(refusal)
        counters |= other_counters
        for key, having in other_keys.items():
            keys[key] |= having
        if len(other_members) != len(members):
            raise UserError("The ranks' optimizers have different numbers of groups. Keep the empty ones too.")
        members = [own | other for own, other in zip(members, other_members, strict=True)]

    def select(key: str, name: str, parameter: torch.Tensor) -> torch.Tensor | None:
        if name not in keys[key]:
            return None
        value = states.get(parameter, {}).get(key)
        if local_optimizer(optimizer) is optimizer:
            return value
        # Under ZeRO 1, one data rank has all of a parameter's state.
        return mesh.data.all_reduce(torch.zeros_like(parameter.detach()) if value is None else value.clone())

    def moments(key: str) -> Iterator[tuple[str, torch.Tensor]]:
        outside = [(name, select(key, name, each)) for each, name in names.items() if name not in placement.places]
        for name, whole in itertools.chain(placement.whole(functools.partial(select, key)), outside):
            if whole is not None:
                yield f"{key}.{name}", whole

    groups = [
        {"settings": _settings(group), "parameters": sorted(held)}
        for group, held in zip(optimizer.param_groups, members, strict=True)
    ]
    state = {"optimizer": type(local_optimizer(optimizer)).__name__, "groups": groups, "counters": counters}
    return itertools.chain.from_iterable(map(moments, sorted(keys))), state


def check_groups(model: ParallelModel, optimizer: Any, state: dict[str, Any]) -> None:
    """Refuse, on every rank, an optimizer that the saved settings do not fit. The first checkpoints have none."""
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


def load_optimizer(model: ParallelModel, optimizer: Any, stored: StoredWeights, state: dict[str, Any]) -> None:
    placement, names, counters = model.placement, _names(model, optimizer), state["counters"]
    keys = {key.partition(".")[0] for key in stored.places}
    if counters and not keys:
        raise UserError("The checkpoint's training/ folder has lost its optimizer files. Copy the whole folder again.")
    for group, saved in zip(optimizer.param_groups, state.get("groups", []), strict=False):
        for key, value in saved["settings"].items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].copy_(torch.tensor(value))
            else:
                group[key] = tuple(value) if isinstance(group.get(key), tuple) else value

    def read(name: str, parameter: torch.Tensor, key: str) -> torch.Tensor:
        if name in placement.places:
            return placement.share_like_parameter(name, stored, key)
        return stored.read(key).to(parameter.device, copy=True)

    own = local_optimizer(optimizer)
    for group in own.param_groups:
        for parameter in filter(names.__contains__, group["params"]):
            name = names[parameter]
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            # torch's optimizers count in float tensors, and others in plain integers.
            own.state[parameter] = {
                key: torch.tensor(value, device=device) if isinstance(value, float) else value
                for key, value in counters.get(name, {}).items()
            } | {key: read(name, parameter, f"{key}.{name}") for key in keys if f"{key}.{name}" in stored}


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
