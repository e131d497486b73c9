"""This rank's place in the layout: its device, and a group for each axis."""

import functools
import os

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from parallelx.config.axes import AXES, MESH_ORDER
from parallelx.config.schema import Layout
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Clock, Group
from parallelx.parallel.comm.shared_memory import SharedMemory
from parallelx.utils.cores import usable_cores


class Mesh:
    """The device mesh as one rank sees it: a `Group` for the world and for each axis.

    All ranks make it together, once the default process group exists. One rank alone needs none.
    """

    def __init__(self, layout: Layout, device: torch.device, *, shared_memory: bool = True) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if layout.world_size not in (1, ranks):
            raise UserError(f"The layout {layout.name} needs {layout.world_size} ranks, but {ranks} are running.")
        self.layout, self.device, self.clock = layout, device, Clock(device)
        self._shared_memory = shared_memory
        self._spin = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) <= usable_cores()
        self.world = self._group(dist.group.WORLD if layout.world_size > 1 else None)
        self.groups = {name: self._axis(name) for name in MESH_ORDER}
        self.data, self.tensor, self.pipeline = (self.groups[name] for name in ("data", "tensor", "pipeline"))

    def row_share(self, rank: int) -> tuple[int, ...]:
        """Which rows a rank of the world sees: its place along the axes that divide rows."""
        places = numpy.unravel_index(rank, [self.layout.sizes[name] for name in MESH_ORDER])
        return tuple(int(places[MESH_ORDER.index(axis.name)]) for axis in AXES if axis.divides == "rows")

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        """torch's `DeviceMesh`, with only the axes that have more than one rank."""
        sizes = {name: size for name in MESH_ORDER if (size := self.layout.sizes[name]) > 1}
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    def _axis(self, axis: str) -> Group:
        size = self.layout.sizes[axis]
        if size == self.world.size:
            return self.world
        return self._group(self.device_mesh.get_group(axis) if size > 1 else None)

    def _group(self, process_group: dist.ProcessGroup | None) -> Group:
        group = Group(process_group, self.device, self.clock)
        if process_group is None or group.uses_nccl or not self._shared_memory:
            return group
        return Group(process_group, self.device, self.clock, SharedMemory.connect(process_group, spin=self._spin))
