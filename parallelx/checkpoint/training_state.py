"""What a checkpoint keeps in training/ beside the weights: the optimizer, the generators and `extra`."""

import json
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from parallelx.checkpoint import checksums, generators
from parallelx.checkpoint.extra import decode, encode
from parallelx.checkpoint.files import (
    BESIDE_STATE,
    OPTIMIZER,
    SAVE_ID,
    SHARDED_FORMAT,
    STATE,
    TRAINING,
    WHOLE_FORMAT,
    write_tensors,
)
from parallelx.checkpoint.optimizer_state import SavedOptimizer
from parallelx.models.shard import Shard
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.together import raise_together
from parallelx.parallel.model import ParallelModel


class TrainingState:
    """The state beside the weights, which all ranks gather together.

    What cannot be saved is refused here, before the disk is touched.
    """

    def __init__(self, model: ParallelModel, optimizer: Any | None, extra: dict[str, Any] | None) -> None:
        self.optimizer = SavedOptimizer(model, optimizer) if optimizer else None
        self._generators = generators.gather(model) if optimizer else []
        description = self.optimizer.description if self.optimizer else {}
        extras = _gather_extras(description, extra or {}, model.mesh.world)
        self._state = {**description, "dropout": generators.dropout_state(model), **extras}
        self._is_empty = not optimizer and extras == {"extra": {}}

    @property
    def stepped(self) -> Collection[str] | None:
        """The parameters that the optimizer has counted steps for, or None without an optimizer."""
        return self._state.get("counters")

    def shards(self) -> dict[str, dict[str, Shard]]:
        return {OPTIMIZER: self.optimizer.own_moments()} if self.optimizer else {}

    def write(self, checkpoint: Path, save_id: str | None) -> None:
        """Write all but the moments. One rank does. `save_id` is that of the shards, if the checkpoint has any."""
        if self._is_empty and not save_id:
            return
        folder = checkpoint / TRAINING
        folder.mkdir(exist_ok=True)
        if self.optimizer:
            write_tensors(folder, "generators", self._generators)
        head = {"format": SHARDED_FORMAT, SAVE_ID: save_id} if save_id else {"format": WHOLE_FORMAT}
        beside = {BESIDE_STATE: sorted(path.name for path in folder.glob("*.safetensors"))}
        (folder / STATE).write_text(checksums.signed(head | beside | self._state))


def own_extra(state: dict[str, Any], world: Group) -> dict[str, Any]:
    """This rank's `extra`. With another number of ranks, only the entries that all had alike."""
    by_rank = [decode(each) for each in state.get("extra by rank", [])]
    if not by_rank:
        return decode(state.get("extra", {}))
    if len(by_rank) == world.size:
        return by_rank[world.rank]
    alike = {key: value for key, value in by_rank[0].items() if all((key, value) in each.items() for each in by_rank)}
    own = sorted({str(key) for each in by_rank for key in each if key not in alike})
    message = f"{len(by_rank)} ranks each saved their own {', '.join(own)} in `extra`, and there are {world.size} now"
    warnings.warn(f"{message}, so that is left out. Resume on {len(by_rank)} ranks to get it.", stacklevel=3)
    return alike


def _gather_extras(description: dict[str, Any], extra: dict[str, Any], world: Group) -> dict[str, Any]:
    """Gather `extra` as JSON, and keep each rank's if they differ, as their places in the data may."""
    text, trouble = "", None
    try:
        json.dumps(description)
        text = json.dumps(encode(extra))
    except TypeError as error:
        trouble = f"`extra` and the optimizer's settings must be numbers, text or lists ({error})."
    raise_together(world, trouble)
    texts = world.gather_objects(text)
    by_rank = {"extra by rank": [json.loads(each) for each in texts]} if len(set(texts)) > 1 else {}
    return {"extra": json.loads(texts[0]), **by_rank}
