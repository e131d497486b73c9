"""Measures speed: the time of some work on each rank, and the FLOP/s that it could reach."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from parallelx.config.schema import MeasureConfig
from parallelx.parallel.comm.group import Group
from parallelx.parallel.matmul import MatmulKernels
from parallelx.utils import gpu, memory, progress


@dataclass
class Timing:
    """One rank's times in seconds. `baseline` is the timing of the work that it is compared with."""

    warmup: list[float] = field(default_factory=list)
    repeats: list[float] = field(default_factory=list)
    collective_seconds: float | None = None
    # Time for which the process was ready to run but had no core.
    starved_seconds: float = 0.0
    # Only where there is a baseline: the peak of one run alone, and the baseline's own timing.
    peak_memory_bytes: int = 0
    baseline: "Timing | None" = None


def time_once(work: Callable[[], object], world: Group, device: torch.device) -> float:
    """Time one call of `work`. The ranks start together, and the clock stops when the device has finished."""
    world.barrier()
    gpu.synchronize(device)
    start = time.perf_counter()
    work()
    gpu.synchronize(device)
    seconds = time.perf_counter() - start
    progress.report()
    return seconds


def time_work(
    work: Callable[[], object],
    settings: MeasureConfig,
    world: Group,
    device: torch.device,
    baseline: Callable[[], object] | None = None,
    *,
    warm_up: Callable[[], object] | None = None,
    seconds: float = math.inf,
) -> Timing:
    """Time the warm-up and repeats of `work`, and of `baseline`, the work to compare it with.

    The two take turns, so that a change in the machine's load falls on both. Otherwise `warm_up` may stand in
    for the work before it is timed. After the first, no repeat starts that would take them all past `seconds`.
    """
    timing = Timing(baseline=Timing() if baseline else None)
    clock = world.clock
    spent, starved_before = [], starved_seconds()

    def clocked() -> None:
        clock.running, clock.seconds = True, 0.0
        work()
        clock.running = False
        spent.append(clock.seconds)

    # On a GPU the clock must synchronise at every collective, so it runs in a pass of its own.
    is_free = device.type == "cpu"
    for turn in range(settings.warmup + settings.repeats):
        is_warmup = turn < settings.warmup
        measures_memory = baseline is not None and turn == 0
        own = clocked if is_free and not is_warmup else work
        if is_warmup and warm_up and not baseline:
            own = warm_up
        if timing.repeats and sum(timing.repeats) + timing.repeats[-1] > seconds:
            break
        for record, call in ((timing.baseline, baseline), (timing, own)):
            if record is None or call is None:
                continue
            if measures_memory:
                memory.reset_peak(device)
            (record.warmup if is_warmup else record.repeats).append(time_once(call, world, device))
            if measures_memory:
                record.peak_memory_bytes = memory.peak_bytes(device)
    timing.starved_seconds = starved_seconds() - starved_before
    if not is_free and world.size > 1:
        time_once(clocked, world, device)
    # An engine that does its own communication never starts our clock.
    timing.collective_seconds = statistics.median(spent) if any(spent) else None
    return timing


def slowest(times: list[list[float]]) -> list[float]:
    """For each repeat, the time of the rank that took longest."""
    return [max(repeat) for repeat in zip(*times, strict=True)]


def spread(seconds: list[float]) -> float:
    """The interquartile range."""
    if len(seconds) < 2:
        return 0.0
    lower, _, upper = statistics.quantiles(seconds, n=4, method="inclusive")
    return upper - lower


def was_disturbed(timing: Timing) -> bool:
    """Whether the process waited for a core for so long that its times cannot be trusted."""
    return timing.starved_seconds > 0.05 + 0.2 * sum(timing.warmup + timing.repeats)


def starved_seconds() -> float:
    """How long this thread has so far been ready to run but without a core. It is 0 except on Linux."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def count_flops(forward: Callable[[], object]) -> int:
    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        forward()
    return counter.get_total_flops()


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * query[:-1].numel() * key[-2] * (query[-1] + value[-1])


def peak_flops(dtype: torch.dtype, world: Group, device: torch.device) -> float:
    """Measure one device's FLOP/s: the best of a few large matmuls by any kernel, with all ranks busy at once."""
    size = 256 if dtype.itemsize == 2 else 640
    if gpu.is_gpu(device):
        size = 8192
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    kernel = MatmulKernels(chooses=True).kernel_for(matrix, matrix.T)
    return 2 * size**3 / min(time_once(lambda: kernel(matrix, matrix.T), world, device) for _ in range(4))
