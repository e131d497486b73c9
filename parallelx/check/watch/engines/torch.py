"""Plain tensors and DTensors: one process, DDP, FSDP2, tensor parallelism, and any mix of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.record import Position, Setup
from parallelx.check.watch.engines.base import EngineAdapter, Held, Slot, around, by_tensor, is_a, own_rank, slots_of
from parallelx.check.watch.imports import lacks
from parallelx.errors import Unsupported


class Torch(EngineAdapter):
    def __init__(self, model: nn.Module, wrappers: list[Any]) -> None:
        self._model = model
        own = set(model.modules())
        # A module shows FSDP's unsharded copy for as long as that is gathered. The optimizer has the shard.
        self._sharded: dict[Slot, Any] = {}
        groups = []
        for group in (each for each in wrappers if is_a(each, "FSDPParamGroup")):
            for parameter in (each for each in group.fsdp_params if each._module_info.module in own):
                info = parameter._module_info
                slots = [
                    (info.module, info.param_name),
                    *zip(info.shared_modules, info.shared_param_names, strict=True),
                ]
                self._sharded |= dict.fromkeys(slots, parameter)
                groups.append(group)
        if not groups and any(_holds_fsdp_shards(module) for module in own):
            raise Unsupported(lacks("torch", "FSDPParamGroup behind `fully_shard`"))
        peers = self._tensor_ranks(groups)
        has_ddp = bool(around(model, wrappers, "DistributedDataParallel"))
        engines = {"FSDP2": bool(groups), "DDP": has_ddp, "DTensor": len(peers) > 1}
        reduce_dtypes = filter(None, (parameter.mp_policy.reduce_dtype for parameter in self._sharded.values()))
        self.setup = Setup(
            "+".join(name for name, is_used in engines.items() if is_used) or "torch",
            Position(peers[0], peers.index(own_rank())),
            {"tensor": len(peers), "zero": 3 if groups else 0},
            divisor=groups[0].gradient_divide_factor if groups else None,
            is_manual=not groups and not has_ddp,
            reduce_dtype=min(reduce_dtypes, key=lambda dtype: dtype.itemsize, default=None),
        )

    def parameters(self) -> list[Held]:
        return [Held.of(tensor, slots, self._dtype(slots[0], tensor)) for tensor, slots in self._tensors()]

    def _tensors(self) -> list[tuple[Any, list[Slot]]]:
        sharded = self._sharded
        return by_tensor(
            (slot, sharded[slot].sharded_param if slot in sharded else each) for slot, each in slots_of(self._model)
        )

    def _dtype(self, slot: Slot, tensor: torch.Tensor) -> torch.dtype | None:
        return self._sharded[slot].param_dtype if slot in self._sharded and tensor.is_floating_point() else None

    def _tensor_ranks(self, groups: list[Any]) -> list[int]:
        """The ranks among which weights are cut by something other than FSDP. They run the same rows."""
        meshes = {group.mesh_info.mesh for group in groups}
        of_fsdp = {_ranks(mesh, dim) for mesh in meshes for dim in range(mesh.ndim)}
        experts = {module for name, module in self._model.named_modules() if "expert" in name}
        found: dict[bool, set[tuple[int, ...]]] = {False: set(), True: set()}
        for tensor, slots in self._tensors():
            if not isinstance(tensor, DTensor):
                continue
            for dim, placement in enumerate(tensor.placements):
                if not placement.is_replicate() and tensor.device_mesh.size(dim) > 1:
                    found[slots[0][0] in experts] |= {_ranks(tensor.device_mesh, dim)} - of_fsdp
        if len(found[False]) > 1 or not found[True] <= found[False]:
            raise Unsupported("The weights are cut along an axis other than the data and tensor axes, as experts are.")
        return list(next(iter(found[False]), [own_rank()]))


def _holds_fsdp_shards(module: nn.Module) -> bool:
    return is_a(module, "FSDPModule") and any(isinstance(each, DTensor) for each in module.parameters())


def _ranks(mesh: Any, dim: int) -> tuple[int, ...]:
    return tuple(sorted(dist.get_process_group_ranks(mesh.get_group(dim))))
