"""Checks that all ranks saw what rank 0 saw."""

import math

import numpy

from parallelx.result import Check
from parallelx.verify.observation import Observation
from parallelx.verify.tolerance import FLOAT32_EPSILON, verdict_on

# Replicas do the same sums in the same order, so they should agree to the bit. This allows for unlike processors.
_REPLICA_LIMIT = 4 * FLOAT32_EPSILON


def check_replicas(observations: list[Observation]) -> Check:
    """Every rank must see the same outputs, gradients and weights as rank 0, whose are compared with the reference."""
    first, worst = observations[0], 0.0
    for name, expected in first.fingerprints.items():
        for rank, other in enumerate(observations[1:], 1):
            actual = other.fingerprints.get(name)
            if actual is None or actual.shape != expected.shape:
                error = math.inf
            else:
                error = float(numpy.abs(actual - expected).max() / max(numpy.sqrt(numpy.mean(expected**2)), 1e-30))
            if not error <= _REPLICA_LIMIT:
                kind, _, where = name.partition(".")
                check = verdict_on("replicas", error, _REPLICA_LIMIT, where or kind)
                check.detail = f"rank {rank} and rank 0 have different {kind}"
                return check
            worst = max(worst, error)
    return verdict_on("replicas", worst, _REPLICA_LIMIT, "")
