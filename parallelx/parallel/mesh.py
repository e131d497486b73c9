"""This rank's place in the layout: its device, and a group for each axis."""

import atexit
import collections
import functools
import itertools
import json
import math
import os
import time
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from parallelx.config.layout import AXES, MESH_ORDER
from parallelx.config.schema import Layout
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Clock, Group, uses_nccl
from parallelx.parallel.comm.shared_memory import SharedMemory
from parallelx.parallel.matmul import MatmulKernels
from parallelx.utils import gpu
from parallelx.utils.machine import usable_cores

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Copies:
    """The ranks that run some weights on different tokens, and so average their gradients."""

    group: Group
    # Those of them that hold one copy between them, where ZeRO shards it.
    shards: Group
    # What FSDP is given, or None if these weights are not sharded.
    fsdp_mesh: DeviceMesh | None
    # Those that hold the same shard, where several copies are sharded.
    replicas: Group | None = None

    @property
    def replica(self) -> int:
        return self.group.rank // self.shards.size


class Mesh:
    """The device mesh as one rank sees it: a `Group` for the world and for each axis.

    All ranks make it together, once the default process group exists. One rank alone needs none.
    Every group has the default one's timeout.
    """

    def __init__(
        self, layout: Layout, device: torch.device, *, shared_memory: bool = True, fastest_kernels: bool = False
    ) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if layout.world_size not in (1, ranks):
            raise UserError(f"The layout {layout.name} needs {layout.world_size} ranks, but {ranks} are running.")
        if layout.conflict:
            raise UserError(layout.conflict)
        self.layout, self.device, self.clock = layout, device, Clock(device)
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        # Each host chooses for itself, and tensor ranks must round alike.
        self.matmul = MatmulKernels(fastest_kernels and device.type == "cpu" and local_ranks % layout.tensor == 0)
        self._shared_memory = shared_memory
        self._spin = local_ranks <= usable_cores()
        self.world = self._group(dist.group.WORLD if layout.world_size > 1 else None, torch.arange(ranks)[None])
        self._made = {str([list(range(layout.world_size))]): self.world}
        self.groups = {name: self._along(self._lines(name)) for name in MESH_ORDER}
        self.data, self.tensor, self.pipeline = (self.groups[name] for name in ("data", "tensor", "pipeline"))
        self.context = self.groups["context"]
        tokens = self._lines("data", "context")
        self.expert = self.groups["expert"] = self._along(tokens.reshape(-1, layout.expert))
        self.copies = self._copies(tokens)
        # Of the data and context ranks, those at one place along the expert axis have the same experts.
        self.expert_copies = self._copies(tokens.unflatten(1, (-1, layout.expert)).mT.flatten(0, 1))
        self.shards = self.copies.shards
        # One group may serve several axes, and gets the name of the last.
        named = {"expert_copies": self.expert_copies.group, "copies": self.copies.group, "shards": self.shards}
        named |= {axis: self.groups[axis] for axis in ("expert", *MESH_ORDER)}
        for name, group in named.items():
            group.name = group.host.name = name

    def row_share(self, rank: int) -> tuple[int, ...]:
        """Which rows a rank of the world sees: its place along the axes that divide rows."""
        places = numpy.unravel_index(rank, [self.layout.sizes[name] for name in MESH_ORDER])
        return tuple(int(places[MESH_ORDER.index(axis.name)]) for axis in AXES if axis.divides == "rows")

    @property
    def all_groups(self) -> list[Group]:
        return list(self._made.values())

    @property
    def transport(self) -> str | None:
        """What carries the traffic between the ranks; None for one rank."""
        used = {group.transport for group in (*self.groups.values(), self.copies.group, self.shards) if group.size > 1}
        # Shared memory serves collectives within a group of ours, and no messages between stages.
        if used and not self.world.uses_nccl and (self.pipeline.size > 1 or self.layout.replicas > 1):
            used.add("gloo")
        return " and ".join(sorted(used)) or None

    def _copies(self, lines: torch.Tensor) -> Copies:
        """This rank's `Copies` among `lines`. Each line is cut into the layout's replicas, each of adjacent ranks."""
        grids = lines.unflatten(1, (self.layout.replicas, -1))
        group, shards = self._along(lines), self._along(grids.flatten(0, 1))
        if shards.size == 1 or not self.layout.shards_weights:
            return Copies(group, shards, None)
        own = next(grid for grid in grids if self.world.rank in grid)
        replicas = self._along(grids.mT.flatten(0, 1))
        groups: Any = [replicas.process_group, shards.process_group]
        if self.layout.replicas == 1:
            return Copies(group, shards, DeviceMesh.from_group(groups[1], self.device.type, mesh_dim_names=("shards",)))
        fsdp_mesh = DeviceMesh.from_group(groups, self.device.type, own, mesh_dim_names=("replicas", "shards"))
        return Copies(group, shards, fsdp_mesh, replicas)

    def _lines(self, *axes: str) -> torch.Tensor:
        """The ranks of each group along the axes, a row for each group."""
        ranks = torch.arange(self.layout.world_size).view([self.layout.sizes[name] for name in MESH_ORDER])
        moved = ranks.movedim([MESH_ORDER.index(axis) for axis in axes], list(range(-len(axes), 0)))
        return moved.reshape(-1, math.prod(self.layout.sizes[axis] for axis in axes))

    def _along(self, lines: torch.Tensor) -> Group:
        """This rank's group among `lines`. Groups of the same ranks are made once."""
        if (key := str(lines.tolist())) not in self._made:
            self._made[key] = self._group(_own_group(lines) if lines.shape[1] > 1 else None, lines)
        return self._made[key]

    def _group(self, process_group: dist.ProcessGroup | None, lines: torch.Tensor) -> Group:
        """Wrap a process group. `lines` has its ranks and those of all like groups, which are made at the same time."""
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


