"""Runs one step under torch's profiler on each rank, and writes all ranks' events as one trace for Perfetto."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from parallelx.parallel.mesh import Mesh
from parallelx.utils import gpu, progress
from parallelx.utils.scopes import temporarily

_STEP = "step"
HOST, DEVICE = ("cpu_op", "user_annotation"), ("kernel", "gpu_memcpy", "gpu_memset")


class TraceEvent(NamedTuple):
    """Times are in microseconds from the start of the step, which all ranks begin together."""

    name: str
    category: str
    thread: int
    start: float
    stop: float


@dataclass
class RankTrace:
    rank: int
    stage: int
    events: list[TraceEvent]
    length: float
    # The ranks of each group that a collective names.
    groups: dict[str, list[int]]


def trace_step(step: Callable[[], object], mesh: Mesh) -> RankTrace:
    """Profile one call of `step`. All ranks call this together, after the step has run once."""
    progress.report("profiling")
    activities = [ProfilerActivity.CPU]
    if mesh.device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    groups: dict[str, list[int]] = {}
    with profile(activities=activities) as profiler:
        mesh.world.barrier()
        gpu.synchronize(mesh.device)
        with temporarily(mesh.clock, marked=groups), mesh.clock.mark(_STEP):
            step()
            gpu.synchronize(mesh.device)
        # A rank that began to write its trace would slow down those still at work.
        mesh.world.barrier()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        found = [each for each in json.loads(path.read_bytes())["traceEvents"] if each.get("cat") in HOST + DEVICE]
    whole = next(each for each in found if each["name"] == _STEP)
    events = [
        TraceEvent(each["name"], each["cat"], each["tid"], start, start + each["dur"])
        for each in found
        if each is not whole and 0 <= (start := each["ts"] - whole["ts"]) < whole["dur"]
    ]
    events.sort(key=lambda event: event.start)
    return RankTrace(mesh.world.rank, mesh.pipeline.rank, events, whole["dur"], groups)
