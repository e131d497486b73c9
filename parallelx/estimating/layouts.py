"""The layouts that a number of devices can take."""

import math
from collections.abc import Iterator

from parallelx.config.axes import AXES
from parallelx.config.schema import Layout

# The keys that a search chooses.
SEARCHED = {*(axis.name for axis in AXES), "zero"}


def layouts_of(devices: int, settings: Layout, *, trains: bool) -> Iterator[Layout]:
    """Every way to share the devices among the axes, with the schedule, micro-batches and replicas of `settings`.

    Under `auto`, sizes and a ZeRO stage that `settings` gives are kept too.
    """
    kept = settings.model_dump(include={"schedule", "microbatches", "replicas"})
    pinned = settings.model_dump(include=SEARCHED, exclude_defaults=True) if settings.auto else {}
    for sizes in _factorisations(devices, [axis.name for axis in reversed(AXES)]):
        # Without training there are only weights to shard.
        for zero in [0] if sizes["data"] == 1 else [0, 1, 2, 3] if trains else [0, 3]:
            layout = Layout.model_validate((chosen := sizes | {"zero": zero}) | kept)
            if chosen.items() >= pinned.items() and not layout.replicas_trouble:
                yield layout


def _factorisations(devices: int, axes: list[str]) -> Iterator[dict[str, int]]:
    first, *rest = axes
    for size in _divisors(devices) if rest else [devices]:
        for others in _factorisations(devices // size, rest) if rest else [{}]:
            yield {first: size, **others}


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
