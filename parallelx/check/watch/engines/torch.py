"""Plain tensors and DTensors: one process, DDP, FSDP2, tensor parallelism, and any mix of them."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.pickled_module import Slot
from parallelx.check.record import Setup
from parallelx.check.watch.engines.base import EngineAdapter, Held, around, is_a, parameters_in
from parallelx.check.watch.imports import lacks, version_of
from parallelx.errors import Unsupported
from parallelx.models.structure import owner
from parallelx.utils.hooks import Watched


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
                shared = zip(info.shared_modules, info.shared_param_names, strict=True)
                self._sharded |= dict.fromkeys([(info.module, info.param_name), *shared], parameter)
                groups.append(group)
        if not groups and any(_holds_fsdp_shards(module) for module in own):
            raise Unsupported(lacks("torch", "FSDPParamGroup behind `fully_shard`"))
        peers = self._tensor_ranks(groups)
        has_ddp = bool(around(model, wrappers, "DistributedDataParallel"))
        engines = {"FSDP2": bool(groups), "DDP": has_ddp, "DTensor": bool(peers)}
        reduce_dtypes = filter(None, (parameter.mp_policy.reduce_dtype for parameter in self._sharded.values()))
        self.setup = Setup(
            "+".join(name for name, is_used in engines.items() if is_used) or "torch",
            {"tensor": len(peers) or 1, "zero": 3 if groups else 0},
            group=peers[0] if peers else None,
            tensor_rank=peers.index(dist.get_rank()) if peers else 0,
            divisor=_divisor(groups[0]) if groups else None,
            is_manual=not groups and not has_ddp,
            reduce_dtype=min(reduce_dtypes, key=lambda dtype: dtype.itemsize, default=None),
        )

    def parameters(self) -> list[Held]:
        return [Held.of(tensor, slots, self._dtype(slots[0], tensor)) for tensor, slots in self._tensors()]

    def _tensors(self) -> list[tuple[Any, list[Slot]]]:
        return parameters_in(self._model, {slot: each.sharded_param for slot, each in self._sharded.items()})

    def _dtype(self, slot: Slot, tensor: torch.Tensor) -> torch.dtype | None:
        return self._sharded[slot].param_dtype if slot in self._sharded and tensor.is_floating_point() else None

    def _tensor_ranks(self, groups: list[Any]) -> tuple[int, ...]:
        """The ranks among which weights are cut by something other than FSDP, if any are. They run the same rows."""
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
            raise Unsupported("The weights are sharded along an axis other than data and tensor, as experts are.")
        return next(iter(found[False]), ())


def _divisor(group: Any) -> float | None:
    """What the script has told FSDP2 to divide the summed gradients by."""
    if version_of("torch") >= (2, 8):
        return group.gradient_divide_factor
    operation = group.reduce_scatter_reduce_op
    # It multiplies by the factor's inverse before it sums.
    return None if operation is None else 1 / float(operation.__getstate__()[1])


def _holds_fsdp_shards(module: nn.Module) -> bool:
    return is_a(module, "FSDPModule") and any(isinstance(each, DTensor) for each in module.parameters())


def _ranks(mesh: Any, dim: int) -> tuple[int, ...]:
    return tuple(sorted(dist.get_process_group_ranks(mesh.get_group(dim))))


class Parallelized(EngineAdapter):
    runs_backward = True

    def __init__(self, model: Any) -> None:
        self._model, mesh = model, model.mesh
        if mesh.context.size > 1 or mesh.expert.size > 1 or mesh.layout.sequence:
            raise Unsupported(f"{mesh.layout.name} cannot be watched. Call model.verify(batch) in the script.")
        layout = mesh.layout.model_dump(include={"tensor", "pipeline", "zero", "replicas"})
        self.setup = Setup("parallelize", layout, mesh.data.rank, mesh.tensor.rank, mesh.pipeline.rank)

    def computes(self, module: str) -> bool:
        return self._model.computes(module)

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        return self._model.watch(module, output)

    def parameters(self) -> list[Held]:
        self._model.data_axis.reshard()
        placement = self._model.placement
        trained = {name for name in placement.held if placement.parameter(name).requires_grad}
        trained = set().union(*self._model.mesh.pipeline.gather_objects(trained))
        return [self._held(name, name in trained) for name in placement.places]

    def buffers(self, model: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
        return (dict(super().buffers(model)) | dict(self._model.placement.whole_buffers())).items()

    def _held(self, name: str, trains: bool) -> Held:
        placement = self._model.placement
        place, own = placement.places[name], placement.parameter(name)
        gather: Any = functools.partial(placement.whole_of, name)

        def state_tensor(value: torch.Tensor | None) -> Any:
            """In its own dtype, where `gather` gives the parameter's."""
            return gather(value).to(agreed(getattr(value, "dtype", None)))

        def agreed(own: Any) -> Any:
            return self._model.mesh.pipeline.gather_objects(own)[place.owners[0]]

        return Held(
            [owner(self._model.module, alias) for alias in place.names],
            [own, self._model],
            trains,
            place.dtype,
            lambda: gather(own.detach()),
            lambda: gather(own.grad),
            state_tensor,
            agreed,
        )
