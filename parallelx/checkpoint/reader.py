"""Reads a rank's shards of a checkpoint into a model, having checked that the two belong together."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint import adapters, files
from parallelx.checkpoint.background import finish_pending
from parallelx.checkpoint.checksums import verify_tensors
from parallelx.checkpoint.files import MODEL, OPTIMIZER, STATE, TRAINING, folder_checksum, read_training_state
from parallelx.checkpoint.optimizer_state import SavedOptimizer, check_optimizer_fits, decode_counters, load_optimizer
from parallelx.checkpoint.replacing import unreplaced
from parallelx.checkpoint.shards import CheckpointTensors, ShardedTensors, open_tensors
from parallelx.checkpoint.training_state import own_extra, restore_generators
from parallelx.errors import UserError
from parallelx.models.stored import StoredWeights
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together, reading_together
from parallelx.parallel.model import ParallelModel, on_all_ranks
from parallelx.result import Check

_WEIGHTS = (
    f"{MODEL}.safetensors",
    f"{MODEL}-?????-of-*.safetensors",
    "adapter_model*.safetensors",
    f"{TRAINING}/{MODEL}/*.safetensors",
    f"{TRAINING}/trained*.safetensors",
)
_TRAINING_STATE = (
    f"{TRAINING}/{OPTIMIZER}*.safetensors",
    f"{TRAINING}/{OPTIMIZER}/*.safetensors",
    f"{TRAINING}/generators*.safetensors",
)
_READING_THREADS = 8


@on_all_ranks
def load_checkpoint(model: ParallelModel, folder: Path | str, optimizer: Any | None = None) -> dict[str, Any]:
    """Read this rank's shards of the weights and, given an optimizer, the training state. Returns the saved `extra`.

    Everything is opened before anything is changed, so a bad folder does no harm.
    """
    model.begin("load_checkpoint", optimizer is None)
    folder, world = Path(folder), model.mesh.world
    finish_pending(world)
    with unreplaced(folder, world):
        with reading_together(world):
            if not folder.is_dir():
                earlier = folder.with_name(f"{folder.name}.earlier")
                hint = f" A save was cut short: load {earlier}." if earlier.is_dir() else ""
                raise UserError(f"There is no folder {folder}.{hint}")
            state = read_training_state(folder) if optimizer else _state_if_any(folder)
            weights, names = _open_weights(model, folder)
            _check_unread(model, weights, folder, is_resuming=optimizer is not None)
            if optimizer:
                optimizer_tensors = _open_optimizer_tensors(folder, state)
                generators = StoredWeights.in_folder(folder / TRAINING, "generators")
        if len(set(world.gather_objects(folder_checksum(folder)))) > 1:
            raise UserError(f"The ranks see different checkpoints in {folder}. Copy rank 0's to every machine.")
        refuse_damaged_together(folder, world, has_optimizer=optimizer is not None)
        if optimizer:
            check_optimizer_fits(model, optimizer, optimizer_tensors, state)
        model.placement.load_buffers(weights)
        model.placement.fill(names, weights)
        if optimizer:
            load_optimizer(model, optimizer, optimizer_tensors, state)
            restore_generators(model, generators, state.get("dropout"))
        return own_extra(state, world)


def refuse_damaged(folder: Path) -> None:
    """Read all of a run's checkpoint in one process. Raises UserError if a file is lost or has changed."""
    _open_optimizer_tensors(folder, read_training_state(folder))
    if not open_tensors(folder, MODEL).shapes and not any(folder.glob("adapter_model*.safetensors")):
        raise UserError(f"{folder} has lost its model files. Copy the whole folder again.")
    _verify(_tensor_files(folder, _WEIGHTS + _TRAINING_STATE))


def refuse_damaged_together(folder: Path, world: Group, *, has_optimizer: bool) -> None:
    """Verify the checksums, and raise on all ranks. Ranks that see the same file read it once between them."""
    paths = _tensor_files(folder, _WEIGHTS + _TRAINING_STATE if has_optimizer else _WEIGHTS)
    # Each machine may have a copy of its own.
    copies = world.gather_objects([(path.stat().st_ino, path.stat().st_mtime_ns) for path in paths])
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[world.rank]]
    failure = None
    try:
        _state_if_any(folder)
        _verify(paths[readers.index(world.rank) :: len(readers)])
    except UserError as error:
        failure = str(error)
    raise_together(world, failure)


