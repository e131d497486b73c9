"""Runs one step under torch's profiler on each rank, and writes all ranks' events as one trace for Perfetto."""

import collections
import gzip
import json
import re
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from parallelx.parallel.mesh import Mesh
from parallelx.result import Profile, RankProfile, StageSpan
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


def write_timeline(traces: list[RankTrace], path: Path) -> None:
    events = []
    for trace in traces:
        events.append({"ph": "M", "name": "process_name", "pid": trace.rank, "args": {"name": f"rank {trace.rank}"}})
        events += [
            {"ph": "X", "name": name, "cat": category, "pid": trace.rank, "tid": thread}
            | {"ts": round(start, 3), "dur": round(stop - start, 3)}
            for name, category, thread, start, stop in trace.events
        ]
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), compresslevel=3))


Interval = tuple[float, float]

_MATMUL = re.compile(
    r"aten::(mm|addmm_?|bmm|baddbmm|mv|addmv_?|_grouped_mm|convolution\w*|_scaled_dot_product\w*)|mkldnn::_linear\w*"
)
_GPU_MATMUL = re.compile(r"gemm|gemv|cutlass|nvjet|flash|fmha|sdpa|conv", re.IGNORECASE)
_OPERATOR = re.compile(r"aten::|inductor::|## Call CompiledFxGraph")
# Another engine's collectives. Ours have marks of their own.
_COLLECTIVE = re.compile(r"collective |c10d::|_c10d_functional::|gloo:|nccl", re.IGNORECASE)
# These wait for no peer in particular, or for none.
_UNMATCHED = {"send", "receive", "post"}
_MOST_SPANS = 4000


def profile_of(traces: list[RankTrace]) -> Profile:
    length = max(trace.length for trace in traces)
    arrivals = _last_arrivals(traces)
    ranks, by_collective = [], collections.Counter[str]()
    for trace in traces:
        is_on_gpu = any(event.category in DEVICE for event in trace.events)
        waits = [] if is_on_gpu else _waits(trace, arrivals)
        layers = _on_the_device(trace) if is_on_gpu else _on_the_host(trace, waits)
        layers += [("python", [(0, trace.length)]), ("waiting", [(0, length)])]
        ranks.append(RankProfile(trace.rank, trace.stage, **_seconds(layers)))
        waited = {start: stop - start for start, stop in waits}
        for event in _marks(trace, "collective "):
            _, operation, group = event.name.split()
            name = f"{'all_reduce' if operation == 'post' else operation} among the {group} ranks"
            by_collective[name] += round(event.stop - event.start - waited.get(event.start, 0))
    spans = [
        StageSpan(trace.rank, kind, int(stage), int(microbatch), event.start / 1e6, (event.stop - event.start) / 1e6)
        for trace in traces
        for event in _marks(trace, "stage ")
        for _, kind, stage, microbatch in [event.name.split()]
    ]
    slowest = next((name for name, _ in by_collective.most_common(1)), None)
    return Profile(length / 1e6, ranks, spans[:_MOST_SPANS], _largest_loss(ranks, length / 1e6, slowest))


def _on_the_host(trace: RankTrace, waits: list[Interval]) -> list[tuple[str, list[Interval]]]:
    def named(pattern: re.Pattern) -> list[Interval]:
        return _intervals(event for event in trace.events if pattern.match(event.name))

    return [
        ("waiting", waits),
        ("collectives", _intervals(_marks(trace, "collective ")) or named(_COLLECTIVE)),
        ("optimizer", _intervals(_marks(trace, "Optimizer."))),
        ("products", _intervals(event for event in trace.events if _MATMUL.fullmatch(event.name))),
        ("operators", named(_OPERATOR)),
        ("python", _intervals(_marks(trace, "stage "))),
        # What a pipeline's schedule does not spend in a stage, it waits for another.
        ("waiting", _intervals(_marks(trace, "schedule"))),
    ]


def _on_the_device(trace: RankTrace) -> list[tuple[str, list[Interval]]]:
    """The GPU's kernels by part. Collectives come last, so that they count only where nothing overlaps them."""
    kernels = collections.defaultdict(list)
    for event in trace.events:
        if event.category not in DEVICE:
            continue
        if _COLLECTIVE.match(event.name):
            part = "collectives"
        elif "multi_tensor_apply" in event.name:
            part = "optimizer"
        else:
            part = "products" if _GPU_MATMUL.search(event.name) else "operators"
        kernels[part].append((event.start, event.stop))
    return [(part, kernels[part]) for part in ("optimizer", "products", "operators", "collectives")]


