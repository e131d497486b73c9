"""The data axis: torch's DDP and FSDP2, with their traffic sent through our groups where that is not NCCL."""

import collections
import contextlib
import functools
import gc
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.data.media import is_multimodal
from parallelx.models.structure import aliases, ancestors, block_names, join, lookup, transformers_model
from parallelx.parallel.comm.group import Group
from parallelx.parallel.mesh import Mesh
from parallelx.utils.hooks import after_accumulating


class DataAxis:
    """Averages a model's gradients over the data ranks and, under ZeRO 2 and 3, shards its weights among them.

    A parameter that no rank's rows used is left without a gradient, as on one device, so that it is not decayed.
    """

    def __init__(self, model: Any, mesh: Mesh) -> None:
        self._model, self._mesh, self._group = model, mesh, mesh.data
        self.is_sharded = mesh.data.size > 1 and mesh.layout.zero >= 2
        self._is_multimodal = is_multimodal(transformers_model(model).config)
        self._ddp: DistributedDataParallel | None = None
        self._ddp_parameters: list[tuple] = []
        self._used: set[str] = set()
        self._watched = WeakIdKeyDictionary()
        self._sharded: dict[str, torch.Tensor] = {}

    def units(self) -> dict[str, list[str]]:
        """The modules that FSDP gathers at once, each with its parameters' names. The last is the rest of the model."""
        blocks = block_names(self._model)
        if self._is_multimodal:
            # All ranks must gather the same units, and a tower does not run on a rank whose rows have no image.
            text = set(transformers_model(self._model).get_decoder().modules())
            blocks = [block for block in blocks if self._model.get_submodule(block) in text]
        tied, known = aliases(self._model), set(blocks)
        homes = {
            name: {next((module for module in ancestors(alias) if module in known), "") for alias in names}
            for name, names in tied.items()
        }
        # A block that shares a weight with another part of the model goes with the rest.
        shared = {home for each in homes.values() if len(each) > 1 for home in each}
        units: dict[str, list[str]] = {name: [] for name in [*blocks, ""] if name not in shared or not name}
        for name, (home, *_) in homes.items():
            units[home if home in units else ""].append(name)
        return units

    def shard(self, unit: str) -> None:
        """Shard the unit's parameters that are not sharded yet. ZeRO 2 keeps them whole from forward to backward."""
        if not self.is_sharded:
            return
        module: Any = self._model.get_submodule(unit)
        # FSDP wants one dtype in each unit, and T5 keeps some layers in float32 when the rest is float16.
        if len({parameter.dtype for _, parameter in _unsharded(module)}) > 1:
            for name, _ in module.named_children():
                self._shard_float32_parts(join(unit, name))
        names, kind = [join(unit, name) for name, _ in _unsharded(module)], type(module)
        hooks = {name: lookup(self._model, name)._backward_hooks for name in names}
        fully_shard(module, mesh=self._mesh.device_mesh["data"], reshard_after_forward=self._mesh.layout.zero == 3)
        for name in names:
            self._sharded[name] = lookup(self._model, name)
            for hook in (hooks[name] or {}).values():
                self._sharded[name].register_hook(hook)
        # transformers looks up what a model can output under the name of its class.
        type(module).__module__, type(module).__qualname__ = kind.__module__, kind.__qualname__
        if hasattr(module, "set_reduce_scatter_unused_params"):
            module.set_reduce_scatter_unused_params(True, recurse=False)
        module.register_forward_pre_hook(functools.partial(self._watch_use, names))
        if not self._group.uses_nccl:
            module.set_custom_all_gather(_AllGather(self._group, unit))
            module.set_custom_reduce_scatter(_ReduceScatter(self._group, unit))
        if self._is_multimodal and not unit:
            transformers_model(module).get_input_embeddings().register_forward_hook(_start_graph)

    @contextlib.contextmanager
    def root_unsharded(self) -> Iterator[None]:
        """`generate` calls an encoder directly, past the root's hook that starts FSDP and brings in the embeddings."""
        if not self.is_sharded:
            yield
            return
        if "start_fsdp" not in vars(self._model):
            self._model.start_fsdp = types.MethodType(lambda _: None, self._model)
            register_fsdp_forward_method(self._model, "start_fsdp")
            with torch.no_grad():
                self._model.start_fsdp()
        self._model.unshard()
        try:
            yield
        finally:
            self.reshard()

    def reshard(self) -> None:
        """FSDP leaves weights whole after a forward that no backward follows."""
        for module in self._model.modules() if self.is_sharded else ():
            if isinstance(module, FSDPModule):
                module.reshard()

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """Wraps all backward passes of a step. When it ends, every gradient is averaged."""
        self._used.clear()
        self._prepare_ddp()
        try:
            yield
        except BaseException:
            # DDP would wait for the rest of this step in the next.
            self._ddp_parameters = []
            raise
        if self.is_sharded:
            self.reshard()
            self._drop_unused_gradients()
        elif self._group.size > 1 and self._ddp is None:
            average_gradients(self._model.parameters(), self._group)

    def backward(self, forward: Callable[[], torch.Tensor], *, is_last: bool) -> None:
        """Run `forward`, which returns a loss, and its backward."""
        with self._ddp.no_sync() if self._ddp and not is_last else contextlib.nullcontext():
            loss = self._ddp(forward) if self._ddp else forward()
            # Rows without images reach no parameter if only the vision side trains.
            if loss.requires_grad or not self._is_multimodal:
                loss.backward()

    def _prepare_ddp(self) -> None:
        """DDP averages while the backward runs, but is built for one set of parameters and one backward of each.

        A pipeline runs many, reentrant checkpointing nests them, and rows without images may need none.
        """
        if self._group.size == 1 or self.is_sharded or self._mesh.pipeline.size > 1 or self._is_multimodal:
            return
        trained = [(id(each), each.dtype, each.shape) for each in self._model.parameters() if each.requires_grad]
        trained = [] if any(map(_checkpoints_reentrantly, self._model.modules())) else trained
        if trained != self._ddp_parameters or not trained:
            if self._ddp:
                self._ddp._remove_autograd_hooks()
                # It keeps alive what autograd knows of each parameter's shape.
                self._ddp = None
                gc.collect()
            self._ddp, self._ddp_parameters = _replicate(self._model, self._group) if trained else None, trained

    def _shard_float32_parts(self, name: str) -> None:
        module = self._model.get_submodule(name)
        own = [parameter for parameter in module.parameters(recurse=False) if not isinstance(parameter, DTensor)]
        if own and all(parameter.dtype == torch.float32 for parameter in own):
            return self.shard(name)
        for child, _ in module.named_children():
            self._shard_float32_parts(join(name, child))

    def _watch_use(self, names: list[str], *_: Any) -> None:
        """FSDP puts other tensors in place of the parameters while a unit runs, so look when it starts to."""
        for name in names if torch.is_grad_enabled() else ():
            parameter = lookup(self._model, name)
            if parameter.requires_grad and parameter not in self._watched:
                parameter.register_hook(functools.partial(_run_hooks_of, self._sharded[name]))
                self._watched[parameter] = after_accumulating(parameter, self._note_use, name)

    def _note_use(self, name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._used.add(name)

    def _drop_unused_gradients(self) -> None:
        parameters = dict(self._model.named_parameters())
        used = torch.tensor([float(name in self._used) for name in parameters], device=self._group.wire)
        for parameter, users in zip(parameters.values(), self._group.all_reduce(used).tolist(), strict=True):
            parameter.grad = parameter.grad if users else None


class _Computing(nn.Module):
    """What DDP wraps, so that it finds the parameters in use from the loss and not from the model's outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.held = nn.ParameterList(model.parameters())

    def forward(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()


def _replicate(model: nn.Module, group: Group) -> DistributedDataParallel:
    wrapped = DistributedDataParallel(
        _Computing(model),
        process_group=group.process_group,
        # Every rank loaded the same weights, and the verdict checks that they stay the same.
        init_sync=False,
        broadcast_buffers=False,
        # A pooler, or an expert that no token chose, gets no gradient.
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
    )
    if not group.uses_nccl:
        wrapped.register_comm_hook(group, _average_bucket)
    return wrapped


def _average_bucket(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    buffer = bucket.buffer()
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=[buffer.device] * buffer.is_cuda)
    done.set_result(group.all_reduce(buffer.div_(group.size)))
    return done


def _checkpoints_reentrantly(module: nn.Module) -> bool:
    function = vars(module).get("_gradient_checkpointing_func") if vars(module).get("gradient_checkpointing") else None
    return function is not None and getattr(function, "keywords", {}).get("use_reentrant") is not False


def _unsharded(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, parameter) for name, parameter in module.named_parameters() if not isinstance(parameter, DTensor)]


def _run_hooks_of(sharded: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Autograd never reaches a sharded parameter, so its hooks are given the gradient of the gathered one."""
    for hook in (sharded._backward_hooks or {}).values() if gradient is not None else ():
        gradient = changed if (changed := hook(gradient)) is not None else gradient
    return gradient


def _start_graph(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
    """Make every rank go backward through every block, also where only another rank's images need that."""
    is_needed = torch.is_grad_enabled() and not output.requires_grad
    return output + output.new_zeros((), requires_grad=True) if is_needed else output


def average_gradients(parameters: Iterable[nn.Parameter], group: Group) -> None:
    """Average after the backward, where DDP cannot during it."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    used = torch.tensor([float(parameter.grad is not None) for parameter in trained], device=group.wire)
    for parameter, users in zip(trained, group.all_reduce(used).tolist(), strict=True):
        if users:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
            parameter.grad = group.all_reduce(gradient.div_(group.size))


def scale_gradients(model: nn.Module, factor: torch.Tensor | float) -> None:
    by_dtype = collections.defaultdict(list)
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_dtype[parameter.grad.dtype].append(local(parameter.grad))
    for dtype, gradients in by_dtype.items():
        widened = torch.promote_types(dtype, torch.float32)
        torch._foreach_mul_(gradients, torch.as_tensor(factor, dtype=widened, device=gradients[0].device))


class _Collective:
    """Like blocks exchange tensors of one size, so each names itself."""

    def __init__(self, group: Group, unit: str) -> None:
        self._group, self._label = group, zlib.crc32(unit.encode())

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self._group.all_gather(input_tensor, out=output_tensor, label=self._label)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, op: Any, **_: Any) -> None:
        self._group.reduce_scatter(input_tensor, out=output_tensor, label=self._label)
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
