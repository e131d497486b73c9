"""Reads a rank's share of a checkpoint into a model, having checked that the two belong together."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint import adapters
from parallelx.checkpoint.damage import refuse_damaged_together
from parallelx.checkpoint.files import MODEL, OPTIMIZER, STATE, TRAINING, folder_checksum, read_training_state
from parallelx.checkpoint.optimizer_state import check_optimizer_fits, load_optimizer
from parallelx.checkpoint.shards import CheckpointTensors, ShardedTensors, open_tensors
from parallelx.checkpoint.training_state import own_extra, restore_generators
from parallelx.errors import UserError
from parallelx.models.stored import StoredWeights
from parallelx.parallel.comm.together import reading_together
from parallelx.parallel.model import ParallelModel


def read_checkpoint(model: ParallelModel, folder: Path, optimizer: Any | None) -> dict[str, Any]:
    """Returns the saved `extra`. Everything is opened before anything is changed, so a bad folder does no harm."""
    placement, world = model.placement, model.mesh.world
    with reading_together(world):
        state = _open_state(folder, has_optimizer=optimizer is not None)
        weights, names = open_weights(model, folder)
        _check_unread(model, weights, folder, is_resuming=optimizer is not None)
        if optimizer:
            optimizer_tensors = _open_optimizer_tensors(folder, state)
            generators = StoredWeights.in_folder(folder / TRAINING, "generators")
    if len(set(world.gather_objects(folder_checksum(folder)))) > 1:
        raise UserError(f"The ranks see different checkpoints in {folder}. Copy rank 0's to every machine.")
    refuse_damaged_together(folder, world, has_optimizer=optimizer is not None)
    if optimizer:
        check_optimizer_fits(model, optimizer, optimizer_tensors, state)
    placement.load_buffers(weights)
    placement.fill(names, weights)
    if optimizer:
        load_optimizer(model, optimizer, optimizer_tensors, state)
        restore_generators(model, generators, state.get("dropout"))
    return own_extra(state, world)


def _open_state(folder: Path, *, has_optimizer: bool) -> dict[str, Any]:
    if not folder.is_dir():
        earlier = folder.with_name(f"{folder.name}.earlier")
        hint = f" A save was cut short: load {earlier}." if earlier.is_dir() else ""
        raise UserError(f"There is no folder {folder}.{hint}")
    state = read_training_state(folder) if has_optimizer or (folder / TRAINING / STATE).exists() else {}
    if has_optimizer and "counters" not in state:
        raise UserError(f"{folder} was saved without an optimizer. Pass none to load its weights alone.")
    return state


def _open_optimizer_tensors(folder: Path, state: dict[str, Any]) -> CheckpointTensors:
    """Open the optimizer's tensors, and refuse a folder that has lost them or their step counts.

    Only the first release's checkpoints may have no file at all.
    """
    if (state["counters"] or "groups" in state) and not any((folder / TRAINING).glob(f"{OPTIMIZER}*")):
        raise UserError(f"{folder / TRAINING} has lost its optimizer files. Copy the whole folder again.")
    tensors = open_tensors(folder, OPTIMIZER)
    # Adam's averages mean nothing without the count of their steps.
    for name in (key.removeprefix("exp_avg_sq.") for key in tensors.shapes if key.startswith("exp_avg_sq.")):
        if not state["counters"].get(name) and f"step.{name}" not in tensors:
            raise UserError(f"{folder / TRAINING / STATE} has lost the step count of {name}. Copy the file again.")
    return tensors


def open_weights(model: ParallelModel, folder: Path) -> tuple[CheckpointTensors, list[str]]:
    """The checkpoint's weights, and the parameters that they are for."""
    weights, names = open_tensors(folder, MODEL), list(model.placement.places)
    if adapters.has_adapters(model.module) and isinstance(weights, ShardedTensors):
        names = [name for name in names if name in weights or adapters.is_adapter(model.module, name)]
    elif adapters.has_adapters(model.module) and not _has_whole_model(folder, weights.shapes, names):
        weights, names = adapters.read(folder, model.module, names)
    for name in names:
        if weights.shapes.get(name) != (shape := model.placement.places[name].shape):
            raise UserError(f"{folder} has no {name} of shape {tuple(shape)}. It was saved from another model.")
    return weights, names


def _has_whole_model(folder: Path, stored: Iterable[str], names: Iterable[str]) -> bool:
    """Whether a model with adapters was saved like any other, as the first release did."""
    return not any(folder.glob("**/adapter_model.*")) and set(names) <= set(stored)


def _check_unread(model: ParallelModel, weights: CheckpointTensors, folder: Path, *, is_resuming: bool) -> None:
    """Refuse two different tensors that the model ties, and a resume with tensors that it lacks.

    Weights alone are loaded with a warning of those, as by `from_pretrained`.
    """
    known = {name for name, _ in model.module.named_buffers(remove_duplicate=False)}
    for name, place in model.placement.places.items():
        known.update(place.names)
        for alias in (alias for alias in place.names if alias != name and alias in weights and name in weights):
            if not torch.equal(weights.read(alias), weights.read(name)):
                raise UserError(
                    f"{folder} has different {name} and {alias}, which this model ties. Build it with "
                    "tie_word_embeddings=False."
                )
    unread = sorted(weights.shapes.keys() - known)
    if unread and is_resuming:
        raise UserError(
            f"{folder} has {len(unread)} tensors that the model lacks, such as {unread[0]}, so its training cannot "
            "resume in this model. Build the model as it was, or load the weights alone by passing no optimizer."
        )
    if unread:
        warnings.warn(
            f"{len(unread)} tensors of {folder} are left out, as the model lacks them: {unread[0]} is one.",
            stacklevel=4,
        )
