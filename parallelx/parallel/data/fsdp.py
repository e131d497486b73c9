"""Shards weights with torch's FSDP2, whose traffic goes through our groups where that is not NCCL."""

import collections
import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.models.structure import cast_by_autocast, join, lookup
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.recovery import commit
from parallelx.parallel.data.unit import Unit, reset_fsdp
from parallelx.parallel.mesh import Mesh
from parallelx.utils.hooks import inherit_forward
from parallelx.utils.internals import in_backward


class ShardedWeights:
    """One rank's shards of a model. ZeRO 2 keeps a unit whole from its forward to its backward, and ZeRO 3 does not."""

    def __init__(self, model: Any, mesh: Mesh, experts: Collection[str]) -> None:
        self._model, self._mesh, self._experts = model, mesh, experts
        # Experts that no other rank has a copy of.
        self._unshared: set[nn.Parameter] = set()
        self._castable = cast_by_autocast(model)
        self._autocast: torch.dtype | None = None
        self._units: dict[str, Unit] = {}
        # For each block, the one that follows it in its list.
        self._next: dict[str, Any] = {}
        self._watched = WeakIdKeyDictionary()
        self._is_running = False

    def shard(self, unit: str) -> None:
        """Shard the unit's parameters that are not sharded yet. The root, named "", comes last."""
        module: Any = self._model.get_submodule(unit)
        copies = self._mesh.expert_copies if unit in self._experts else self._mesh.copies
        for name, inner in module.named_modules(prefix=unit):
            if name != unit and name in self._experts and self._unsharded(inner):
                if self._mesh.expert_copies.fsdp_mesh:
                    self.shard(name)
                else:
                    self._unshared.update(inner.parameters())
        # What trains in a unit must have one dtype, and T5 keeps some layers in float32 when the rest is float16.
        if len({parameter.dtype for _, parameter in self._unsharded(module) if parameter.requires_grad}) > 1:
            for name, _ in module.named_children():
                self._shard_float32_parts(join(unit, name))
        names = [join(unit, name) for name, _ in self._unsharded(module)]
        hooks = {name: lookup(self._model, name)._backward_hooks for name in names}
        kind, reshards = type(module), self._mesh.layout.zero == 3
        ignored = self._unshared or None
        fully_shard(module, mesh=copies.fsdp_mesh, reshard_after_forward=reshards, ignored_params=ignored)
        sharded = {name: lookup(self._model, name) for name in names}
        for name, parameter in sharded.items():
            for hook in (hooks[name] or {}).values():
                parameter.register_hook(hook)
        # transformers looks up what a model can output under the name of its class.
        type(module).__module__, type(module).__qualname__ = kind.__module__, kind.__qualname__
        if type(module) is not kind:
            inherit_forward(type(module))
        if sharded:
            self._units[unit] = Unit(module, sharded, self._castable)
        module.register_forward_pre_hook(functools.partial(self._before_forward, unit, sharded))
        parent, _, index = unit.rpartition(".")
        if not copies.shards.uses_nccl:
            module.set_force_sum_reduction_for_comms(True)
            module.set_custom_all_gather(_Collective(copies.shards.all_gather, unit))
            module.set_custom_reduce_scatter(_Collective(copies.shards.reduce_scatter, unit, copies.replicas))
        elif index.isdigit():
            self._next[join(parent, str(int(index) - 1))] = module

    @contextlib.contextmanager
    def gathering_for(self, autocast: torch.dtype | None) -> Iterator[None]:
        """While the block runs, gather in the dtype `autocast` the weights that autocast would cast to it.

        The matmuls are then those of one device, to the bit, and no 16-bit copy outlives its block's forward.
        A loss may call the model in the middle of a step, so these blocks can be nested.
        """
        outer, is_nested = self._autocast, self._is_running
        for unit in self._units.values():
            unit.check_trained_dtypes()
        # Initialise FSDP now: its lazy init would reset the dtypes that we set below.
        self._model._get_fsdp_state()._lazy_init()
        self._gather_for(autocast)
        self._is_running = True
        try:
            yield
        except Exception:
            if not is_nested:
                self.abandon()
            raise
        finally:
            self._is_running = is_nested
            self._gather_for(outer)

    def abandon(self) -> None:
        """Forget a pass that an exception has ended, and the gradients that it had not reduced yet."""
        self._model._get_fsdp_state()._lazy_init()
        reset_fsdp(self._model)
        for gathered in self._watched:
            gathered.grad = None

    def reshard(self) -> None:
        """Free all gathered weights. FSDP keeps them after a forward that no backward follows."""
        for unit in self._units.values():
            unit.reshard()

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """Wraps all backward passes of a step. When it ends, a parameter that no rank used has no gradient."""
        for unit in self._units.values():
            unit.used.clear()
        yield
        for unit in self._units.values():
            unit.check_reduced()
        used = set().union(*(unit.used for unit in self._units.values()))
        parameters = dict(self._model.named_parameters())
        used.update(name for name, each in parameters.items() if each in self._unshared and each.grad is not None)
        users = self._mesh.copies.group.host.all_reduce(torch.tensor([int(name in used) for name in parameters]))
        for parameter, ranks in zip(parameters.values(), users.tolist(), strict=True):
            if not ranks:
                parameter.grad = None

    def _gather_for(self, autocast: torch.dtype | None) -> None:
        self.reshard()
        self._autocast = autocast
        for unit in self._units.values():
            unit.gather_for(autocast)

    def _shard_float32_parts(self, name: str) -> None:
        module = self._model.get_submodule(name)
        own = [parameter for key, parameter in self._unsharded(module) if "." not in key]
        if own and all(parameter.dtype == torch.float32 for parameter in own):
            # A tied weight cannot be in two units, so it stays in the one around all its users.
            users = [each for _, each in self._model.named_parameters(remove_duplicate=False) if each is own[0]]
            return self.shard(name) if len(users) == 1 else None
        for child, _ in module.named_children():
            self._shard_float32_parts(join(name, child))

    @torch.compiler.disable
    def _before_forward(self, unit: str, sharded: dict[str, torch.Tensor], *_: Any) -> None:
        """Pass the shards' hooks on to the gathered weights, and start to gather the next block's."""
        if torch.is_grad_enabled():
            for name, shard in sharded.items():
                gathered = lookup(self._model, name)
                if gathered.requires_grad and gathered not in self._watched:
                    self._watched[gathered] = gathered.register_hook(functools.partial(_run_hooks_of, shard))
        # In the backward this is a recomputation, and FSDP itself fetches the block before.
        if unit in self._next and not in_backward():
            self._next[unit].unshard(async_op=True)

    def _unsharded(self, module: nn.Module) -> list[tuple[str, nn.Parameter]]:
        parameters = module.named_parameters()
        return [(name, each) for name, each in parameters if not (isinstance(each, DTensor) or each in self._unshared)]


