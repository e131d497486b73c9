"""Checkpoints hold whole tensors under the model's own names, so any layout reads what any other wrote."""

import collections
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.distributed.optim import ZeroRedundancyOptimizer

from parallelx.checkpoint.files import (
    FORMAT,
    TRAINING,
    read_training_state,
    replacing,
    write_description,
    write_tensors,
)
from parallelx.errors import UserError
from parallelx.models.weights import StoredWeights
from parallelx.parallel import data_parallel
from parallelx.parallel.model import ParallelModel


def save_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> None:
    """Write a plain Hugging Face folder from rank 0. With an optimizer, its state and `extra` go in training/."""
    placement = model.placement
    weights = itertools.chain(model.whole_parameters(), placement.whole_buffers())
    moments, counters = _state_to_save(model, optimizer) if optimizer else (iter(()), {})
    trouble = None
    if model.mesh.world.rank == 0:
        try:
            with replacing(Path(folder)) as partial:
                write_tensors(partial, "model", weights)
                dtypes = collections.Counter(place.dtype for place in placement.places.values())
                write_description(partial, model.module, dtypes.most_common(1)[0][0])
                if optimizer:
                    write_tensors(partial / TRAINING, "optimizer", moments)
                    state = {"format": FORMAT, "counters": counters, "extra": extra or {}}
                    (partial / TRAINING / "state.json").write_text(json.dumps(state))
        except (OSError, SafetensorError) as error:
            trouble = f"The checkpoint could not be written to {folder} ({error}). Any earlier one there is whole."
        except UserError as error:
            trouble = str(error)
    # Joining tensors takes every rank, whether or not rank 0 could write them.
    collections.deque(itertools.chain(weights, moments), maxlen=0)
    if trouble := model.mesh.world.gather_objects(trouble)[0]:
        raise UserError(trouble)


def load_checkpoint(model: ParallelModel, folder: Path | str, optimizer: Any | None = None) -> dict[str, Any]:
    """Read this rank's share of the weights and, given an optimizer, of its state. Returns the saved `extra`."""
    folder, placement = Path(folder), model.placement
    state = read_training_state(folder) if optimizer else {}
    weights = StoredWeights.in_folder(folder)
    for name, place in placement.places.items():
        if weights.shapes.get(name) != place.shape:
            raise UserError(f"{folder} has no {name} of shape {tuple(place.shape)}. It was saved from another model.")
    placement.load_buffers(weights)
    for name in placement.held:
        data_parallel.local(placement.parameter(name)).copy_(
            data_parallel.local(placement.share_like_parameter(name, weights, name))
        )
    if optimizer:
        _load_optimizer(
            model, _own(optimizer), StoredWeights.in_folder(folder / TRAINING, "optimizer"), state["counters"]
        )
    return state.get("extra", {})


def optimizer_state(optimizer: Any) -> dict[torch.Tensor, dict[str, Any]]:
    """The state that this rank holds."""
    return _own(optimizer).state


def _own(optimizer: Any) -> torch.optim.Optimizer:
    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer


def _state_to_save(model: ParallelModel, optimizer: Any) -> tuple[Iterator[tuple[str, torch.Tensor]], dict]:
    """The tensors that are shaped like their parameter, as `key.parameter`, and each parameter's step counters."""
    placement, mesh, states = model.placement, model.mesh, optimizer_state(optimizer)
    counters: dict[str, dict[str, float]] = {}
    keys: dict[str, set[str]] = collections.defaultdict(set)
    for name in placement.held:
        parameter = placement.parameter(name)
        for key, value in states.get(parameter, {}).items():
            if key == "step":
                counters[name] = {key: float(value)}
            elif getattr(value, "shape", None) == parameter.shape:
                keys[key].add(name)
            elif value is not None:
                raise UserError(
                    f"{type(optimizer).__name__} keeps {key}, which is not per element and cannot be joined."
                )
    for other_counters, other_keys in mesh.world.gather_objects((counters, dict(keys))):
        counters |= other_counters
        for key, names in other_keys.items():
            keys[key] |= names

    def select(key: str, name: str, parameter: torch.Tensor) -> torch.Tensor | None:
        value = states.get(parameter, {}).get(key)
        if not isinstance(optimizer, ZeroRedundancyOptimizer) or name not in keys[key]:
            return value
        # Under ZeRO 1, one data rank has all of a parameter's state.
        return mesh.data.all_reduce(torch.zeros_like(parameter.detach()) if value is None else value.clone())

    moments = (
        (f"{key}.{name}", whole)
        for key in sorted(keys)
        for name, whole in placement.whole(functools.partial(select, key))
    )
    return moments, counters


def _load_optimizer(
    model: ParallelModel, optimizer: torch.optim.Optimizer, stored: StoredWeights, counters: dict
) -> None:
    placement = model.placement
    keys = {key.partition(".")[0] for key in stored.places}
    if counters and not keys:
        raise UserError("The checkpoint's training/ folder has lost its optimizer files. Copy the whole folder again.")
    names = {placement.parameter(name): name for name in placement.held}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            name = names[parameter]
            device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
            state = {key: torch.tensor(value, device=device) for key, value in counters.get(name, {}).items()}
            held = [key for key in keys if f"{key}.{name}" in stored]
            optimizer.state[parameter] = state | {
                key: placement.share_like_parameter(name, stored, f"{key}.{name}") for key in held
            }