def _seconds(layers: list[tuple[str, list[Interval]]]) -> dict[str, float]:
    """The seconds of each part. Where intervals overlap, the time goes to the part that is listed first."""
    seconds: dict[str, float] = collections.defaultdict(float)
    covered: list[Interval] = []
    for part, intervals in layers:
        before = _length(covered)
        covered += intervals
        seconds[part] += max(0, _length(covered) - before) / 1e6
    return seconds


def _length(intervals: list[Interval]) -> float:
    """The time that the intervals cover between them. None starts before 0."""
    total = end = 0.0
    for start, stop in sorted(intervals):
        total += max(0, stop - max(start, end))
        end = max(end, stop)
    return total


def _intervals(events: Iterable[TraceEvent]) -> list[Interval]:
    return [(event.start, event.stop) for event in events]


def _marks(trace: RankTrace, prefix: str) -> list[TraceEvent]:
    return [event for event in trace.events if event.category == "user_annotation" and event.name.startswith(prefix)]


def _calls(trace: RankTrace) -> list[tuple[tuple, TraceEvent, float]]:
    """Each collective with a key that is the same on its peers, and when this rank's data was there for them."""
    calls, counts, posted = [], collections.Counter[tuple](), {}
    for event in _marks(trace, "collective "):
        _, operation, group = event.name.split()
        if operation == "post":
            posted[group] = event.stop
        elif operation not in _UNMATCHED:
            members = tuple(trace.groups[group])
            counts[members] += 1
            calls.append(((members, counts[members]), event, posted.pop(group, event.start)))
    return calls


def _last_arrivals(traces: list[RankTrace]) -> dict[tuple, float]:
    arrivals: dict[tuple, float] = collections.defaultdict(float)
    for trace in traces:
        for key, _, ready in _calls(trace):
            arrivals[key] = max(arrivals[key], ready)
    return arrivals


def _waits(trace: RankTrace, arrivals: dict[tuple, float]) -> list[Interval]:
    """The part of each collective before the last rank has entered it, and all of a wait for a message."""
    waits = [(event.start, min(event.stop, arrivals[key])) for key, event, _ in _calls(trace)]
    return [(start, stop) for start, stop in waits if start < stop] + _intervals(_marks(trace, "collective receive"))


def _largest_loss(ranks: list[RankProfile], seconds: float, slowest_collective: str | None) -> str:
    """A sentence that names the cause whose removal would shorten the step most, with advice."""
    stages = collections.defaultdict(list)
    for rank in ranks:
        stages[rank.stage].append(rank)
    # The least on any rank, since any more than that is one rank's own problem.
    least = {part: min(getattr(rank, part) for rank in ranks) for part in ("python", "operators", "optimizer")}
    losses = [
        (least["python"], "Python", "Give each call more tokens, or set compile=inductor."),
        (least["operators"], "operators other than matmuls", "compile=inductor fuses them."),
        (least["optimizer"], "the optimizer", "Take more tokens in a step, or shard it with parallel.zero=1."),
    ]
    if len(ranks) > 1:
        cause = f"collectives, most of it {slowest_collective}" if slowest_collective else "collectives"
        exchanging = statistics.fmean(rank.collectives for rank in ranks)
        losses.append((exchanging, cause, "Make that axis smaller, or keep it on faster links."))
    for peers in stages.values():
        *others, slowest = sorted(peers, key=lambda rank: rank.working)
        if others:
            extra = slowest.working - statistics.median(rank.working for rank in others)
            advice = "Look for other load on its device, or for rows that are longer than its peers'."
            losses.append((extra, f"rank {slowest.rank}, which is slower than its peers", advice))
    if len(stages) > 1:
        work = {stage: statistics.median_low(rank.working for rank in peers) for stage, peers in stages.items()}
        busiest = max(work, key=work.__getitem__)
        cause = f"stage {busiest}, which has more work than the others"
        extra = work[busiest] - statistics.fmean(work.values())
        losses.append((extra, cause, "Move layers with parallel.stage_layers."))
        bubble = min(rank.waiting for rank in ranks)
        trains = any(rank.optimizer for rank in ranks)
        advice = "or try parallel.schedule=zbv." if trains else "or, to generate, use the tensor axis."
        losses.append((bubble, "the pipeline's bubble", f"Raise parallel.microbatches, {advice}"))
    lost, cause, advice = max(losses)
    return f"The largest overhead, {lost / seconds:.0%} of the step, comes from {cause}. {advice}"