def _run_hooks_of(sharded: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Run a sharded parameter's hooks on the gathered one's gradient, as autograd never reaches the shard."""
    if gradient is None or not sharded._backward_hooks:
        return None
    wide = gradient.to(sharded.dtype)
    for hook in sharded._backward_hooks.values():
        if (changed := hook(wide)) is not None:
            wide = changed
    return wide.to(gradient.dtype)


class _Collective:
    """One unit's collective for FSDP. It is labelled, since ranks in different blocks would send equal sizes."""

    def __init__(self, run: Callable, unit: str, replicas: Group | None = None) -> None:
        self._run, self._label, self._replicas = run, zlib.crc32(unit.encode()), replicas

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self._run(input_tensor, out=output_tensor, label=self._label)
        if self._replicas:
            # FSDP's own all-reduce over the replicas follows, and carries no tag.
            commit(self._replicas)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that this rank stores, sharing its memory."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def unshard(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    # FSDP cuts as torch.chunk does, so the last shards may be short or empty.
    rows, each = range(len(tensor)), -(-len(tensor) // group.size)
    sizes = [len(rows[rank * each : (rank + 1) * each]) for rank in range(group.size)]
    return torch.cat(group.gather_uneven(local(tensor), 0, sizes))


def scale_gradients(model: nn.Module, factor: torch.Tensor | float) -> None:
    by_dtype = collections.defaultdict(list)
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_dtype[parameter.grad.dtype].append(local(parameter.grad))
    for dtype, gradients in by_dtype.items():
        widened = torch.promote_types(dtype, torch.float32)
        torch._foreach_mul_(gradients, torch.as_tensor(factor, dtype=widened, device=gradients[0].device))
