"""A cost model for one step, from its matmuls, its memory traffic, its collectives and a pipeline's bubble.

The rates of the device and its links come from `hardware`, from a measurement of this machine, or are nominal.
"""

import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from parallelx.config.layout import MESH_ORDER
from parallelx.config.schema import Config, HardwareConfig
from parallelx.jobs.perf.estimating.division import DividedTrace, HeldParameter
from parallelx.parallel.matmul import MatmulKernels
from parallelx.parallel.matmul.kernels import machine
from parallelx.utils.machine import measured_once, usable_cores

# Clipping reads a gradient twice and writes it once; AdamW reads four tensors and writes three.
_CLIP_PASSES, _UPDATE_PASSES = 3, 7


@dataclass(frozen=True)
class Rates:
    """In FLOP or bytes a second, and in seconds."""

    # What real matmuls reach, and what utilisation is a share of.
    flops: float
    peak_flops: float
    memory: float
    intra_node: float
    inter_node: float
    devices_per_node: int
    operator_seconds: float
    message_seconds: float
    # A GPU computes while the host starts the next operator, and while gradients and sharded weights travel.
    overlaps: bool


# These serve to put layouts in order where no hardware is given: one core of a server, and a data-centre GPU.
_NOMINAL = {
    "cpu": HardwareConfig(
        device="cpu",
        tflops=0.09,
        float32_tflops=0.09,
        memory_gb_per_s=15,
        intra_node_gb_per_s=2.5,
        inter_node_gb_per_s=1,
        devices_per_node=2**16,
        latency_us=100,
    ),
    "gpu": HardwareConfig(
        tflops=600, float32_tflops=60, memory_gb_per_s=2500, intra_node_gb_per_s=125, inter_node_gb_per_s=25
    ),
}


def rates_of(config: Config, device_type: str) -> Rates:
    if config.hardware.name == "measured":
        return _measured(config)
    hardware = config.hardware if config.hardware.is_described else _NOMINAL["cpu" if device_type == "cpu" else "gpu"]
    half, full, *bandwidths = (getattr(hardware, key) for key in hardware.RATES)
    if "16" in config.dtype:
        tflops = half
    elif config.tf32 and hardware.device == "cuda":
        tflops = half / 2
    else:
        tflops = full
    memory, intra_node, inter_node = (each * 1e9 * hardware.bandwidth_efficiency for each in bandwidths)
    flops = config.measure.peak_flops or tflops * 1e12 * hardware.product_efficiency
    peak = config.measure.peak_flops or tflops * 1e12
    seconds = hardware.operator_us / 1e6, hardware.latency_us / 1e6
    overlaps = hardware.device == "cuda"
    return Rates(flops, peak, memory, intra_node, inter_node, hardware.devices_per_node, *seconds, overlaps)


def devices_per_node(config: Config, device_type: str) -> int:
    """The devices in a node. Without `hardware`, that is this machine's GPUs, or eight if it has none."""
    if config.hardware.is_described:
        return config.hardware.devices_per_node
    if device_type == "cpu":
        return _NOMINAL["cpu"].devices_per_node
    return torch.get_device_module(device_type).device_count() or config.hardware.devices_per_node


def _measured(config: Config) -> Rates:
    """This machine's rates for a rank's share of the cores. A shared-memory all-reduce moves each byte five times."""
    cores = usable_cores()
    facts = [*machine(), cores, config.dtype, config.fastest_kernels, "rates"]
    # Chosen first, since the cache takes one measurement at a time.
    matrix = torch.ones(512, 768, dtype=getattr(torch, config.dtype))
    kernel = MatmulKernels(config.fastest_kernels).kernel_for(matrix, matrix.T)
    flops, memory, operator = measured_once(facts, lambda: _measure_a_core(kernel, matrix, cores))
    ranks = config.parallel.world_size
    share = max(1, cores // ranks) * min(1, cores / ranks)
    flops, memory = flops * share, memory * share
    peak, link = config.measure.peak_flops or flops, memory / 5
    return Rates(flops, peak, memory, link, link, 2**16, operator / min(1, share), 5 * operator, overlaps=False)


def _measure_a_core(kernel: Callable, matrix: torch.Tensor, cores: int) -> list[float]:
    """One core's FLOP/s and bytes a second while all cores are busy, and the seconds of a small operator."""

    def seconds(work: Callable[[], object], repeats: int, threads: int) -> float:
        def run(_: int) -> float:
            torch.set_num_threads(1)
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            return (time.perf_counter() - start) / repeats

        with ThreadPoolExecutor(threads) as pool:
            return statistics.median(max(pool.map(run, range(threads))) for _ in range(5))

    large, small = torch.ones(2**16, 2**10), torch.ones(1, 8)
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(10)))
    return [
        2 * matrix.numel() * len(matrix) / seconds(lambda: kernel(matrix, matrix.T), 10, cores),
        large.nbytes / seconds(large.sum, 3, cores),
        seconds(lambda: layers(small), 100, 1) / len(layers),
    ]


def step_seconds(
    config: Config, device_type: str, held: list[list[HeldParameter]], divisions: list[DividedTrace]
) -> float:
    """The estimated time of one step. `held` lists the parameters of each pipeline rank."""
    rates = rates_of(config, device_type)
    return sum(_Step(config, rates, held, division).seconds() for division in divisions)


