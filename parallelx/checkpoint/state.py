"""Saves checkpoints. Tensors keep their own names and whole shapes, so any layout reads any other's."""

import collections
import itertools
import warnings
import weakref
from pathlib import Path
from typing import Any

from parallelx.checkpoint import adapters
from parallelx.checkpoint.background import PendingSave, finish_in_background, finish_pending
from parallelx.checkpoint.files import MODEL, OPTIMIZER, TRAINING, write_description, write_tensors, writing
from parallelx.checkpoint.replacing import Draft, removed_weights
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
    _export(model, *_prepare(model, Path(folder), optimizer, extra, in_shards=False))


@on_all_ranks
def start_checkpoint(
    model: ParallelModel, folder: Path | str, optimizer: Any | None = None, *, extra: dict[str, Any] | None = None
) -> PendingSave:
    """Copy this rank's shards aside, and write them in the background. Only `load_checkpoint` reads the result.

    The next save or load waits for it, as does the interpreter's exit, and raises if it failed.
    """
    model.begin("start_checkpoint", optimizer is None)
    training, draft = _prepare(model, Path(folder), optimizer, extra, in_shards=True)
    if not draft.is_shared:
        _export(model, training, draft)
        message = "Not every rank sees the checkpoint's folder, so rank 0 has written all of it while training waited."
        warnings.warn(f"{message} Save to a shared disk.", stacklevel=2)
        return PendingSave(draft.folder, lambda: None)
    writer = _WRITERS.setdefault(model, ShardWriter(model.mesh.world))
    try:
        writer.plan({MODEL: _weight_shards(model, training)} | training.shards())
        writer.stage(model.mesh.device)
        draft.on_first_rank(lambda: training.write(draft.path, draft.save_id))
        draft.on_first_rank(lambda: _write_configs(model, draft.path))
    except BaseException:
        draft.discard()
        raise
    return finish_in_background(draft, lambda: writer.write(draft.path, draft.save_id), writer.total_bytes)


def _prepare(
    model: ParallelModel, folder: Path, optimizer: Any | None, extra: dict[str, Any] | None, *, in_shards: bool
) -> tuple[TrainingState, Draft]:
    finish_pending(model.mesh.world)
    removes = removed_weights(is_adapter=adapters.has_adapters(model.module), in_shards=in_shards)
    return TrainingState(model, optimizer, extra), Draft(folder, model.mesh.world, removes)


def _export(model: ParallelModel, training: TrainingState, draft: Draft) -> None:
    """Write a checkpoint with whole weights, which stream to rank 0.

    Every rank writes its own shards of the optimizer's state. If some rank cannot see the disk, those stream too.
    """
    weights = itertools.chain(model.whole_parameters(), model.placement.whole_buffers())
    with draft.committing() as folder:
        if training.optimizer and draft.is_shared:
            writer = ShardWriter(draft.world)
            writer.plan(training.shards())
            with writing(writer.total_bytes):
                draft.attempt(lambda: writer.write(folder, draft.save_id))
                raise_together(draft.world, draft.failure)
        if adapters.has_adapters(model.module):
            write_adapters = adapters.writer(model, weights, training.stepped)
            draft.on_first_rank(lambda: write_adapters(folder))
        else:
            draft.on_first_rank(lambda: write_tensors(folder, MODEL, weights))
            draft.on_first_rank(lambda: _write_configs(model, folder))
        # Joining tensors takes every rank, whether or not rank 0 could write them.
        collections.deque(weights, maxlen=0)
        if training.optimizer and not draft.is_shared:
            tensors = training.optimizer.whole_tensors()
            draft.on_first_rank(lambda: write_as_one_rank(folder / TRAINING / OPTIMIZER, tensors, draft.save_id))
            collections.deque(tensors, maxlen=0)
        if not training.is_empty:
            draft.on_first_rank(lambda: training.write(folder, draft.save_id))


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
        is_kept = adapters.keeping_test(model, adapters.trained_names(model, training.stepped or ()), in_shards=True)
        shards = {name: shard for name, shard in shards.items() if is_kept(name, len(shard.shape))}
    return shards | {name: Shard.of(buffer) for name, buffer in buffers.items() if model.mesh.world.rank == 0}


def _write_configs(model: ParallelModel, folder: Path) -> None:
    if adapters.has_adapters(model.module):
        adapters.write_configs(model.module, folder)
    else:
        dtypes = collections.Counter(place.dtype for place in model.placement.places.values())
        write_description(folder, model.module, dtypes.most_common(1)[0][0])
