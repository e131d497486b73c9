"""A DeepSpeed engine at any ZeRO stage. It also stands in for the optimizer, which sees only flat shards."""

import math
import sys
from typing import Any

import torch

from parallelx.check.pickled_module import Slot
from parallelx.check.record import Setup
from parallelx.check.watch.engines.base import EngineAdapter, Held, WatchedOptimizer, is_a, parameters_in
from parallelx.errors import Unsupported

# These are replayed as torch's Adam. They may count their steps by group, as an optimizer of flat buffers does.
_ADAM_KERNELS = ("FusedAdam", "DeepSpeedCPUAdam")


class DeepSpeed(EngineAdapter):
    def __init__(self, engine: Any) -> None:
        self._engine, self._tools = engine, sys.modules["deepspeed.utils"]
        splits = {"pipeline engine": is_a(engine, "PipelineEngine"), "mixture of experts": engine.has_moe_layers}
        splits["tensor or sequence parallelism"] = engine.dp_world_size < torch.distributed.get_world_size()
        if split := next((name for name, is_used in splits.items() if is_used), None):
            raise Unsupported(f"DeepSpeed's {split} cannot be watched; ZeRO 0 to 3 can.")
        layout = {"zero": int(engine.zero_optimization_stage())}
        self.setup = Setup("deepspeed", layout, reduce_dtype=engine.communication_data_type)

    def parameters(self) -> list[Held]:
        masters = _master_views(self._engine)
        return [self._held(each, slots, masters) for each, slots in parameters_in(self._engine.module)]

    def _held(self, parameter: Any, slots: list[Slot], masters: dict[int, tuple[torch.Tensor, slice]]) -> Held:
        is_optimized = id(parameter) in self._engine._parallelx_groups and parameter.requires_grad

        def weight() -> torch.Tensor:
            """The float32 master, unless the copy that the forward uses is not what that rounds to."""
            with sys.modules["deepspeed"].zero.GatheredParameters([parameter]):
                used = parameter.data.clone() if hasattr(parameter, "ds_id") else parameter.data
            if not is_optimized or used.dtype == torch.float32:
                return used
            flat, span = masters.get(id(parameter), (None, None))
            master = self._tools.safe_get_full_fp32_param(parameter) if flat is None else flat.detach().view(-1)[span]
            master = used if master is None else master.view_as(used)
            return master if master.to(used.dtype).equal(used) else used.to(master.dtype)

        def gradient() -> torch.Tensor | None:
            # Where the gradients are summed in float32, DeepSpeed's own function may give the last micro-batch's.
            found = getattr(parameter, "_hp_grad", None)
            if found is None and is_optimized:
                found = self._tools.safe_get_full_grad(parameter)
            if found is None:
                return None
            return found.detach().to_dense().view(getattr(parameter, "ds_shape", parameter.shape))

        held = Held(slots, [parameter], parameter.requires_grad, parameter.dtype, weight, gradient, lambda each: each)
        basic = self._engine.basic_optimizer
        held.is_flattened = self._engine.optimizer is not basic or type(basic).__name__ in _ADAM_KERNELS
        return held


def _master_views(engine: Any) -> dict[int, tuple[torch.Tensor, slice]]:
    """Without ZeRO, the float32 tensor that the optimizer has for each 16-bit parameter, and its place there."""
    optimizer = engine.optimizer
    views: dict[int, tuple[torch.Tensor, slice]] = {}
    if is_a(optimizer, "FP16_UnfusedOptimizer"):
        for narrow, wide in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            views |= {id(each): (master, slice(None)) for each, master in zip(narrow, wide, strict=True)}
    elif is_a(optimizer, "FP16_Optimizer"):
        for narrow, flat in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            start = 0
            for each in narrow:
                views[id(each)] = flat, slice(start, start + each.numel())
                start += each.numel()
    return views


class DeepSpeedOptimizer(WatchedOptimizer):
    """One update of a DeepSpeed engine."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine.basic_optimizer)
        self._engine, self._masters = engine, _master_views(engine)
        self._group_of = {key: self.groups[at] for key, at in engine._parallelx_groups.items()}
        # Its own groups are of flat buffers.
        self.groups, self.tensors = [], []
        wrapper = engine.optimizer
        scaler = getattr(wrapper, "torch_autocast_gradscaler", None) or getattr(
            engine, "torch_autocast_z0_gradscaler", None
        )
        own = getattr(getattr(wrapper, "loss_scale_config", wrapper), "cur_scale", 1.0)
        self.scale = float(scaler.get_scale() if scaler else own)
        if type(self._optimizer).__name__ in _ADAM_KERNELS:
            self.stepper = (torch.optim.AdamW if self._optimizer.adam_w_mode else torch.optim.Adam)([torch.zeros(1)])

    def state(self, held: Held, *, with_tensors: bool = True) -> dict[str, Any]:
        """It gives the tensors even where they are not asked for."""
        parameter, states = held.handles[0], self._optimizer.state
        if self._engine.optimizer is self._optimizer:
            return dict(states.get(parameter, {}))
        flat, span = self._masters.get(id(parameter), (None, None))
        # Under ZeRO, all flat shards have the same entries.
        kept: Any = states.get(flat, {}) if flat is not None else next(iter(states.values()), {})
        self._refuse_quantised_shards(kept)

        def gathered(key: str) -> torch.Tensor:
            if flat is not None:
                return kept[key].view(-1)[span].view_as(parameter)
            return sys.modules["deepspeed.utils"].safe_get_full_optimizer_state(parameter, key)

        return {
            key: gathered(key) if key != "step" and getattr(each, "ndim", 0) else each for key, each in kept.items()
        }

    def has_state(self, held: Held) -> bool:
        return any(self._optimizer.state.values())

    def clipping(self, unkept_norm: Any) -> tuple[float, float] | None:
        """The limit and the norm that the engine clipped the last update by, if it clips.

        `unkept_norm` is the norm that a hook caught, where the engine does not keep it.
        """
        if not (limit := self._engine.gradient_clipping()):
            return None
        norm = float(self._engine.get_global_grad_norm() if unkept_norm is None else unkept_norm)
        return limit, norm / self.scale if is_a(self._engine.optimizer, "FP16_UnfusedOptimizer") else norm

    def has_skipped(self, gradients_are_finite: bool) -> bool:
        return not math.isclose(self.scale, 1) and not (gradients_are_finite and self._engine.was_step_applied())
