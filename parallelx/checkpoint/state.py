"""Saves and loads checkpoints. Tensors keep their own names and whole shapes, so any layout reads any other's."""

import collections
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint import adapters, generators
from parallelx.checkpoint.background import PendingSave, finish_in_background, finish_pending
from parallelx.checkpoint.draft import Draft
from parallelx.checkpoint.files import (
    MODEL,
    OPTIMIZER,
    TRAINING,
    folder_checksum,
    read_training_state,
    write_description,
    write_tensors,
    writing,
)
from parallelx.checkpoint.optimizer_state import check_groups, load_optimizer
from parallelx.checkpoint.shards import ShardedTensors, open_tensors
from parallelx.checkpoint.training_state import TrainingState, own_extra
from parallelx.checkpoint.writer import ShardWriter
from parallelx.errors import UserError
from parallelx.models.shard import Shard
from parallelx.models.stored import StoredWeights
from parallelx.parallel.comm.together import raise_together, reading_together
from parallelx.parallel.model import ParallelModel

_WRITERS: weakref.WeakKeyDictionary[ParallelModel, ShardWriter] = weakref.WeakKeyDictionary()


def save_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> None:
    """Write a plain Hugging Face folder, or for a PEFT model its adapters, and return once it is on disk.

    training/ gets `extra` and, with an optimizer, its state and settings and the random generators' states.
    """
    model.begin("save_checkpoint", optimizer is None)
    finish_pending(model.mesh.world)
    _export(model, TrainingState(model, optimizer, extra), Draft(Path(folder), model.mesh.world))


def start_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> PendingSave:
    """Copy this rank's shards aside, and write them in the background. Only `load_checkpoint` reads the result.

    The next save or load waits for it, as does the interpreter's exit, and raises if it failed.
    """
    model.begin("start_checkpoint", optimizer is None)
    world = model.mesh.world
    finish_pending(world)
    training, draft = TrainingState(model, optimizer, extra), Draft(Path(folder), world)
    if not draft.is_shared:
        _export(model, training, draft)
        message = "Not every rank sees the checkpoint's folder, so rank 0 has written all of it while training waited."
        warnings.warn(f"{message} Save to a shared disk.", stacklevel=2)
        return PendingSave(draft.folder, lambda: None)

    def describe() -> None:
        training.write(draft.path, has_shards=True)
        if not adapters.has_adapters(model.module):
            _describe_model(model, draft.path)

    try:
        writer = _WRITERS.setdefault(model, ShardWriter(world))
        live = writer.plan({MODEL: _weight_shards(model, training)} | training.shards())
        staged, trouble = writer.stage(live, model.mesh.device), draft.on_first_rank(describe)
    except BaseException:
        draft.discard()
        raise
    write = functools.partial(staged.write, draft.path)
    return finish_in_background(draft, lambda: trouble or draft.attempt(write), world, staged.total_bytes)


def load_checkpoint(model: ParallelModel, folder: Path | str, optimizer: Any | None = None) -> dict[str, Any]:
    """Read this rank's share of the weights and, given an optimizer, the training state. Returns the saved `extra`."""
    model.begin("load_checkpoint", optimizer is None)
    folder, placement, world = Path(folder), model.placement, model.mesh.world
    finish_pending(world)
    # Everything is opened before anything is changed, so a bad folder leaves the model as it was.
    with reading_together(world):
        state = _open_state(folder, has_optimizer=optimizer is not None)
        weights, names = _open_weights(model, folder)
        if optimizer:
            moments, states = open_tensors(folder, OPTIMIZER), StoredWeights.in_folder(folder / TRAINING, "generators")
            if state["counters"] and not moments.shapes:
                raise UserError(f"{folder / TRAINING} has lost its optimizer files. Copy the whole folder again.")
    if len(set(world.gather_objects(folder_checksum(folder)))) > 1:
        raise UserError(f"The ranks see different checkpoints in {folder}. Copy rank 0's to every machine.")
    if optimizer:
        check_groups(model, optimizer, state)
    placement.load_buffers(weights)
    placement.fill(names, weights)
    if optimizer:
        load_optimizer(model, optimizer, moments, state)
        generators.restore(model, states, state.get("dropout"))
    return own_extra(state, world)


