"""Checkpoints hold whole tensors under the model's own names, so any layout reads what any other wrote."""

import collections
import functools
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from parallelx.checkpoint import adapters, generators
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
from parallelx.models.structure import transformers_model
from parallelx.models.weights import StoredWeights
from parallelx.parallel import data_parallel
from parallelx.parallel.model import ParallelModel


def save_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> None:
    """Write a plain Hugging Face folder from rank 0, or for a PEFT model its adapters.

    training/ gets `extra` and, with an optimizer, its state and settings and the random generators' states.
    """
    model.begin("save_checkpoint", optimizer is None)
    placement, is_adapter = model.placement, transformers_model(model.module) is not model.module
    weights = itertools.chain(model.whole_parameters(), placement.whole_buffers())
    moments, state = gather_optimizer(model, optimizer) if optimizer else (iter(()), {})
    states = generators.gather(model) if optimizer else []
    try:
        text = json.dumps({"format": FORMAT, **state, "dropout": generators.dropout_state(model), "extra": extra or {}})
    except TypeError as error:
        raise UserError(f"`extra` and the optimizer's settings must be numbers, text or lists ({error}).") from error
    write_model = adapters.writer(model, weights) if is_adapter else functools.partial(_write_model, model, weights)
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
    if transformers_model(model.module) is model.module:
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
    return state.get("extra", {})


def _write_model(model: ParallelModel, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    write_tensors(folder, "model", weights)
    dtypes = collections.Counter(place.dtype for place in model.placement.places.values())
    write_description(folder, model.module, dtypes.most_common(1)[0][0])
