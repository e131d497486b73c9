"""Finds out whether a checkpoint is as it was saved, before anything is loaded from it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from parallelx.checkpoint.checksums import Damaged, verify_state, verify_tensors
from parallelx.checkpoint.files import BESIDE_STATE, MODEL, OPTIMIZER, STATE, TRAINING, read_training_state
from parallelx.checkpoint.shards import open_tensors
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together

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


def refuse_damaged(folder: Path) -> None:
    """Read all of a run's checkpoint in one process. Raises UserError if a file is lost or has changed."""
    _verify_state(folder, has_optimizer=True)
    for part in (MODEL, OPTIMIZER):
        if not (folder / TRAINING / part).is_dir() and not _is_whole(folder, part):
            raise Damaged(f"{folder} has lost its {part} files. Copy the whole folder again.")
        open_tensors(folder, part)
    _verify(_tensor_files(folder, _WEIGHTS + _TRAINING_STATE))


def refuse_damaged_together(folder: Path, world: Group, *, has_optimizer: bool) -> None:
    """Verify the checksums, and raise on all ranks. Ranks that see the same file read it once between them."""
    paths = _tensor_files(folder, _WEIGHTS + _TRAINING_STATE if has_optimizer else _WEIGHTS)
    # Each machine may have a copy of its own.
    copies = world.gather_objects([(path.stat().st_ino, path.stat().st_mtime_ns) for path in paths])
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[world.rank]]
    failure = None
    try:
        _verify_state(folder, has_optimizer=has_optimizer)
        _verify(paths[readers.index(world.rank) :: len(readers)])
    except UserError as error:
        failure = str(error)
    raise_together(world, failure)


def _is_whole(folder: Path, part: str) -> bool:
    return any(folder.glob("*model*.safetensors" if part == MODEL else f"{TRAINING}/{part}*.safetensors"))


def _tensor_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Those of a named adapter lie in a subfolder. One with a training/ of its own is another checkpoint."""
    named = [path for path in folder.glob("*/adapter_model.safetensors") if not (path.parent / TRAINING).exists()]
    return sorted(named + [path for pattern in patterns for path in folder.glob(pattern) if path.exists()])


def _verify_state(folder: Path, *, has_optimizer: bool) -> None:
    training = folder / TRAINING
    if not (training / STATE).exists():
        return
    state = read_training_state(folder)
    verify_state(state, training / STATE)
    lost = [name for name in state.get(BESIDE_STATE, []) if not (training / name).exists()]
    if lost and has_optimizer:
        raise Damaged(f"{training} has lost {lost[0]}. Copy the whole folder again.")


def _verify(paths: list[Path]) -> None:
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        list(pool.map(verify_tensors, paths))