@dataclass
class _Step:
    config: Config
    rates: Rates
    held: list[list[HeldParameter]]
    division: DividedTrace

    def seconds(self) -> float:
        run, division, layout = self.division.run, self.division, self.config.parallel
        if run.new_tokens:
            # Each token passes through all the stages before the next can start.
            return float(self._call(1).sum() + (run.new_tokens - 1) * self._call(1 / run.length).sum())
        stages = self._call(1)
        # The slowest rank sets the pace, and the others add the time that it takes to fill and drain the pipeline.
        filling = (stages.sum() - stages.max()) * layout.pipeline / layout.stages
        passes = division.parts * (division.microbatches * stages.max() + filling)
        return float(passes + (max(self._update(held, stages.max()) for held in self.held) if run.trains else 0))

    def _call(self, tokens: float) -> numpy.ndarray:
        """Each pipeline rank's time for one call on the share `tokens` of the traced tokens, with any backward."""
        division, trace, rates, layout = self.division, self.division.trace, self.rates, self.config.parallel
        trains, recomputes = division.run.trains, self.config.task.activation_checkpointing
        passes, collectives = 1.0, 1
        if trains:
            # A backward has two matmuls for each of the forward, or one beside frozen weights.
            trained = sum(each.nbytes for held in self.held for each in held if each.is_trained)
            backward = 1 + trained / sum(each.nbytes for held in self.held for each in held)
            forwards = 2 if recomputes else 1
            passes, collectives = forwards + backward, forwards + 1

        written = numpy.bincount(trace.tensors.born, division.sizes, trace.end) * tokens
        arithmetic = trace.flops * division.rows * tokens / rates.flops * division.work[:-1]
        reading = trace.weight_bytes / rates.memory * division.weight_share[:-1]
        # A matmul's output is written as it is computed. Any other operator reads about twice what it writes.
        device = self._together(arithmetic, reading) + numpy.where(trace.flops, 0, 3 * written / rates.memory)
        stage_of = division.rank_at[:-1]
        host = numpy.bincount(stage_of, minlength=layout.pipeline) * rates.operator_seconds
        seconds = self._together(numpy.bincount(stage_of, device, layout.pipeline), host) * passes
        for exchange in division.exchanges:
            size = exchange.nbytes * division.rows * tokens * (1 if exchange.gathers else 2)
            each = self._collective(size, exchange.ranks, exchange.axis)
            seconds += numpy.bincount(stage_of[exchange.time], each * collectives, layout.pipeline)
        for sender, _, size in division.cuts:
            sending = self._collective(2 * size * division.rows * tokens, 2, "pipeline")
            seconds[sender] += sending * (2 if trains else 1)
        if layout.zero < 2:
            return seconds
        # A training step gathers the weights once or twice, and reduces their gradients once.
        gathers = (layout.zero - 1) if trains else 1
        return self._together(seconds, numpy.array([self._sharded(held, gathers) for held in self.held]))

    def _together(self, first: numpy.ndarray, second: numpy.ndarray | float) -> numpy.ndarray:
        return numpy.maximum(first, second) if self.rates.overlaps else first + second

    def _sharded(self, held: list[HeldParameter], gathers: int) -> float:
        shards, trains = self.config.parallel.shards, self.division.run.trains
        held = [each for each in held if each.spread < shards]
        size = gathers * sum(each.gathered_bytes for each in held)
        collectives = gathers
        if trains:
            size += sum(each.nbytes for each in held if each.is_trained)
            collectives += 1
        messages = len({each.block for each in held}) * collectives
        # FSDP copies into a buffer and out of it, and both are fresh memory, which costs as much again.
        return self._collective(size, shards, "context", messages) + 8 * size / self.rates.memory

    def _update(self, held: list[HeldParameter], last_call: float) -> float:
        held = [each for each in held if each.is_trained]
        layout, size = self.config.parallel, sum(each.nbytes for each in held)
        clipped = size / (layout.shards if layout.zero >= 2 else 1)
        updated = size / (layout.shards if layout.zero else 1)
        seconds = (_CLIP_PASSES * clipped + _UPDATE_PASSES * updated) / self.rates.memory
        summing = self._collective(2 * clipped, layout.replicas, "replicas")
        if layout.zero < 2:
            for spread in {each.spread for each in held}:
                alike = sum(each.nbytes for each in held if each.spread == spread)
                if (ranks := layout.token_ranks // spread) > 1:
                    summing += self._collective(2 * alike, ranks, "context") + 4 * alike / self.rates.memory
                if layout.zero == 1:
                    # Each rank then broadcasts the weights that it updated.
                    seconds += self._collective(alike, ranks, "context")
        if self.rates.overlaps:
            # Gradients are summed during the last backward, which is two thirds of a call.
            summing = max(0, summing - last_call * 2 / 3)
        tied = sum(each.nbytes for each in held if each.is_tied_across_stages)
        return seconds + summing + self._collective(2 * tied, 2, "pipeline")

    def _collective(self, size: Any, ranks: int, axis: str, messages: int = 1) -> Any:
        """The time of a ring all-gather of `size` bytes, a number or an array. An all-reduce is two of those.

        The ranks are as far apart as neighbours on `axis` are.
        """
        layout, rates = self.config.parallel, self.rates
        deeper = MESH_ORDER[MESH_ORDER.index("context" if axis == "replicas" else axis) + 1 :]
        stride = math.prod(layout.sizes[name] for name in deeper) * (layout.shards if axis == "replicas" else 1)
        # The members on one node each bring their own link to the others.
        on_a_node = max(1, rates.devices_per_node // stride)
        link = rates.intra_node if ranks <= on_a_node else min(rates.intra_node, rates.inter_node * on_a_node)
        return (ranks - 1) * (messages * rates.message_seconds + size / ranks / link) * (size > 0)
