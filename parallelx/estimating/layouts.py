"""The layouts that a number of devices can take, and for each the settings with which it is fastest."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from parallelx.config.axes import AXES, MESH_AXES
from parallelx.config.schema import Layout, TaskConfig
from parallelx.estimating.estimator import Estimate

# The keys that a search chooses.
SEARCHED = {*(axis.name for axis in AXES), "zero", "sequence"}
# With fewer positions on a rank, dividing the sequence saves less than its collectives cost.
_FEWEST_POSITIONS = 256


def layouts_of(
    devices: int, settings: Layout, *, trains: bool, positions: int = 0, experts: int = 1
) -> Iterator[Layout]:
    """Every way to share the devices among the axes, with the schedule, micro-batches and replicas of `settings`.

    The job has sequences of `positions`, and that many `experts` in a layer. Under `auto`, sizes and a ZeRO stage
    that `settings` gives are kept too.
    """
    kept = settings.model_dump(include={"schedule", "microbatches", "replicas", "chunked_loss"})
    pinned = settings.model_dump(include=SEARCHED, exclude_defaults=True) if settings.auto else {}
    # Without training there are only weights to shard, and no activations to keep.
    zero_stages = [0, 1, 2, 3] if trains else [0, 3]
    for sizes in _factorisations(devices, [axis.name for axis in reversed(MESH_AXES)]):
        tokens = sizes["data"] * sizes["context"]
        own = positions // sizes["context"]
        if sizes["context"] > 1 and own < _FEWEST_POSITIONS and "context" not in pinned:
            continue
        stages = zero_stages if tokens > 1 else [0]
        spreads = [size for size in _divisors(tokens) if size <= experts or "expert" in pinned]
        may_scatter = "sequence" in pinned or (trains and own // sizes["tensor"] >= _FEWEST_POSITIONS)
        for zero, expert, sequence in itertools.product(stages, spreads, [False, True] if may_scatter else [False]):
            chosen = sizes | {"zero": zero, "expert": expert, "sequence": sequence}
            if chosen.items() >= pinned.items() and not (layout := Layout.model_validate(chosen | kept)).conflict:
                yield layout


def chosen_keys(layout: Layout) -> dict[str, Any]:
    """What to set for this layout. Axes that few jobs have are named only where they are used."""
    always = layout.model_dump(include={"data", "tensor", "pipeline", "zero"})
    return always | layout.model_dump(include=SEARCHED, exclude_defaults=True)


def _factorisations(devices: int, axes: list[str]) -> Iterator[dict[str, int]]:
    first, *rest = axes
    if not rest:
        yield {first: devices}
        return
    for size in _divisors(devices):
        for others in _factorisations(devices // size, rest):
            yield {first: size, **others}


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


class Tried(NamedTuple):
    layout: Layout
    # The keys under `task` that differ from the job's.
    task: dict[str, Any]
    estimate: Estimate
    fits: bool


def best_settings(layout: Layout, task: TaskConfig, rows: int, estimate: Callable[[Layout, dict], Tried]) -> Tried:
    """The fastest settings that fit, or else the most frugal. What the job has set is kept."""
    own_rows = math.ceil(rows / layout.data)
    powers = [2**power for power in range(own_rows.bit_length()) if 2**power < own_rows] + [own_rows]

    @functools.cache
    def attempt(recomputes: bool, parts: int, microbatches: int | None) -> Tried:
        keys = {"activation_checkpointing": recomputes, "accumulate": parts}
        changed = {key: value for key, value in keys.items() if value != getattr(task, key)}
        return estimate(layout.model_copy(update={"microbatches": microbatches}), changed)

    # More micro-batches shrink a pipeline's bubble, and fewer make larger matmuls.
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
