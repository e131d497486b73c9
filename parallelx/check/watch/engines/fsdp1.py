"""`FullyShardedDataParallel`, where each rank has one slice of every unit's flattened parameters."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from parallelx.check.pickled_module import Slot
from parallelx.check.record import Setup
from parallelx.check.watch.engines.base import EngineAdapter, Held, from_any_rank, is_a, parameters_in
from parallelx.errors import Unsupported

FSDP1 = "FullyShardedDataParallel"


class Fsdp1(EngineAdapter):
    def __init__(self, root: Any) -> None:
        self._root = root
        self._handles = [each._handle for each in root.modules() if is_a(each, FSDP1) and each._handle]
        if any(any(handle.flat_param._param_extensions) for handle in self._handles):
            raise Unsupported("FSDP 1 over tensor parallelism cannot be watched; FSDP2 over it can.")
        layout = {"zero": 3 if any(handle.uses_sharded_strategy for handle in self._handles) else 0}
        reduce_dtype = self._handles[0]._reduce_dtype if self._handles else None
        self.setup = Setup("FSDP1", layout, reduce_dtype=reduce_dtype)

    def slots(self, model: nn.Module) -> list[Slot]:
        return [slot for held in self.parameters() for slot in held.slots]

    def parameters(self) -> list[Held]:
        held = [_flattened(handle, at) for handle in self._handles for at in range(len(handle.flat_param._param_infos))]
        taken = {slot for each in held for slot in each.slots}
        flat = {id(each.flat_param) for each in self._handles}
        for tensor, slots in parameters_in(self._root):
            if id(tensor) not in flat and (ignored := [slot for slot in slots if slot not in taken]):
                held.append(Held.of(tensor, ignored))
        return held


def _flattened(handle: Any, at: int) -> Held:
    """The parameter at index `at` of an FSDP unit's flat parameter."""
    flat = handle.flat_param
    info, shard, shape = flat._param_infos[at], flat._shard_param_infos[at], flat._shapes[at]
    slots = [(info.module, info.param_name)] + [
        (each.module, each.param_name)
        for each in flat._shared_param_infos
        if (each.prim_module, each.prim_param_name) == (info.module, info.param_name)
    ]
    # With `use_orig_params`, the optimizer has a view of this parameter's part of the slice, and else the slice.
    own = flat._params[at] if handle._use_orig_params else flat

    def part_of(local: torch.Tensor) -> torch.Tensor:
        start = shard.offset_in_shard or 0
        return local.detach()[start : start + (shard.numel_in_shard or 0)]

    def joined(part: torch.Tensor) -> torch.Tensor:
        values = torch.zeros(shape.numel(), dtype=part.dtype, device=handle.device)
        values[shard.intra_param_start_idx or 0 :][: part.numel()] = part.flatten()
        if handle.uses_sharded_strategy:
            dist.all_reduce(values, group=handle.process_group)
        return values.view(shape)

    def gradient() -> torch.Tensor | None:
        local = handle.sharded_grad if own.requires_grad else None
        if local is not None and local.shape != flat._local_shard.shape:
            raise Unsupported(
                "The optimizer steps while FSDP's gradients are unreduced. End `no_sync` before the last backward."
            )
        # The script may have put another tensor in the place of the view that the optimizer was given.
        is_replaced = own is not flat and own.grad is not None
        return None if local is None else joined(own.grad.detach() if is_replaced else part_of(local))

    def state_tensor(own_part: torch.Tensor | None) -> torch.Tensor:
        part = flat._local_shard[:0] if own_part is None else own_part
        return joined(part_of(part) if own is flat else part)

    def agreed(known: Any) -> Any:
        """Ask the other ranks too: an optimizer has no state for a parameter of which its rank has no part."""
        if own is flat or not handle.uses_sharded_strategy:
            return known
        found = from_any_rank(known, handle.process_group)
        return known or found

    return Held(
        slots,
        [own],
        own.requires_grad,
        handle._fwd_bwd_param_dtype,
        lambda: joined(part_of(flat._local_shard)),
        gradient,
        state_tensor,
        agreed,
        is_flattened=own is flat or handle.uses_sharded_strategy,
    )