def _tensor_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Those of a named adapter lie in a subfolder. One with a training/ of its own is another checkpoint."""
    named = [path for path in folder.glob("*/adapter_model.safetensors") if not (path.parent / TRAINING).exists()]
    return sorted(named + [path for pattern in patterns for path in folder.glob(pattern) if path.exists()])


def _state_if_any(folder: Path) -> dict[str, Any]:
    return read_training_state(folder) if (folder / TRAINING / STATE).exists() else {}


def _verify(paths: list[Path]) -> None:
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        list(pool.map(verify_tensors, paths))


def _open_optimizer_tensors(folder: Path, state: dict[str, Any]) -> CheckpointTensors:
    """Open the optimizer's tensors, and refuse a folder that has lost any of its training state.

    Only the first release's checkpoints may have no file at all.
    """
    if "counters" not in state:
        raise UserError(f"{folder} was saved without an optimizer. To load only its weights, pass no optimizer.")
    if lost := [name for name in state.get(files.BESIDE_STATE, []) if not (folder / TRAINING / name).exists()]:
        raise UserError(f"{folder / TRAINING} has lost {lost[0]}. Copy the whole folder again.")
    if (state["counters"] or "groups" in state) and not any((folder / TRAINING).glob(f"{OPTIMIZER}*")):
        raise UserError(f"{folder / TRAINING} has lost its optimizer files. Copy the whole folder again.")
    tensors = open_tensors(folder, OPTIMIZER)
    # Adam's averages mean nothing without the count of their steps.
    for name in (key.removeprefix("exp_avg_sq.") for key in tensors.shapes if key.startswith("exp_avg_sq.")):
        if not state["counters"].get(name) and f"step.{name}" not in tensors:
            raise UserError(f"{folder / TRAINING / STATE} has lost the step count of {name}. Copy the file again.")
    return tensors


def _open_weights(model: ParallelModel, folder: Path) -> tuple[CheckpointTensors, list[str]]:
    """The checkpoint's weights, and the parameters that they are for."""
    weights, names = open_tensors(folder, MODEL), list(model.placement.places)
    if adapters.has_adapters(model.module):
        if isinstance(weights, ShardedTensors):
            names = [name for name in names if name in weights or adapters.is_adapter(model.module, name)]
        # The first release saved a model with adapters whole, like any other.
        elif any(folder.glob("**/adapter_model.*")) or not weights.shapes.keys() >= set(names):
            weights, names = adapters.read(folder, model.module, names)
    for name in names:
        if weights.shapes.get(name) != (shape := model.placement.places[name].shape):
            raise UserError(f"{folder} has no {name} of shape {tuple(shape)}. It was saved from another model.")
    return weights, names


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


def check_restored(checkpoint: Path, optimizer: SavedOptimizer) -> Check:
    """Compare the weights, adapters, buffers, optimizer state and step counts bit for bit.

    All ranks call this, and rank 0's result counts. A replay starts from the ranks' own state, so it cannot show a bad
    restore. Every trained weight must have been compared, and every stored tensor of the optimizer's.
    """
    model = optimizer.model
    uncompared = adapters.trained_names(model, ()) & model.placement.places.keys()
    weights = itertools.chain(model.whole_parameters(), model.placement.whole_buffers())
    if model.mesh.world.rank:
        # Joining tensors takes every rank.
        count = sum(1 for _ in itertools.chain(weights, optimizer.whole_tensors()))
        return Check("restored state", True, None, None, detail=f"rank 0 compares the {count} tensors")
    stored_weights, stored_state = _open_weights(model, checkpoint)[0], open_tensors(checkpoint, OPTIMIZER)
    uncompared |= stored_state.shapes.keys()
    is_same = {}
    for name, weight in weights:
        # An adapter's checkpoint lacks the frozen weights.
        if name in stored_weights:
            is_same[name] = _is_same(weight, stored_weights.read(name))
    counters = read_training_state(checkpoint, "counters")["counters"]
    for full_name, value in optimizer.whole_tensors():
        key, _, name = full_name.partition(".")
        if full_name in stored_state:
            is_same[full_name] = _is_same(value, stored_state.read(full_name))
        else:
            # Released versions kept small tensors among the counters.
            is_same[full_name] = value.tolist() == counters.get(name, {}).get(key)
    wrong = _wrong_counters(counters, optimizer) + [name for name in is_same if not is_same[name]]
    wrong += sorted(uncompared - is_same.keys())
    if not is_same:
        return Check("restored state", False, None, None, checkpoint.name, "no tensor could be compared")
    detail = f"{len(wrong)} entries differ" if wrong else f"{len(is_same)} tensors, bit for bit"
    return Check("restored state", not wrong, len(wrong), 0, next(iter(wrong), None), detail)


def _wrong_counters(stored: dict[str, dict[str, Any]], optimizer: SavedOptimizer) -> list[str]:
    held = optimizer.counters()
    wrong = [
        f"{key}.{name}"
        for name, entries in stored.items()
        for key, value in decode_counters(entries).items()
        if not isinstance(value, list) and held.get(name, {}).get(key) != value
    ]
    return wrong + [f"step.{name}" for name in optimizer.miscounted()]


def _is_same(actual: torch.Tensor, stored: torch.Tensor) -> bool:
    """Equal but for the cast to the ranks' dtype, with a NaN equal to a NaN."""
    actual, stored = actual.detach().cpu(), stored.to(actual.dtype)
    if actual.shape != stored.shape:
        return False
    return actual.equal(stored) or actual.allclose(stored, rtol=0, atol=0, equal_nan=True)
