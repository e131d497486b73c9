"""The data axis: torch's DDP and FSDP2, with their traffic sent through our groups where that is not NCCL."""

import types
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from parallelx.parallel.comm.group import Group
from parallelx.parallel.mesh import Mesh


def replicate(model: nn.Module, mesh: Mesh) -> DistributedDataParallel:
    """Gradients are averaged while the backward runs."""
    wrapped = DistributedDataParallel(
        model,
        process_group=mesh.data.process_group,
        # Every rank loaded the same weights, and the verdict checks that they stay the same.
        init_sync=False,
        broadcast_buffers=False,
        # A pooler, or an expert that no token chose, gets no gradient.
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
    )
    if not mesh.data.uses_nccl:
        wrapped.register_comm_hook(mesh.data, _average_bucket)
    return wrapped


def _average_bucket(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[buffer.device] * buffer.is_cuda)
    done.set_result(group.all_reduce(buffer.div_(group.size)))
    return done


def average_gradients(parameters: Iterable[nn.Parameter], group: Group) -> None:
    """For a pipeline, which runs many backwards for one forward of each stage; DDP expects them to alternate."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    used = torch.tensor([float(parameter.grad is not None) for parameter in trained], device=group.wire)
    for parameter, users in zip(trained, group.all_reduce(used).tolist(), strict=True):
        if users:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
            parameter.grad = group.all_reduce(gradient.div_(group.size))


def shard(module: nn.Module, mesh: Mesh) -> None:
    """Shard the module's parameters that are not sharded yet. ZeRO 2 keeps them whole from forward to backward."""
    # FSDP wants one dtype in each group, and T5 keeps some layers in float32 when the rest is float16.
    dtypes = {parameter.dtype for parameter in module.parameters() if not isinstance(parameter, DTensor)}
    for child in module.children() if len(dtypes) > 1 else ():
        _shard_float32_parts(child, mesh)
    fully_shard(module, mesh=mesh.device_mesh["data"], reshard_after_forward=mesh.layout.zero == 3)
    if not mesh.data.uses_nccl:
        module.set_custom_all_gather(_AllGather(mesh.data))  # type: ignore[operator]
        module.set_custom_reduce_scatter(_ReduceScatter(mesh.data))  # type: ignore[operator]


def _shard_float32_parts(module: nn.Module, mesh: Mesh) -> None:
    own = [parameter for parameter in module.parameters(recurse=False) if not isinstance(parameter, DTensor)]
    if own and all(parameter.dtype == torch.float32 for parameter in own):
        return shard(module, mesh)
    for child in module.children():
        _shard_float32_parts(child, mesh)


def open_root(model: Any) -> None:
    """`generate` calls an encoder directly, past the root's hook that starts FSDP and brings in the embeddings."""
    if not hasattr(model, "start_fsdp"):
        model.start_fsdp = types.MethodType(lambda _: None, model)
        register_fsdp_forward_method(model, "start_fsdp")
        with torch.no_grad():
            model.start_fsdp()
    model.unshard()


class _Collective:
    def __init__(self, group: Group) -> None:
        self._group = group

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self._group.all_gather(input_tensor, out=output_tensor)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, op: Any, **_: Any) -> None:
        self._group.reduce_scatter(input_tensor, out=output_tensor)
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(self._group.size)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that this rank stores, sharing its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def unshard(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    sizes = [stop - start for start, stop in _shard_spans(len(tensor), group.size)]
    return torch.cat(group.gather_uneven(local(tensor), 0, sizes))


def shard_like(like: torch.Tensor, values: torch.Tensor, group: Group) -> torch.Tensor:
    """A new tensor, stored as `like` is, that holds `values`."""
    result = torch.empty_like(like)
    start, stop = _shard_spans(len(like), group.size)[group.rank] if isinstance(like, DTensor) else (None, None)
    local(result).copy_(values[start:stop] if values.ndim else values)
    return result


def _shard_spans(size: int, ranks: int) -> list[tuple[int, int]]:
    """FSDP cuts as torch.chunk does: the last shards may be short or empty."""
    each = -(-size // ranks)
    return [(min(rank * each, size), min(rank * each + each, size)) for rank in range(ranks)]