# A job is stopped when no rank makes progress. Until then one may wait for another for any time, as for a save.
JOB_TIMEOUT = timedelta(days=30)
_ROUNDS = itertools.count()


class Visible(NamedTuple):
    """The GPUs that one rank sees, by their UUIDs; the index of its current one; and whether it asked for that one."""

    uuids: tuple[str, ...]
    current: int
    is_chosen: bool = False


def start_process_group(device_type: str, *, init_method: str, rank: int, world_size: int) -> torch.device:
    """Join the other ranks of a job. Returns this rank's device."""
    # For the groups that an engine makes. torch would give those 10 minutes under NCCL.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = JOB_TIMEOUT
    store, _, _ = next(dist.rendezvous(init_method, rank, world_size, timeout=JOB_TIMEOUT))
    return _start(torch.device(device_type), store, rank, world_size, JOB_TIMEOUT)


def join_ranks(layout: Layout, wanted: torch.device | str) -> torch.device:
    """Join the other ranks of a user's script, unless it has done that itself. Returns this rank's device."""
    device = _resolved(wanted)
    _pause_at_exit()
    if dist.is_initialized():
        world = dist.group.WORLD
        assert world is not None
        store = dist.distributed_c10d._get_process_group_store(world)
        device, is_own = _take_device(device, store, world.rank(), world.size())
        if is_own and world.size() > 1 and "nccl" not in dist.get_backend_config():
            message = "Each rank has a GPU, but the process group has no NCCL, so all traffic goes through the host."
            warnings.warn(f'{message} Call init_process_group("nccl").', stacklevel=3)
        return device
    if "RANK" in os.environ:
        store, rank, size = next(dist.rendezvous("env://"))
        return _start(device, store, rank, size)
    if layout.world_size > 1:
        raise UserError(
            f"The layout needs {layout.world_size} ranks: run torchrun --nproc-per-node={layout.world_size}, or call "
            "torch.distributed.init_process_group first."
        )
    return _take_device(device, dist.HashStore(), 0, 1)[0]


def assign_gpus(ranks: list[Visible]) -> list[int]:
    """The index of each rank's GPU. UUIDs tell which ranks share a machine, whatever started them.

    Ranks that see the same GPUs take them in turn, unless each has made another one its current GPU already.
    """
    peers = collections.defaultdict(list)
    for rank, visible in enumerate(ranks):
        peers[visible.uuids].append(rank)
    indices = [visible.current for visible in ranks]
    for uuids, members in peers.items():
        if len({indices[rank] for rank in members}) < len(members):
            for turn, rank in enumerate(members):
                if not ranks[rank].is_chosen:
                    indices[rank] = turn % len(uuids)
    return indices


@functools.cache
def _pause_at_exit() -> None:
    """Give gloo's threads time to free the last collective's tensors. Once Python is shutting down, that aborts."""
    atexit.register(time.sleep, 0.1)


def _resolved(wanted: torch.device | str) -> torch.device:
    try:
        device = None if wanted == "auto" else torch.device(wanted)
    except RuntimeError:
        raise UserError(f"device={wanted!r} is not a device. Choose 'auto', 'cpu', 'cuda' or 'cuda:N'.") from None
    if device and not gpu.is_gpu(device):
        return torch.device("cpu")
    kind = gpu.gpu_type()
    if device is None and kind is None:
        if why := gpu.why_unusable():
            warnings.warn(f"The model runs on the CPU. {why}", stacklevel=4)
        return torch.device("cpu")
    if kind is None or (device and device.type not in ("cuda", kind)):
        why = gpu.why_unusable() or f"torch {torch.__version__} finds no such GPU. Pass device='auto' or 'cpu'."
        raise UserError(f"device={str(wanted)!r} cannot be used. {why}")
    return torch.device(kind, device.index) if device and device.index is not None else torch.device(kind)


def _start(
    device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta | None = None
) -> torch.device:
    """Start the default process group. NCCL refuses two ranks on one GPU, so those use gloo."""
    device, is_own = _take_device(device, store, rank, size)
    dist.init_process_group(
        gpu.collectives_backend(device.type) if is_own else "gloo",
        store=dist.PrefixStore("default_pg", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=device if is_own else None,
    )
    return device


def _take_device(device: torch.device, store: dist.Store, rank: int, size: int) -> tuple[torch.device, bool]:
    """Make this rank's GPU the current one. Returns it, and whether every rank has one of its own."""
    if not gpu.is_gpu(device):
        return device, False
    module = torch.get_device_module(device)
    uuids = gpu.visible_uuids(device.type)
    if device.index is not None and device.index >= len(uuids):
        raise UserError(f"There is no {device}: rank {rank} sees {len(uuids)} GPUs, numbered from 0.")
    own = (uuids, module.current_device(), False) if device.index is None else (uuids, device.index, True)
    # torchrun keeps its store when it restarts the ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"parallelx/gpus/{attempt}/{next(_ROUNDS)}", store)
    store.set(str(rank), json.dumps(own))
    ranks = [Visible(tuple(seen), *rest) for seen, *rest in (json.loads(store.get(str(each))) for each in range(size))]
    indices = assign_gpus(ranks)
    module.set_device(indices[rank])
    taken = {visible.uuids[index] for visible, index in zip(ranks, indices, strict=True)}
    return torch.device(device.type, indices[rank]), len(taken) == size
