"""Predicts each rank's memory, by playing the traced forward and then its mirror image as the backward."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import psutil
import torch

from parallelx.config.schema import Config
from parallelx.jobs.perf.estimating.division import DividedTrace, HeldParameter, Parameters
from parallelx.jobs.perf.estimating.probe import NEVER
from parallelx.result import PredictedMemory
from parallelx.utils import gpu
from parallelx.utils.memory import free_bytes

# glibc gives larger blocks back to the system when they are freed. Smaller ones stay in the process's heap.
_HEAP_LIMIT = 32 * 2**20
# Temporaries leave holes between the activations that are kept, of at least this share of them.
_HEAP_HOLES = 0.1


class _Timeline:
    """Bytes in use at each moment of a forward and backward, by what they are for."""

    def __init__(self, end: int) -> None:
        self.end = 2 * end + 1
        zeros = functools.partial(numpy.zeros, self.end + 2)
        self._changes: dict[tuple[str, bool], numpy.ndarray] = collections.defaultdict(zeros)

    def add(self, part: str, first: Any, last: Any, sizes: Any, *, copies: float = 1) -> None:
        """Tensors that live from `first` to `last`, both included. Each argument is a number or an array."""
        first, last, sizes = numpy.broadcast_arrays(*map(numpy.atleast_1d, (first, last, sizes)))
        for is_large in (False, True):
            chosen = (sizes >= _HEAP_LIMIT) == is_large
            numpy.add.at(self._changes[part, is_large], first[chosen].astype(int), sizes[chosen] * copies)
            numpy.add.at(self._changes[part, is_large], last[chosen].astype(int) + 1, -sizes[chosen] * copies)

    def hold(self, part: str, sizes: Any, *, copies: float = 1) -> None:
        self.add(part, 0, self.end, sizes, copies=copies)

    def peak_of(self, part: str) -> float:
        return _highest(changes for key, changes in self._changes.items() if key[0] == part)

    def peak(self, *, has_heap: bool) -> float:
        if not has_heap:
            return _highest(self._changes.values())
        # Gradients seldom fit the holes that activations leave in the heap, so each part keeps its own high mark.
        heap = sum(_highest([changes]) for (_, is_large), changes in self._changes.items() if not is_large)
        heap += _HEAP_HOLES * _highest([self._changes["activations", False]])
        return heap + _highest(changes for (_, is_large), changes in self._changes.items() if is_large)


def _highest(changes: Iterable[numpy.ndarray]) -> float:
    return float(numpy.cumsum(sum(changes, numpy.zeros(1))).max())


class MemoryModel:
    """Predicts a rank's memory under one layout.

    `process_bytes` is what a CPU rank needs before it has a model, and None for a GPU. `state_ratio` is the size of
    the optimizer's state over that of the weights that train.
    """

    def __init__(
        self, config: Config, parameters: Parameters, *, trains: bool, process_bytes: int | None, state_ratio: float
    ) -> None:
        self._state_ratio = state_ratio
        self._layout, self._parameters, self._trains, self._process = config.parallel, parameters, trains, process_bytes
        # A checkpoint is read a few rows at a time.
        self._is_random = config.model.weights == "random"
        self._recomputes = config.task.activation_checkpointing
        self._shards = self._layout.shards if self._layout.zero >= 2 else 1

    def predict(self, rank: int, held: list[HeldParameter], divisions: list[DividedTrace]) -> PredictedMemory:
        """Predict the memory of the ranks at pipeline rank `rank`. Without divisions, activations are left out."""
        layout, is_cpu = self._layout, self._process is not None
        weights = sum(map(self._stored, held)) + self._parameters.buffer_bytes
        trained = [each for each in held if each.is_trained and self._trains]
        gradients = sum(map(self._stored, trained))
        # ZeRO 1 shards the optimizer's state, except for spread experts.
        shards = layout.shards if layout.zero == 1 else 1
        optimizer = self._state_ratio * sum(
            self._stored(each) / (shards if each.spread == 1 else 1) for each in trained
        )
        timelines = [self._timeline(rank, held, division) for division in divisions]
        working = max((timeline.peak(has_heap=is_cpu) for timeline in timelines), default=gradients)
        peak = max(weights + optimizer + working, self._loading(held) if is_cpu else 0)
        count = layout.world_size // layout.pipeline
        process = self._process or 0
        parts = {"weights": weights, "gradients": gradients, "optimizer": optimizer}
        for part in ("activations", "cache", "buffers"):
            parts[part] = max((timeline.peak_of(part) for timeline in timelines), default=0)
        parts |= {"process": process, "peak": peak + process}
        return PredictedMemory(rank * count, count, **{f"{name}_bytes": round(size) for name, size in parts.items()})

    def _stored(self, held: HeldParameter) -> float:
        """The bytes that a rank keeps of it. FSDP shards experts among the ranks that have the same ones."""
        return held.nbytes / max(1, self._shards // held.spread)

    def _loading(self, held: list[HeldParameter]) -> float:
        """The peak bytes while the weights load. Blocks load first, and each is sharded once it is whole."""
        loaded, peak = 0.0, 0.0
        for _, members in itertools.groupby(sorted(held, key=lambda each: not each.block), lambda each: each.block):
            unit = 0.0
            for each in members:
                unit += each.nbytes
                peak = max(peak, loaded + unit + (each.source_bytes if self._is_random else 0))
            loaded += unit / self._shards
        return peak

    def _timeline(self, rank: int, held: list[HeldParameter], division: DividedTrace) -> _Timeline:
        timeline = _Timeline(division.trace.end)
        if division.run.trains:
            self._training(timeline, rank, division)
            self._gradients(timeline, rank, held, division)
        else:
            self._inference(timeline, rank, division)
            if self._trains:
                # A job that also trains keeps its last gradients while it generates.
                timeline.hold("gradients", [self._stored(each) for each in held if each.is_trained])
        for exchange in division.exchanges:
            own = division.rank_at[exchange.time] == rank
            times, sizes = exchange.time[own], exchange.nbytes[own] * division.rows
            # A gather stacks the shares, and then joins them.
            timeline.add("buffers", times, times, sizes, copies=1 + 1 / exchange.ranks if exchange.gathers else 1)
        if self._shards > 1:
            self._gathered_weights(timeline, [each for each in held if each.spread < self._shards], division)
        return timeline

    def _inference(self, timeline: _Timeline, rank: int, division: DividedTrace) -> None:
        tensors, sizes, end = division.trace.tensors, division.sizes, division.trace.end
        own = division.rank_at[tensors.born] == rank
        is_cache = tensors.growth > 0
        passing = own & ~is_cache
        cached = own & is_cache
        output = passing & (tensors.died == NEVER)
        timeline.add("activations", tensors.born[passing], _last_moment(division)[passing], sizes[passing])
        # The prompt's pass builds the cache, which has its full size only when those activations are gone.
        timeline.add("cache", tensors.born[cached], end, (sizes * numpy.minimum(tensors.growth, 1))[cached])
        timeline.add("cache", end + 1, timeline.end, (sizes * tensors.growth)[cached])
        if division.microbatches > 1:
            timeline.add("activations", 0, end, sizes[output], copies=division.microbatches - 1)
            timeline.add("buffers", end, end, sizes[output] * division.microbatches)

    def _training(self, timeline: _Timeline, rank: int, division: DividedTrace) -> None:
        tensors = division.trace.tensors
        sizes = division.sizes
        mirror = 2 * division.trace.end
        own, born = division.rank_at[tensors.born] == rank, tensors.born
        kept = own & tensors.saved
        if self._recomputes:
            block_end = numpy.zeros(division.trace.end + 1, int)
            for span in (span for block in self._parameters.blocks for span in division.trace.calls.get(block, [])):
                block_end[span.start : span.stop] = span.stop
            inside = tensors.last_read < block_end[born]
            again = kept & inside
            timeline.add("activations", mirror - block_end[born][again], mirror - born[again], sizes[again])
            kept = (kept | (own & tensors.learned & (block_end[born] > 0))) & ~inside
        last = numpy.where(kept, mirror - born, _last_moment(division))
        timeline.add("activations", born[own], last[own], sizes[own])
        # A tensor's gradient lives from the backward of its last reader to the backward of its maker.
        learned = own & tensors.learned
        timeline.add("activations", mirror - tensors.last_read[learned], mirror - born[learned], sizes[learned])
        in_flight = self._in_flight(rank, division.microbatches)
        timeline.hold("activations", sizes[kept], copies=in_flight - 1)
        if not self._recomputes:
            times = numpy.flatnonzero(division.also_saved * (division.rank_at == rank))
            saved = division.also_saved[times] * division.rows
            timeline.add("activations", times, mirror - times, saved, copies=in_flight)
        if division.rank_at[-1] == rank:
            timeline.add("activations", mirror // 2 - 1, mirror // 2, division.chunk_bytes, copies=2)
        for sender, receiver, size in division.cuts:
            if rank in (sender, receiver):
                # Each side has a buffer for every micro-batch, and keeps what it sent until the step ends.
                timeline.hold("buffers", size * division.rows, copies=2 * division.microbatches)

    def _in_flight(self, rank: int, microbatches: int) -> float:
        """How many micro-batches have had their forward on this rank and wait for their backward."""
        ranks = self._layout.pipeline
        most = {
            "gpipe": microbatches,
            "1f1b": ranks - rank if microbatches >= ranks else microbatches,
            "interleaved": ranks - rank + (ranks - 1) / 2,
            "zbv": ranks,
        }
        return min(microbatches, most[self._layout.schedule])

    def _gradients(self, timeline: _Timeline, rank: int, held: list[HeldParameter], division: DividedTrace) -> None:
        mirror = 2 * division.trace.end
        # The sum over earlier micro-batches is there all along. New gradients are added to it.
        is_standing = division.parts * division.microbatches > 1
        standing, passing = [], []
        for each in held:
            uses = [time for time in division.trace.uses.get(each.name, []) if division.rank_at[time] == rank]
            if not (uses and each.is_trained):
                continue
            made, complete = mirror - uses[-1], mirror - uses[0]
            standing.append((0 if is_standing else complete, timeline.end, self._stored(each)))
            if self._layout.pipeline > 1 and self._shards == 1:
                # A pipeline adds its matmuls straight into the sum.
                continue
            if self._shards == 1:
                passing.append((made, complete if is_standing else complete - 1, each.nbytes))
            elif not each.block:
                # FSDP reduces what is in no block when the backward ends.
                passing.append((made, timeline.end - 1, each.gathered_bytes))
            if made < complete:
                # A weight that is used twice gets two gradients, and their sum is a third tensor.
                passing += [(complete, complete, each.nbytes)] * 2
        if standing:
            timeline.add("gradients", *zip(*standing, strict=True))
        if passing:
            timeline.add("buffers", *zip(*passing, strict=True))

    def _gathered_weights(self, timeline: _Timeline, held: list[HeldParameter], division: DividedTrace) -> None:
        """Add FSDP's unsharded weights and its buffers to the timeline.

        FSDP gathers into a buffer and copies out of it, and copies gradients into a float32 buffer to reduce them.
        """
        rest = [each for each in held if not each.block]
        gathered, gradients = collections.Counter[str](), collections.Counter[str]()
        for each in held:
            if each.block:
                gathered[each.block] += int(each.gathered_bytes)
            if each.block and each.is_trained:
                gradients[each.block] += int(each.nbytes)
        # In training, the last moment is the reduction of the rest, for which everything else has been freed.
        last = timeline.end - 1 if division.run.trains else timeline.end
        timeline.add("buffers", 0, last, [each.gathered_bytes for each in rest])
        timeline.add("buffers", 0, 0, sum(each.gathered_bytes for each in rest))
        if self._layout.zero == 2:
            timeline.add("buffers", 0, last, [each.gathered_bytes for each in held if each.block])
        timeline.add("buffers", 0, last, max(gathered.values(), default=0), copies=2)
        if division.run.trains:
            sizes = [each.nbytes for each in rest if each.is_trained]
            timeline.add("buffers", timeline.end, timeline.end, [*sizes, sum(sizes)])
            timeline.add("buffers", division.trace.end, last, max(gradients.values(), default=0), copies=2)


def _last_moment(division: DividedTrace) -> numpy.ndarray:
    """The last operator of the forward during which each tensor is alive."""
    tensors = division.trace.tensors
    return numpy.clip(tensors.died - 1, tensors.born, division.trace.end)


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.0f} GB" if nbytes >= 1e11 else f"{nbytes / 1e9:.3g} GB"


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes available on one device or machine, which several ranks may share."""

    nbytes: float
    # How many such memories the ranks are spread over; None where each rank has its own.
    count: int | None
    description: str

    @classmethod
    def of(cls, config: Config, device_type: str, *, on_cluster: bool) -> "MemoryBudget | None":
        """The job's budget, or None for GPUs that this machine does not have.

        A cluster's ranks are given a device or a machine each.
        """
        if config.device_memory_gb:
            return cls(config.device_memory_gb * 1e9, None, "on each device (device_memory_gb)")
        hardware = config.hardware
        reserved = 0 if device_type == "cpu" else hardware.reserved_gb * 1e9
        if hardware.memory_gb:
            description = f"that each device has for tensors (hardware={hardware.name})"
            return cls(hardware.memory_gb * 1e9 - reserved, None, description)
        if device_type == "cpu":
            free = free_bytes("cpu") + psutil.swap_memory().free
            return cls(free, None if on_cluster else 1, "free on this machine")
        if gpu.gpu_type() is None:
            return None
        gpus = torch.get_device_module(device_type)
        count = None if on_cluster or config.dry_run else gpus.device_count()
        total = gpus.get_device_properties(0).total_memory
        # A small GPU has a small context.
        return cls(total - min(reserved, total / 10), count, "that each GPU has for tensors")

    def __str__(self) -> str:
        return f"the {gigabytes(self.nbytes)} {self.description}"

    def holds(self, prediction: Iterable[PredictedMemory]) -> bool:
        """Whether the ranks fit. Where each has its own memory, `prediction` is read only up to one that does not."""
        if self.count is None:
            return all(group.peak_bytes <= self.nbytes for group in prediction)
        return self.needed(list(prediction)) <= self.nbytes

    def needed(self, prediction: list[PredictedMemory]) -> float:
        """The bytes needed on one device or machine. Forked ranks share most of what a process starts with."""
        ranks = sum(group.ranks for group in prediction)
        if self.count is None or ranks <= self.count:
            return max(group.peak_bytes for group in prediction)
        total = sum(group.ranks * (group.peak_bytes - group.process_bytes) for group in prediction)
        return total / ranks * math.ceil(ranks / self.count)
