"""The states of the random generators, so that a resumed run shuffles and drops as an unbroken one would."""

import math
from typing import Any

import numpy
import torch

from parallelx.models.weights import StoredWeights
from parallelx.parallel.dropout import generator_states, set_generator_states
from parallelx.parallel.model import ParallelModel


def gather(model: ParallelModel) -> list[tuple[str, torch.Tensor]]:
    """Every rank's global generators, as tensors named `<rank>.<generator>`."""
    states = generator_states(model.mesh.device)
    _, keys, *rest = states["numpy"]
    version, words, gaussian = states["python"]
    states["numpy"] = torch.tensor([*keys.tolist(), *rest], dtype=torch.float64)
    states["python"] = torch.tensor([version, *words, math.nan if gaussian is None else gaussian], dtype=torch.float64)
    ranks = model.mesh.world.gather_objects(states)
    return [(f"{rank}.{name}", state) for rank, each in enumerate(ranks) for name, state in each.items()]


def dropout_state(model: ParallelModel) -> dict[str, Any]:
    return {"seed": model.streams.seed, "calls": model.streams.calls}


def restore(model: ParallelModel, stored: StoredWeights, dropout: dict[str, Any] | None) -> None:
    """Restore the generators and the dropout streams, if the checkpoint has them.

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
