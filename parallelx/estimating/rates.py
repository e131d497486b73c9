"""What one rank's device and links achieve: from `hardware`, from a measurement of this machine, or nominal."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from parallelx.config.schema import Config, HardwareConfig
from parallelx.products import Products
from parallelx.products.choice import machine
from parallelx.utils.cores import usable_cores
from parallelx.utils.machine_cache import measured_once


@dataclass(frozen=True)
class Rates:
    """In FLOP or bytes a second, and in seconds."""

    flops: float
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
    seconds = hardware.operator_us / 1e6, hardware.latency_us / 1e6
    return Rates(flops, memory, intra_node, inter_node, hardware.devices_per_node, *seconds, hardware.device == "cuda")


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
    kernel = Products(config.fastest_kernels).kernel_for(matrix, matrix.T)
    flops, memory, operator = measured_once(facts, lambda: _measure_a_core(kernel, matrix, cores))
    ranks = config.parallel.world_size
    share = max(1, cores // ranks) * min(1, cores / ranks)
    flops, memory = flops * share, memory * share
    return Rates(flops, memory, memory / 5, memory / 5, 2**16, operator / min(1, share), 5 * operator, overlaps=False)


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
