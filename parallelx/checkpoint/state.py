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

from parallelx.checkpoint import adapters
from parallelx.checkpoint.background import PendingSave, finish_in_background, finish_pending
from parallelx.checkpoint.files import (
    MODEL,
    OPTIMIZER,
    TRAINING,
    add_checksums,
    write_description,
    write_tensors,
    writing,
)
from parallelx.checkpoint.reader import read_checkpoint
from parallelx.checkpoint.replacing import Draft, removed_weights, unreplaced
from parallelx.checkpoint.shards import ShardWriter, write_as_one_rank
from parallelx.checkpoint.training_state import TrainingState
from parallelx.models.cut import Shard
from parallelx.parallel.comm.together import raise_together
from parallelx.parallel.model import ParallelModel, on_all_ranks

_WRITERS: weakref.WeakKeyDictionary[ParallelModel, ShardWriter] = weakref.WeakKeyDictionary()


@on_all_ranks
def save_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> None:
    """Write a plain Hugging Face folder, or for a PEFT model its adapters, and return once it is on disk.

    training/ gets `extra` and, with an optimizer, its state and settings and the random generators' states.
    """
    model.begin("save_checkpoint", optimizer is None)
    finish_pending(model.mesh.world)
    removes = removed_weights(is_adapter=adapters.has_adapters(model.module), in_shards=False)
    _export(model, TrainingState(model, optimizer, extra), Draft(Path(folder), model.mesh.world, removes))


@on_all_ranks
def start_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> PendingSave:
    """Copy this rank's shards aside, and write them in the background. Only `load_checkpoint` reads the result.

    The next save or load waits for it, as does the interpreter's exit, and raises if it failed.
    """
    model.begin("start_checkpoint", optimizer is None)
    world = model.mesh.world
    finish_pending(world)
    removes = removed_weights(is_adapter=adapters.has_adapters(model.module), in_shards=True)
    training, draft = TrainingState(model, optimizer, extra), Draft(Path(folder), world, removes)
    if not draft.is_shared:
        _export(model, training, draft)
        message = "Not every rank sees the checkpoint's folder, so rank 0 has written all of it while training waited."
        warnings.warn(f"{message} Save to a shared disk.", stacklevel=2)
        return PendingSave(draft.folder, lambda: None)

    def describe() -> None:
        training.write(draft.path, draft.save_id)
        if adapters.has_adapters(model.module):
            adapters.write_configs(model.module, draft.path)
        else:
            _describe_model(model, draft.path)

    try:
        writer = _WRITERS.setdefault(model, ShardWriter(world))
        live = writer.plan({MODEL: _weight_shards(model, training)} | training.shards())
        staged = writer.stage(live, model.mesh.device)
        error = draft.on_first_rank(describe)
    except BaseException:
        draft.discard()
        raise
    write = functools.partial(staged.write, draft.path, draft.save_id)
    return finish_in_background(draft, lambda: error or draft.attempt(write), world, staged.total_bytes)


@on_all_ranks
def load_checkpoint(model: ParallelModel, folder: Path | str, optimizer: Any | None = None) -> dict[str, Any]:
    """Read this rank's share of the weights and, given an optimizer, the training state. Returns the saved `extra`."""
    model.begin("load_checkpoint", optimizer is None)
    finish_pending(model.mesh.world)
    with unreplaced(Path(folder), model.mesh.world):
        return read_checkpoint(model, Path(folder), optimizer)


def _export(model: ParallelModel, training: TrainingState, draft: Draft) -> None:
    """Write a checkpoint with whole weights, which stream to rank 0.

    Every rank writes its own shards of the optimizer's state. If some rank cannot see the disk, those stream too.
    """
    world = model.mesh.world
    weights = itertools.chain(model.whole_parameters(), model.placement.whole_buffers())
    write_model: Callable[[Path], None] = functools.partial(_write_model, model, weights)
    streamed_state = None
    if training.optimizer and not draft.is_shared:
        streamed_state = training.optimizer.whole_tensors()

    def write_on_first_rank() -> None:
        write_model(draft.path)
        add_checksums(draft.path.rglob("adapter_model.safetensors"))
        if streamed_state:
            write_as_one_rank(draft.path / TRAINING / OPTIMIZER, streamed_state, draft.save_id)
        if not training.is_empty:
            training.write(draft.path, draft.save_id)

    try:
        if adapters.has_adapters(model.module):
            write_model = adapters.writer(model, weights, training.stepped)
        if training.optimizer and draft.is_shared:
            own = ShardWriter(world).plan(training.shards())
            with writing(own.total_bytes):
                raise_together(world, draft.attempt(lambda: own.write(draft.path, draft.save_id)))
        error = draft.on_first_rank(write_on_first_rank)
        # Joining tensors takes every rank, whether or not rank 0 could write them.
        collections.deque(itertools.chain(weights, streamed_state or ()), maxlen=0)
        raise_together(world, error)
        with writing(_model_bytes(model)):
            raise_together(world, draft.commit())
    finally:
        with writing(_model_bytes(model)):
            draft.discard()


def _weight_shards(model: ParallelModel, training: TrainingState) -> dict[str, Shard]:
    """This rank's shards of the weights; of a PEFT model, only those that `save_checkpoint` may keep.

    Buffers come from rank 0, since data ranks' may differ.
    """
    placement, buffers = model.placement, dict(model.placement.whole_buffers())
    shards = {
        name: placement.shard(name, placement.parameter(name).detach().to(place.dtype))
        for name, place in placement.held.items()
    }
    if adapters.has_adapters(model.module):
        is_kept = adapters.keeping_test(model, adapters.trained_names(model, training.stepped or ()))
        shards = {name: shard for name, shard in shards.items() if is_kept(name, len(shard.shape))}
    return shards | {name: Shard.of(buffer) for name, buffer in buffers.items() if model.mesh.world.rank == 0}


def _model_bytes(model: ParallelModel) -> int:
    return sum(place.shape.numel() * place.dtype.itemsize for place in model.placement.places.values())


def _write_model(model: ParallelModel, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    write_tensors(folder, MODEL, weights)
    _describe_model(model, folder)


def _describe_model(model: ParallelModel, folder: Path) -> None:
    dtypes = collections.Counter(place.dtype for place in model.placement.places.values())
    write_description(folder, model.module, dtypes.most_common(1)[0][0])
