"""Checks that the ranks hold what a checkpoint holds: after loading it, or after saving it."""

import itertools
from pathlib import Path
from typing import Any

import torch

from parallelx.checkpoint import adapters
from parallelx.checkpoint.files import OPTIMIZER, read_training_state
from parallelx.checkpoint.optimizer_state import SavedOptimizer, decode_counters
from parallelx.checkpoint.reader import open_weights
from parallelx.checkpoint.shards import open_tensors
from parallelx.result import Check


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
    stored_weights, stored_state = open_weights(model, checkpoint)[0], open_tensors(checkpoint, OPTIMIZER)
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
