"""The memory that a job's ranks have, and whether a prediction fits in it."""

import math
from dataclasses import dataclass

import psutil
import torch

from parallelx.config.schema import Config
from parallelx.measure.memory import free_bytes
from parallelx.result import PredictedMemory
from parallelx.utils import gpu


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

    def needed(self, prediction: list[PredictedMemory]) -> float:
        """The bytes needed on one device or machine. Forked ranks share most of what a process starts with."""
        ranks = sum(group.ranks for group in prediction)
        if self.count is None or ranks <= self.count:
            return max(group.peak_bytes for group in prediction)
        total = sum(group.ranks * (group.peak_bytes - group.process_bytes) for group in prediction)
        return total / ranks * math.ceil(ranks / self.count)
