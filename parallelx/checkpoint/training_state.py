"""What a checkpoint keeps in training/ beside the weights: the optimizer, the generators and `extra`."""

import collections
import json
import math
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy
import torch

from parallelx.checkpoint import checksums
from parallelx.checkpoint.files import BESIDE_STATE, FORMAT, OPTIMIZER, SAVE_ID, STATE, TRAINING, write_tensors
from parallelx.checkpoint.optimizer_state import SavedOptimizer
from parallelx.models.cut import Shard
from parallelx.models.stored import StoredWeights
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together
from parallelx.parallel.dropout import generator_states, set_generator_states
from parallelx.parallel.model import ParallelModel

_KINDS = {"items of a dict": dict, "items of a Counter": collections.Counter}


class TrainingState:
    """The state beside the weights, which all ranks gather together.

    What cannot be saved is refused here, before the disk is touched.
    """

    def __init__(self, model: ParallelModel, optimizer: Any | None, extra: dict[str, Any] | None) -> None:
        self.optimizer = SavedOptimizer(model, optimizer) if optimizer else None
        self._generators = _gather_generators(model) if optimizer else []
        description = self.optimizer.description if self.optimizer else {}
        extras = _gather_extras(description, extra or {}, model.mesh.world)
        dropout = {"seed": model.streams.seed, "calls": model.streams.calls}
        self._state = {**description, "dropout": dropout, **extras}
        self.is_empty = not optimizer and extras == {"extra": {}}

    @property
    def stepped(self) -> Collection[str] | None:
        """The parameters that the optimizer has counted steps for, or None without an optimizer."""
        return self._state.get("counters")

    def shards(self) -> dict[str, dict[str, Shard]]:
        return {OPTIMIZER: self.optimizer.own_shards()} if self.optimizer else {}

    def write(self, checkpoint: Path, save_id: str) -> None:
        """Write all but the shards. One rank does."""
        folder = checkpoint / TRAINING
        folder.mkdir(exist_ok=True)
        if self.optimizer:
            write_tensors(folder, "generators", self._generators)
        beside = sorted(path.name for path in folder.glob("*.safetensors"))
        state = {"format": FORMAT, SAVE_ID: save_id, BESIDE_STATE: beside, **self._state}
        (folder / STATE).write_text(checksums.signed(state))


def restore_generators(model: ParallelModel, stored: StoredWeights, dropout: dict[str, Any] | None) -> None:
    """Restore the generators and the dropout streams, so that a resumed run draws as an unbroken one would.

    With another number of ranks, all get the first rank's generators.
    """
    if dropout and dropout["seed"] is not None and model.streams.seed is not None:
        model.streams.seed, model.streams.calls = dropout["seed"], dropout["calls"]
    ranks, world = {key.partition(".")[0] for key in stored.places}, model.mesh.world
    prefix = f"{world.rank if len(ranks) == world.size else 0}."
    states: dict[str, Any] = {
        key.removeprefix(prefix): stored.read(key) for key in stored.places if key.startswith(prefix)
    }
    if not states:
        return
    *keys, position, has_gaussian, gaussian = states["numpy"].tolist()
    states["numpy"] = ("MT19937", numpy.array(keys, dtype=numpy.uint32), int(position), int(has_gaussian), gaussian)
    version, *words, gaussian = states["python"].tolist()
    states["python"] = (int(version), tuple(map(int, words)), None if math.isnan(gaussian) else gaussian)
    set_generator_states(states, model.mesh.device)


def own_extra(state: dict[str, Any], world: Group) -> dict[str, Any]:
    """This rank's `extra`. With another number of ranks, only the entries that all had alike."""
    by_rank = [_decode(each) for each in state.get("extra by rank", [])]
    if not by_rank:
        return _decode(state.get("extra", {}))
    if len(by_rank) == world.size:
        return by_rank[world.rank]
    alike = {key: value for key, value in by_rank[0].items() if all((key, value) in each.items() for each in by_rank)}
    own = sorted({str(key) for each in by_rank for key in each if key not in alike})
    message = f"{len(by_rank)} ranks each saved their own {', '.join(own)} in `extra`, and there are {world.size} now"
    warnings.warn(f"{message}, so that is left out. Resume on {len(by_rank)} ranks to get it.", stacklevel=4)
    return alike


def _gather_extras(description: dict[str, Any], extra: dict[str, Any], world: Group) -> dict[str, Any]:
    """Gather `extra` as JSON, and keep each rank's if they differ, as their places in the data may."""
    text, error = "", None
    try:
        json.dumps(description)
        text = json.dumps(_encode(extra))
    except TypeError as cause:
        error = f"`extra` and the optimizer's settings must be numbers, text or lists ({cause})."
    raise_together(world, error)
    texts = world.gather_objects(text)
    by_rank = {"extra by rank": [json.loads(each) for each in texts]} if len(set(texts)) > 1 else {}
    return {"extra": json.loads(texts[0]), **by_rank}


def _gather_generators(model: ParallelModel) -> list[tuple[str, torch.Tensor]]:
    """Every rank's global generators, as tensors named `<rank>.<generator>`."""
    states = generator_states(model.mesh.device)
    _, keys, *rest = states["numpy"]
    version, words, gaussian = states["python"]
    states["numpy"] = torch.tensor([*keys.tolist(), *rest], dtype=torch.float64)
    states["python"] = torch.tensor([version, *words, math.nan if gaussian is None else gaussian], dtype=torch.float64)
    ranks = model.mesh.world.gather_objects(states)
    return [(f"{rank}.{name}", state) for rank, each in enumerate(ranks) for name, state in each.items()]


def _encode(value: Any) -> Any:
    """For JSON. A scheduler's state has dicts whose keys are numbers, which JSON would turn into text."""
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_counter = isinstance(value, collections.Counter)
    if is_counter or not all(isinstance(key, str) for key in value):
        return {"items of a Counter" if is_counter else "items of a dict": _encode(list(value.items()))}
    return {key: _encode(item) for key, item in value.items()}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (kind := next(iter(value))) in _KINDS:
        return _KINDS[kind]({tuple(key) if isinstance(key, list) else key: _decode(item) for key, item in value[kind]})
    return {key: _decode(item) for key, item in value.items()}