def _export(model: ParallelModel, training: TrainingState, draft: Draft) -> None:
    """The weights stream to rank 0. Every rank writes its own moments, unless some rank cannot see the disk."""
    world = model.mesh.world
    weights = itertools.chain(model.whole_parameters(), model.placement.whole_buffers())
    write_model: Callable[[Path], None] = functools.partial(_write_model, model, weights)
    has_shards = training.optimizer is not None and draft.is_shared and world.size > 1
    moments = training.optimizer.whole_moments() if training.optimizer and not has_shards else iter(())

    def write_whole() -> None:
        write_model(draft.path)
        if training.optimizer and not has_shards:
            write_tensors(draft.path / TRAINING, OPTIMIZER, moments)
        training.write(draft.path, has_shards=has_shards)

    try:
        if adapters.has_adapters(model.module):
            write_model = adapters.writer(model, weights, training.stepped)
        if has_shards:
            own = ShardWriter(world).plan(training.shards())
            with writing(own.total_bytes):
                raise_together(world, draft.attempt(lambda: own.write(draft.path)))
        trouble = draft.on_first_rank(write_whole)
        # Joining tensors takes every rank, whether or not rank 0 could write them.
        collections.deque(itertools.chain(weights, moments), maxlen=0)
        raise_together(world, trouble)
        with writing(_model_bytes(model)):
            raise_together(world, draft.commit())
    finally:
        with writing(_model_bytes(model)):
            draft.discard()


def _weight_shards(model: ParallelModel, training: TrainingState) -> dict[str, Shard]:
    """Of a PEFT model, only what `save_checkpoint` may keep. Buffers come from rank 0, since data ranks' may differ."""
    placement, buffers = model.placement, dict(model.placement.whole_buffers())
    shards = {
        name: placement.shard(name, placement.parameter(name).detach().to(place.dtype))
        for name, place in placement.held.items()
    }
    if adapters.has_adapters(model.module):
        is_kept = adapters.keeping_test(model, adapters.trained_names(model, training.stepped or ()))
        shards = {name: shard for name, shard in shards.items() if is_kept(name, len(shard.shape))}
    return shards | {name: Shard.of(buffer) for name, buffer in buffers.items() if model.mesh.world.rank == 0}


def _open_state(folder: Path, *, has_optimizer: bool) -> dict[str, Any]:
    if not folder.is_dir():
        earlier = folder.with_name(f"{folder.name}.earlier")
        raise UserError(f"There is no folder {folder}." + f" A save was cut short: load {earlier}." * earlier.is_dir())
    state = read_training_state(folder) if has_optimizer or (folder / TRAINING / "state.json").exists() else {}
    if has_optimizer and "counters" not in state:
        raise UserError(f"{folder} was saved without an optimizer. Pass none to load its weights alone.")
    return state


def _open_weights(model: ParallelModel, folder: Path) -> tuple[ShardedTensors | StoredWeights, list[str]]:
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
    """The first release saved a model with adapters as it saved any other."""
    return not any(folder.glob("**/adapter_model.*")) and set(names) <= set(stored)


def _model_bytes(model: ParallelModel) -> int:
    return sum(place.shape.numel() * place.dtype.itemsize for place in model.placement.places.values())


def _write_model(model: ParallelModel, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    write_tensors(folder, MODEL, weights)
    _describe_model(model, folder)


def _describe_model(model: ParallelModel, folder: Path) -> None:
    dtypes = collections.Counter(place.dtype for place in model.placement.places.values())
    write_description(folder, model.module, dtypes.most_common(1)[0][0])
