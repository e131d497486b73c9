"""Gives each rank its device, and joins the ranks in torch's default process group."""

import atexit
import collections
import functools
import itertools
import json
import os
import time
import warnings
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from parallelx.config.schema import Layout
from parallelx.errors import UserError
from parallelx.utils import gpu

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
        raise UserError(f"device={wanted!r} is no device. Choose 'auto', 'cpu', 'cuda' or 'cuda:N'.") from None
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
    uuids = [str(module.get_device_properties(index).uuid) for index in range(module.device_count())]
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
