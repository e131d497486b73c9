"""Lets a rank load a state dict only if that holds its own shards. Saved on rank 0 and loaded on all, it would not."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from parallelx.errors import UserError
from parallelx.frontend.shard_guard import guards_lifted
from parallelx.parallel.comm.attendance import wait_for_all
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.recovery import can_recover, failing_together
from parallelx.parallel.model import ParallelModel
from parallelx.utils.trees import tensors

# The key under which an optimizer's state dict says which part of the model it is for.
STAMP = "parallelx_shard"
_FIX = "Use parallelx.save_checkpoint and load_checkpoint, or let each rank save and load a file of its own."


def stamp_of(model: ParallelModel) -> str | None:
    """Words for the part of the model that this rank holds, if torch would take it for the whole."""
    mesh = model.mesh
    groups = {"tensor": mesh.tensor, "pipeline": mesh.pipeline, "expert": mesh.expert}
    places = [f"{axis} rank {group.rank} of {group.size}" for axis, group in groups.items() if group.size > 1]
    return ", ".join(places) if model.plan.divides_weights else None


def check_shards(state: dict[str, Any], stamp: str | None) -> None:
    """Refuse a state that is for another part of the model than the one with this `stamp`, or another FSDP rank's."""
    if (found := state.get(STAMP)) != stamp:
        raise UserError(f"This state is that of {found or 'a whole model'}, not of {stamp or 'a whole model'}. {_FIX}")
    # A DTensor that another rank has pickled still has that rank's values, and its place in the mesh.
    for value in tensors(state):
        if isinstance(value, DTensor):
            mesh, place = value.device_mesh, value.device_mesh.get_coordinate() or ()
            own = (mesh.mesh == dist.get_rank()).nonzero().flatten().tolist()
            dims = [dim for dim, placement in enumerate(value.placements) if placement.is_shard()]
            if own and any(place[dim] != own[dim] for dim in dims):
                raise UserError(f"This state dict has the shards of another rank. {_FIX}")


@contextlib.contextmanager
def loading_shards(world: Group) -> Iterator[None]:
    """All ranks load together, so that a refusal reaches the one that saved the state, too."""
    if not can_recover():
        wait_for_all(world, f"Every rank must call load_state_dict, as each holds a part of the model. {_FIX}")
    with guards_lifted(), failing_together(world):
        yield
