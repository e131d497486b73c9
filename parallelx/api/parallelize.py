"""Splits a model inside a user's own torchrun script."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from parallelx.api.guards.model_guard import is_split
from parallelx.api.guards.shard_guard import guards_lifted
from parallelx.api.model import GuardedModel, as_user_errors
from parallelx.api.sources import check_options, opened
from parallelx.config.schema import Layout
from parallelx.errors import UserError
from parallelx.parallel.comm.recovery import enrol, failing_together
from parallelx.parallel.mesh import Mesh, join_ranks
from parallelx.planning.planner import make_plan
from parallelx.utils.vector_math import settle_kernels


def parallelize(
    model: nn.Module | str | os.PathLike,
    layout: Layout | Mapping[str, Any] | str,
    example_inputs: Mapping[str, Any],
    *,
    batches: Literal["global", "local"] = "global",
    device: torch.device | str = "auto",
    activation_checkpointing: bool = False,
    fastest_kernels: bool = True,
    **loading: Any,
) -> GuardedModel:
    """Split a transformers or PEFT model in place, or load one split. Every rank calls this.

    A model with weights gets rank 0's. From a hub id or a folder each rank reads only its shards, and `loading` is
    `model_class`, `allow_pickle` and, as for `from_pretrained`, `dtype`, `revision`, `trust_remote_code`,
    `attn_implementation` and keys of the config. A meta model takes `weights`: a hub id, a folder or "random".

    `layout` is a Layout, its fields, or a name such as "dp2_tp2". `example_inputs` are keyword arguments of the
    model that take the paths that later inputs will. With `batches="global"` every rank is given the whole batch;
    with "local", each data rank is given its own rows. With `fastest_kernels`, CPU ranks measure which kernel to
    multiply matrices with.
    """
    layout = Layout.of(layout)
    if batches not in ("global", "local"):
        raise UserError(f"batches={batches!r} is not allowed. Choose 'global' or 'local'.")
    if not isinstance(example_inputs, Mapping):
        kind = type(example_inputs).__name__
        raise UserError(f"example_inputs is a dict of the model's keyword arguments, not a {kind}.")
    if layout.zero == 1:
        raise UserError(
            "parallelize does not take zero=1, as ZeRO 1 shards only the optimizer: use zero=0 with torch's "
            "ZeroRedundancyOptimizer."
        )
    if isinstance(model, GuardedModel) or (isinstance(model, nn.Module) and is_split(model)):
        raise UserError("The model is split already. To change its layout, save it and split a fresh copy.")
    check_options(model, loading)
    settle_kernels()
    mesh = Mesh(layout, join_ranks(layout, device), fastest_kernels=fastest_kernels)
    enrol(mesh.all_groups)
    with guards_lifted(), failing_together(mesh.world), as_user_errors():
        example = _common_example(example_inputs, mesh)
        with opened(model, loading, mesh) as (module, weights):
            plan = make_plan(module, layout, example)
            return GuardedModel(
                module, plan, mesh, weights, example, batches=batches, activation_checkpointing=activation_checkpointing
            )


def _common_example(given: Mapping[str, Any], mesh: Mesh) -> dict[str, torch.Tensor]:
    """One example for all ranks, that with the most inputs. Planning each from its own could give different plans."""
    example = {name: v.detach().cpu() for name, v in given.items() if isinstance(v, torch.Tensor) and v.ndim}
    sizes = mesh.world.gather_objects(sum(value.numel() > 0 for value in example.values()))
    if not max(sizes):
        raise UserError("example_inputs has no tensor with rows. Pass the keyword arguments of one call of the model.")
    source = sizes.index(max(sizes))
    return mesh.world.gather_objects(example if mesh.world.rank == source else None)[source]
