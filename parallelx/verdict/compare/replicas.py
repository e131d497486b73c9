"""Checks that all ranks saw what rank 0 saw, and that tensor ranks drop the same values."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from parallelx.models.structure import block_names
from parallelx.result import Check
from parallelx.utils.hooks import WatchingHook
from parallelx.verdict.compare.tolerance import FLOAT32_EPSILON, verdict_on
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import RecordedTensor, main_output
from parallelx.verdict.record.tensor_file import Fingerprint

# Replicas do the same sums in the same order, so they should agree to the bit. This allows for unlike processors.
REPLICA_LIMIT = 4 * FLOAT32_EPSILON
_BLOCKS = "outputs of the blocks"


def check_replicas(observations: list[Observation], tensor_ranks: int = 1) -> Check:
    """Every rank must see the same outputs, gradients and weights as rank 0, whose are compared with the reference."""
    first, worst = observations[0], 0.0
    for name, expected in first.fingerprints.items():
        for rank, other in enumerate(observations[1:], 1):
            if not (error := fingerprint_difference(other.fingerprints.get(name), expected)) <= REPLICA_LIMIT:
                kind, _, where = name.partition(".")
                detail = f"rank {rank} and rank 0 have different {kind}"
                check = verdict_on("replicas", error, REPLICA_LIMIT, where or kind, detail)
                if name in first.stored and not where:
                    check.where_kind = "output"
                return check
            worst = max(worst, error)
    return _unequal_dropout(observations, tensor_ranks) or verdict_on("replicas", worst, REPLICA_LIMIT, "")


@contextlib.contextmanager
def recording_blocks(model: nn.Module, observation: Observation, *, with_dropout: bool) -> Iterator[None]:
    """Keep a fingerprint of each block's first output.

    Tensor ranks that draw different masks differ only there: their logits are gathered, and their gradients averaged.
    """
    found = observation.values.setdefault(_BLOCKS, {}).setdefault(with_dropout, {})

    def note(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if name not in found and (value := main_output(output)) is not None:
            found[name] = RecordedTensor.of(value, None).fingerprint

    with contextlib.ExitStack() as hooks:
        for name in block_names(model):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(WatchingHook(note, name)))
        yield


def _unequal_dropout(observations: list[Observation], tensor_ranks: int) -> Check | None:
    """A failed check if tensor ranks' block outputs differ only with dropout on.

    A block whose outputs differ even without dropout returns a shard, and is passed over.
    """
    for rank, observation in enumerate(observations):
        first = rank - rank % tensor_ranks
        own, expected = (each.values.get(_BLOCKS, {}) for each in (observation, observations[first]))
        for name in expected.get(True, ()):
            without, error = (fingerprint_difference(own[on].get(name), expected[on].get(name)) for on in (False, True))
            if without <= REPLICA_LIMIT and not error <= REPLICA_LIMIT:
                detail = f"with dropout on, rank {rank} and rank {first} have different outputs"
                return verdict_on("replicas", error, REPLICA_LIMIT, name, detail)
    return None


def fingerprint_difference(actual: Fingerprint | None, expected: Fingerprint | None) -> float:
    if actual is None or expected is None or len(actual) != len(expected):
        return math.inf
    largest = max(abs(one - other) for one, other in zip(actual, expected, strict=True))
    return largest / max(math.hypot(*expected) / math.sqrt(len(expected)), 1e-30)
