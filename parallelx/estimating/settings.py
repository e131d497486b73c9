"""For one layout, finds the accumulation, micro-batches and activation checkpointing with which it is fastest."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from parallelx.config.schema import Layout, TaskConfig
from parallelx.estimating.estimator import Estimate


class Tried(NamedTuple):
    layout: Layout
    # The keys under `task` that differ from the job's.
    task: dict[str, Any]
    estimate: Estimate
    fits: bool


def best_settings(
    layout: Layout,
    task: TaskConfig,
    rows: int,
    estimate: Callable[[Layout, dict[str, Any]], Estimate],
    fits: Callable[[Estimate], bool],
) -> Tried:
    """The fastest settings that fit, or else the most frugal. What the job has set is kept."""
    own_rows = math.ceil(rows / layout.data)
    powers = [2**power for power in range(own_rows.bit_length()) if 2**power < own_rows] + [own_rows]

    @functools.cache
    def attempt(recomputes: bool, parts: int, microbatches: int | None) -> Tried:
        keys = {"activation_checkpointing": recomputes, "accumulate": parts}
        changed = {key: value for key, value in keys.items() if value != getattr(task, key)}
        tried = layout.model_copy(update={"microbatches": microbatches})
        found = estimate(tried, changed)
        return Tried(tried, changed, found, fits(found))

    # More micro-batches shrink a pipeline's bubble, and fewer make larger products.
    counts = [layout.microbatches]
    if layout.pipeline > 1 and layout.microbatches is None:
        counts += [layout.pipeline * factor for factor in (1, 2, 8, 16) if layout.pipeline * factor <= own_rows]
    splits = powers if task.accumulate == 1 else [task.accumulate]

    def with_fewest_parts(recomputes: bool, microbatches: int | None) -> list[Tried]:
        def is_enough(parts: int) -> bool:
            return attempt(recomputes, parts, microbatches).fits

        fewest = 0 if is_enough(splits[0]) else bisect.bisect(splits, False, key=is_enough)
        return [attempt(recomputes, parts, microbatches) for parts in splits[fewest : fewest + 1]]

    found = []
    for recomputes in dict.fromkeys([task.activation_checkpointing, True]):
        if not (frugal := attempt(recomputes, splits[-1], counts[0])).fits:
            continue
        for count in counts:
            found += with_fewest_parts(recomputes, count)
        # Recomputation pays only by letting more rows run at once.
        if "accumulate" not in min(found, key=_seconds).task:
            break
    return min(found, key=_seconds, default=frugal)


def _seconds(tried: Tried) -> float:
    return tried.estimate.seconds
