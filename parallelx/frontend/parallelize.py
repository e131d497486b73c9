"""Splits a model inside a user's own torchrun script."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parallelx.config.schema import Layout
from parallelx.errors import UserError
from parallelx.frontend.model import GuardedModel
from parallelx.parallel.mesh import Mesh, start_process_group
from parallelx.planning.planner import make_plan

_AXES = {"dp": "data", "fsdp": "data", "tp": "tensor", "pp": "pipeline"}


def parallelize(
    model: nn.Module,
    layout: Layout | Mapping[str, Any] | str,
    example_inputs: Mapping[str, Any],
    *,
    device: str = "auto",
    activation_checkpointing: bool = False,
) -> GuardedModel:
    """Split a transformers model in place. Every rank calls this with the same arguments.

    `layout` is a Layout, its fields, or a name such as "dp2_tp2". `example_inputs` are keyword arguments of the
    model that take the paths that later inputs will. Every rank gets rank 0's weights. Build the optimizer
    afterwards, from the returned model's parameters.
    """
    layout = _layout(layout)
    if layout.zero == 1:
        raise UserError("ZeRO 1 is a kind of optimizer: use zero=0 with torch's ZeroRedundancyOptimizer.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("The model has no weights yet. Load it on the CPU first.")
    mesh = Mesh(layout, _join_ranks(layout, device))
    example = {name: value.cpu() for name, value in example_inputs.items() if isinstance(value, torch.Tensor)}
    plan = make_plan(model, layout, example)
    _copy_from_first_rank(model, mesh)
    parallel = GuardedModel(model, plan, mesh, example, activation_checkpointing=activation_checkpointing)
    parallel.seed_dropout(int(mesh.world.broadcast(torch.randint(2**31, (1,)), 0)))
    return parallel


def _layout(given: Layout | Mapping[str, Any] | str) -> Layout:
    if not isinstance(given, str):
        return Layout.model_validate(given)
    parts = [re.fullmatch(r"(dp|fsdp|tp|pp)(\d+)", part) for part in given.split("_") if given != "single"]
    if not all(parts):
        raise UserError(f"{given!r} is not a layout. Join axes as in 'dp2_tp2_pp2', or pass a parallelx.Layout.")
    return Layout(**{_AXES[part[1]]: int(part[2]) for part in parts if part}, zero=3 * ("fsdp" in given))  # type: ignore[arg-type]


def _join_ranks(layout: Layout, device: str) -> torch.device:
    device_type = ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
    if not dist.is_initialized() and "RANK" not in os.environ:
        if layout.world_size > 1:
            raise UserError(
                f"The layout needs {layout.world_size} ranks: run torchrun --nproc-per-node={layout.world_size}."
            )
        return torch.device(device_type)
    local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return start_process_group(device_type, local_rank=local_rank, local_ranks=local_ranks)


def _copy_from_first_rank(model: nn.Module, mesh: Mesh) -> None:
    """A head that the checkpoint lacks was drawn at random, and differently on each rank."""
    for tensor in model.state_dict().values():
        first = mesh.world.broadcast(tensor.clone(memory_format=torch.contiguous_format), 0)
        if not torch.equal(first, tensor):
            tensor.copy_(first)
