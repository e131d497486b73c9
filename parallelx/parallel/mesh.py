"""This rank's place in the layout: its device, and a group for each axis."""

import functools
import os
from datetime import timedelta
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from parallelx.config.axes import AXES, MESH_ORDER
from parallelx.config.schema import Layout
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Clock, Group, uses_nccl
from parallelx.parallel.comm.shared_memory import SharedMemory
from parallelx.utils.cores import usable_cores

_CPU = torch.device("cpu")


class Mesh:
    """The device mesh as one rank sees it: a `Group` for the world and for each axis.

    All ranks make it together, once the default process group exists. One rank alone needs none.
    Every group has the default one's timeout.
    """

    def __init__(self, layout: Layout, device: torch.device, *, shared_memory: bool = True) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if layout.world_size not in (1, ranks):
            raise UserError(f"The layout {layout.name} needs {layout.world_size} ranks, but {ranks} are running.")
        if trouble := layout.replicas_trouble:
            raise UserError(trouble)
        self.layout, self.device, self.clock = layout, device, Clock(device)
        self._shared_memory = shared_memory
        self._spin = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) <= usable_cores()
        self.world = self._group(dist.group.WORLD if layout.world_size > 1 else None, torch.arange(ranks)[None])
        self.groups = {name: self._axis(name) for name in MESH_ORDER}
        self.data, self.tensor, self.pipeline = (self.groups[name] for name in ("data", "tensor", "pipeline"))
        # The data ranks that hold one copy of the sharded weights between them, and which copy that is.
        self.shards = self.data
        if layout.replicas > 1:
            self.shards = self._group(
                self.fsdp_mesh.get_group("shards"), self._lines("data").reshape(-1, layout.shards)
            )
        self.replica = self.data.rank // layout.shards

    def row_share(self, rank: int) -> tuple[int, ...]:
        """Which rows a rank of the world sees: its place along the axes that divide rows."""
        places = numpy.unravel_index(rank, [self.layout.sizes[name] for name in MESH_ORDER])
        return tuple(int(places[MESH_ORDER.index(axis.name)]) for axis in AXES if axis.divides == "rows")

    @property
    def transport(self) -> str | None:
        """What carries the traffic between the ranks; None for one rank."""
        used = {group.transport for group in (*self.groups.values(), self.shards) if group.size > 1}
        # Shared memory serves collectives within a group of ours, and no messages between stages.
        if used and not self.world.uses_nccl and (self.pipeline.size > 1 or self.layout.replicas > 1):
            used.add("gloo")
        return " and ".join(sorted(used)) or None

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        """torch's `DeviceMesh`, with only the axes that have more than one rank."""
        sizes = {name: size for name in MESH_ORDER if (size := self.layout.sizes[name]) > 1}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    @functools.cached_property
    def fsdp_mesh(self) -> DeviceMesh:
        """The data axis, divided into replicas of neighbouring shards if the layout has several."""
        layout = self.layout
        if layout.replicas == 1:
            return self.device_mesh["data"]
        grids = self._lines("data").reshape(-1, layout.replicas, layout.shards)
        groups = [_own_group(lines.flatten(0, 1)) for lines in (grids.mT, grids)]
        own = next(grid for grid in grids if self.world.rank in grid)
        return DeviceMesh.from_group(groups, self.device.type, own, mesh_dim_names=("replicas", "shards"))

    def _lines(self, axis: str) -> torch.Tensor:
        """The ranks of each group along an axis, a row for each group."""
        ranks = torch.arange(self.layout.world_size).view([self.layout.sizes[name] for name in MESH_ORDER])
        return ranks.movedim(MESH_ORDER.index(axis), -1).reshape(-1, self.layout.sizes[axis])

    def _axis(self, axis: str) -> Group:
        size = self.layout.sizes[axis]
        if size == self.world.size:
            return self.world
        process_group = self.device_mesh.get_group(axis) if size > 1 else None
        if process_group:
            process_group.set_timeout(_timeout())
        return self._group(process_group, self._lines(axis))

    def _group(self, process_group: dist.ProcessGroup | None, lines: torch.Tensor) -> Group:
        """`lines` are the ranks of this group and of all like it, which make theirs at the same time."""
        if process_group is None:
            return Group(None, self.device, self.clock, host=Group(None, _CPU, self.clock))
        if not uses_nccl(process_group, self.device):
            return self._host_group(process_group)
        return Group(process_group, self.device, self.clock, host=self._host_group(_own_group(lines, "gloo")))

    def _host_group(self, process_group: dist.ProcessGroup) -> Group:
        seconds = _timeout().total_seconds()
        shared = SharedMemory.connect(process_group, seconds, spin=self._spin) if self._shared_memory else None
        return Group(process_group, _CPU, self.clock, shared)


def _own_group(lines: torch.Tensor, backend: str | None = None) -> dist.ProcessGroup:
    """Make a process group of each row's ranks, and return this rank's."""
    return dist.new_subgroups_by_enumeration(lines.tolist(), timeout=_timeout(), backend=backend)[0]


def _timeout() -> timedelta:
    world: Any = dist.group.WORLD
    return world._get_backend(world._device_types[0]).options._timeout
