"""Checkpoints hold whole tensors under the model's own names, so any layout reads what any other wrote."""

import collections
import functools
import itertools
import json
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from parallelx.checkpoint import adapters, generators
from parallelx.checkpoint.extra import decode, encode
from parallelx.checkpoint.files import (
    FORMAT,
    TRAINING,
    read_training_state,
    replacing,
    write_description,
    write_tensors,
)
from parallelx.checkpoint.optimizer_state import check_groups, gather_optimizer, load_optimizer
from parallelx.errors import UserError
from parallelx.models.weights import StoredWeights
from parallelx.parallel import data_parallel
from parallelx.parallel.comm.group import Group
from parallelx.parallel.model import ParallelModel


def save_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> None:
    """Write a plain Hugging Face folder from rank 0, or for a PEFT model its adapters.

    training/ gets `extra` and, with an optimizer, its state and settings and the random generators' states.
    """
    model.begin("save_checkpoint", optimizer is None)
    placement = model.placement
    weights = itertools.chain(model.whole_parameters(), placement.whole_buffers())
    moments, state = gather_optimizer(model, optimizer) if optimizer else (iter(()), {})
    states = generators.gather(model) if optimizer else []
    text = _state_text(model, state, extra or {})
    write_model: Callable[[Path], None] = functools.partial(_write_model, model, weights)
    if adapters.has_adapters(model.module):
        write_model = adapters.writer(model, weights, state["counters"] if optimizer else None)
    trouble = None
    if model.mesh.world.rank == 0:
        try:
            with replacing(Path(folder)) as partial:
                write_model(partial)
                if optimizer:
                    write_tensors(partial / TRAINING, "optimizer", moments)
                    write_tensors(partial / TRAINING, "generators", states)
                if optimizer or extra:
                    (partial / TRAINING).mkdir(exist_ok=True)
                    (partial / TRAINING / "state.json").write_text(text)
        except (OSError, SafetensorError) as error:
            trouble = f"The checkpoint could not be written to {folder} ({error}). Any earlier one there is whole."
        except UserError as error:
            trouble = str(error)
    # Joining tensors takes every rank, whether or not rank 0 could write them.
    collections.deque(itertools.chain(weights, moments), maxlen=0)
    if trouble := model.mesh.world.gather_objects(trouble)[0]:
        raise UserError(trouble)


def load_checkpoint(model: ParallelModel, folder: Path | str, optimizer: Any | None = None) -> dict[str, Any]:
    """Read this rank's share of the weights and, given an optimizer, the training state. Returns the saved `extra`."""
    model.begin("load_checkpoint", optimizer is None)
    folder, placement = Path(folder), model.placement
    state = read_training_state(folder) if optimizer or (folder / TRAINING / "state.json").exists() else {}
    if optimizer and "counters" not in state:
        raise UserError(f"{folder} was saved without an optimizer. Pass none to load its weights alone.")
    if not adapters.has_adapters(model.module) or _has_whole_model(folder, placement.places):
        weights, names = StoredWeights.in_folder(folder), list(placement.places)
    else:
        weights, names = adapters.read(folder, model.module, list(placement.places))
    for name in names:
        if weights.shapes.get(name) != (shape := placement.places[name].shape):
            raise UserError(f"{folder} has no {name} of shape {tuple(shape)}. It was saved from another model.")
    if optimizer:
        check_groups(model, optimizer, state)
    placement.load_buffers(weights)
    for name in filter(placement.held.__contains__, names):
        share = placement.share_like_parameter(name, weights, name)
        data_parallel.local(placement.parameter(name)).copy_(data_parallel.local(share))
    if optimizer:
        load_optimizer(model, optimizer, StoredWeights.in_folder(folder / TRAINING, "optimizer"), state)
        generators.restore(model, StoredWeights.in_folder(folder / TRAINING, "generators"), state.get("dropout"))
    return _own_extra(state, model.mesh.world)


def _state_text(model: ParallelModel, state: dict[str, Any], extra: dict[str, Any]) -> str:
    """The ranks' `extra` may differ, as their places in the data do."""
    own: str | TypeError
    try:
        json.dumps(state)
        own = json.dumps(encode(extra))
    except TypeError as error:
        own = error
    texts = model.mesh.world.gather_objects(own)
    if trouble := next((each for each in texts if isinstance(each, TypeError)), None):
        raise UserError(f"`extra` and the optimizer's settings must be numbers, text or lists ({trouble}).")
    extras = {"extra": json.loads(texts[0])}
    if len(set(texts)) > 1:
        extras["extra by rank"] = [json.loads(text) for text in texts]
    return json.dumps({"format": FORMAT, **state, "dropout": generators.dropout_state(model), **extras})


def _own_extra(state: dict[str, Any], world: Group) -> dict[str, Any]:
    by_rank = state.get("extra by rank", [])
    if by_rank and len(by_rank) != world.size:
        warnings.warn(f"{len(by_rank)} ranks each saved their own `extra`. All now get the first one's.", stacklevel=3)
    return decode(by_rank[world.rank] if len(by_rank) == world.size else state.get("extra", {}))


def _has_whole_model(folder: Path, names: Iterable[str]) -> bool:
    """The first release saved a model with adapters as it saved any other."""
    return not any(folder.glob("**/adapter_model.*")) and set(names) <= StoredWeights.in_folder(folder).places.keys()


def _write_model(model: ParallelModel, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    write_tensors(folder, "model", weights)
    dtypes = collections.Counter(place.dtype for place in model.placement.places.values())
    write_description(folder, model.module, dtypes.most_common(1)[0][0])
