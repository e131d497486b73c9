"""Times a task on one rank or on the plain model, and turns all their times into a result's metrics."""

import functools
import statistics
from dataclasses import dataclass, field
from typing import Any

from parallelx.compiling.compiler import Compiler
from parallelx.measure import memory
from parallelx.measure.timing import Timing, slowest, spread, time_work, was_disturbed
from parallelx.parallel.mesh import Mesh
from parallelx.tasks.base import Run, Task, Timed


@dataclass
class Measurement:
    timings: dict[str, Timing] = field(default_factory=dict)
    tokens: int = 0
    examples: int = 0
    peak_memory_bytes: int = 0
    # What a training step needs, counted on the plain model; and what a rank's device can do in a second.
    flops: int | None = None
    peak_flops: float | None = None

    @property
    def was_disturbed(self) -> bool:
        return any(map(was_disturbed, self.timings.values()))


def measure(task: Task, run: Run, mesh: Mesh, compiler: Compiler | None = None) -> Measurement:
    measurement, settings = Measurement(), run.job.config.measure
    work = task.timed(run) if settings.repeats else {}
    for name, timed in work.items():
        eager = functools.partial(_call_eagerly, compiler, timed) if compiler and name == "step" else None
        measurement.timings[name] = time_work(timed.call, settings, mesh.world, mesh.device, baseline=eager)
        if compiler and compiler.has_cuda_graphs:
            # The clock does not see the collectives that a graph replays.
            measurement.timings[name].collective_seconds = None
        if name == "step":
            measurement.tokens, measurement.examples = timed.tokens, timed.examples
    # The process's own peak may be that of an eager run.
    alone = measurement.timings.get("step", Timing()).peak_memory_bytes
    measurement.peak_memory_bytes = alone or memory.peak_bytes(mesh.device)
    return measurement


def _call_eagerly(compiler: Compiler, timed: Timed) -> None:
    with compiler.eager():
        timed.call()


def speed_metrics(ranks: list[Measurement], plain: Measurement | None, *, is_valid: bool) -> dict[str, Any]:
    """No speed-up is claimed unless the ranks' timing `is_valid`."""
    metrics: dict[str, Any] = {}
    if "step" not in ranks[0].timings:
        return metrics
    steps = [rank.timings["step"] for rank in ranks]
    seconds = slowest([timing.repeats for timing in steps])
    median = statistics.median(seconds)
    metrics |= {
        "step_seconds": median,
        "step_seconds_min": min(seconds),
        "step_seconds_max": max(seconds),
        "step_seconds_spread": spread(seconds),
        "repeats": len(seconds),
        "warmup_seconds": sum(slowest([timing.warmup for timing in steps])),
        "tokens_per_second": ranks[0].tokens / median if ranks[0].tokens else None,
        "examples_per_second": ranks[0].examples / median,
    }
    if "first_token" in ranks[0].timings:
        first = slowest([rank.timings["first_token"].repeats for rank in ranks])
        metrics["time_to_first_token_seconds"] = statistics.median(first)
    if len(ranks) > 1 and (spent := [timing.collective_seconds for timing in steps if timing.collective_seconds]):
        metrics |= {"collective_seconds": statistics.fmean(spent), "collective_share": statistics.fmean(spent) / median}
    if eager := [timing.baseline for timing in steps if timing.baseline]:
        metrics |= _against_eager(steps, eager, is_valid=is_valid)
    if plain and "step" in plain.timings:
        alone = statistics.median(plain.timings["step"].repeats)
        metrics |= {
            "reference_step_seconds": alone,
            "reference_tokens_per_second": plain.tokens / alone if plain.tokens else None,
            "reference_peak_memory_bytes": plain.peak_memory_bytes,
        }
        if is_valid and not plain.was_disturbed:
            # By rate, since a near tie can end a row early.
            metrics["speedup"] = alone / median * (ranks[0].tokens / plain.tokens if plain.tokens else 1)
        if is_valid and plain.flops and ranks[0].peak_flops:
            metrics["mfu"] = plain.flops / median / sum(rank.peak_flops or 0 for rank in ranks)
    return metrics


def _against_eager(compiled: list[Timing], eager: list[Timing], *, is_valid: bool) -> dict[str, Any]:
    compiled_seconds, eager_seconds = (slowest([timing.repeats for timing in side]) for side in (compiled, eager))
    compiled_peak, eager_peak = (max(timing.peak_memory_bytes for timing in side) for side in (compiled, eager))
    gains = [before / after for before, after in zip(eager_seconds, compiled_seconds, strict=True)]
    return {
        "eager_step_seconds": statistics.median(eager_seconds),
        "compile_speedup": statistics.median(gains) if is_valid else None,
        "compile_memory_ratio": compiled_peak / eager_peak,
    }
