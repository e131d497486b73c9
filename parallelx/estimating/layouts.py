"""The layouts that a number of devices can take."""

import math
from collections.abc import Iterator

from parallelx.config.schema import Layout

AXES = {"data", "tensor", "pipeline", "zero"}


def layouts_of(devices: int, settings: Layout, *, trains: bool) -> Iterator[Layout]:
    """Every way to share the devices among the three axes, with the schedule and micro-batches of `settings`.

    Under `auto`, sizes and a ZeRO stage that `settings` gives are kept too.
    """
    kept = settings.model_dump(include={"schedule", "microbatches"})
    pinned = settings.model_dump(include=AXES, exclude_defaults=True) if settings.auto else {}
    for pipeline in _divisors(devices):
        for tensor in _divisors(devices // pipeline):
            data = devices // pipeline // tensor
            # Without training there are only weights to shard.
            for zero in [0] if data == 1 else [0, 1, 2, 3] if trains else [0, 3]:
                sizes = {"data": data, "tensor": tensor, "pipeline": pipeline, "zero": zero}
                if sizes.items() >= pinned.items():
                    yield Layout.model_validate(sizes | kept)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
