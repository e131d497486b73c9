"""One adapter for each way to split a model. Each gives whole weights and gradients, a parameter at a time."""

import sys
from typing import Any

from torch import nn

from parallelx.check.watch.engines.base import EngineAdapter, around, is_a
from parallelx.check.watch.engines.deepspeed import DeepSpeed
from parallelx.check.watch.engines.fsdp1 import FSDP1, Fsdp1
from parallelx.check.watch.engines.torch import Parallelized, Torch
from parallelx.check.watch.imports import version_of
from parallelx.errors import Unsupported


def engine_of(model: nn.Module, wrappers: list[Any]) -> EngineAdapter:
    """The adapter for the engine that runs `model`.

    `wrappers` are the objects that engines have made in this process, around any model.
    """
    _refuse_split_sequences()
    if getattr(model, "_is_replica", False):
        raise Unsupported("nn.DataParallel cannot be watched. Launch one process for each device, as torchrun does.")
    if found := around(model, wrappers, "ParallelModel"):
        return Parallelized(found[0])
    if found := around(model, wrappers, "DeepSpeedEngine"):
        return DeepSpeed(found[0])
    if found := around(model, wrappers, FSDP1):
        return Fsdp1(found[-1])
    if any(is_a(each, FSDP1) for each in model.modules()):
        return Fsdp1(model)
    return Torch(model, wrappers)


def _refuse_split_sequences() -> None:
    """Refuse context parallelism, under which a call on part of each sequence would be taken for a whole one."""
    config = None
    # accelerate has had this module, and context parallelism, since 1.10.
    if "accelerate.parallelism_config" in sys.modules:
        state = sys.modules["accelerate.state"].AcceleratorState
        config = state().parallelism_config if state._shared_state else None
    home = "_context_parallel._attention" if version_of("torch") >= (2, 10) else "_attention"
    ring = sys.modules.get(f"torch.distributed.tensor.experimental.{home}")
    if (config and config.non_data_parallel_size > config.tp_size) or (ring and ring._replaced_functions):
        raise Unsupported(
            "The script divides each sequence among ranks (context parallelism), which cannot be watched."
        )
