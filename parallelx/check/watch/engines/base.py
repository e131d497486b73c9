"""What the watcher asks of an engine."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.pickled_module import Slot, is_4_bit
from parallelx.check.record import Setup, plain_name
from parallelx.errors import Unsupported
from parallelx.utils.hooks import Watched, as_it_is
from parallelx.utils.optimizers import is_quantised
from parallelx.utils.trees import map_tensors


@dataclass
class Held:
    """One parameter of the unsplit model. Its functions give whole tensors, and all ranks must call them together."""

    slots: list[Slot]
    # What stands for it on this rank, in an optimizer or a call to clip.
    handles: list[Any]
    trains: bool
    # The dtype in which the forward uses it.
    dtype: torch.dtype
    weight: Callable[[], torch.Tensor]
    gradient: Callable[[], torch.Tensor | None]
    # Gathers one of the optimizer's state tensors for it.
    state_tensor: Callable[[Any], torch.Tensor]
    # Takes this rank's value of something about it, and returns the value of a rank that holds a part of it.
    agreed: Callable[[Any], Any] = lambda own: own
    # Whether the optimizer steps a flat buffer, or a slice of one, in its place.
    is_flattened: bool = False
    aliases: dict[int, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, tensor: torch.Tensor, slots: list[Slot], dtype: torch.dtype | None = None) -> "Held":
        """For a plain tensor or a DTensor."""

        def gradient() -> torch.Tensor | None:
            return None if tensor.grad is None else whole(tensor.grad)

        if slots and is_4_bit(slots[0][0]) and slots[0][1] == "weight":
            return cls._dequantised(tensor, slots)
        return cls(slots, [tensor], tensor.requires_grad, dtype or tensor.dtype, lambda: whole(tensor), gradient, whole)

    @classmethod
    def _dequantised(cls, packed: Any, slots: list[Slot]) -> "Held":
        layer: Any = slots[0][0]
        if isinstance(packed, DTensor) or packed.quant_state is None:
            raise Unsupported("4-bit weights that are sharded, or not yet quantised, cannot be watched. Use DDP.")

        def weight() -> torch.Tensor:
            return sys.modules["bitsandbytes.functional"].dequantize_4bit(packed.data, packed.quant_state)

        dtype = layer.compute_dtype or packed.quant_state.dtype
        return cls(slots, [packed], False, dtype, weight, lambda: None, whole)


class EngineAdapter(ABC):
    setup: Setup
    # Whether it runs the backward by itself, in parts that do not start from the loss.
    runs_backward = False

    @abstractmethod
    def parameters(self) -> list[Held]:
        """Those of the model, and any others that the engine has split with it, in the same order on all ranks."""

    def slots(self, model: nn.Module) -> list[Slot]:
        """Those of the unsplit model's parameters. One rank may ask alone, also before the first forward."""
        return [slot for _, slots in parameters_in(model) for slot in slots]

    def computes(self, module: str) -> bool:
        """Whether the named module runs on this rank."""
        return True

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        """How to read the named module's output whole."""
        return as_it_is(module, output)

    def buffers(self, model: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
        return ((plain_name(name), whole(buffer)) for name, buffer in model.named_buffers(remove_duplicate=False))


class WatchedOptimizer:
    """One update of a torch optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        # What computes the update on this rank.
        self.stepper = optimizer.optim if is_a(optimizer, "ZeroRedundancyOptimizer") else optimizer
        self.groups = optimizer.param_groups
        self.tensors = [each for group in self.groups for each in group["params"]]
        self._group_of = {id(each): group for group in self.groups for each in group["params"]}
        # A fused optimizer removes a GradScaler's scale by itself.
        scale = getattr(optimizer, "grad_scale", None)
        self.scale = 1.0 if scale is None else float(scale)

    def settings(self, held: Held) -> dict[str, Any] | None:
        """The hyperparameters of the parameter's group as plain values, or None if the optimizer does not have it."""
        if (group := self._group_of.get(id(held.handles[0]))) is None:
            return None
        own = {key: each for key, each in group.items() if key not in ("params", "param_names")}
        return map_tensors(lambda each: each.item() if each.numel() == 1 else None, own)

    def state(self, held: Held, *, with_tensors: bool = True) -> dict[str, Any]:
        """All ranks call this together."""
        state = self.stepper.state.get(held.handles[0], {})
        state = {key: each for key, each in state.items() if with_tensors or not getattr(each, "ndim", 0)}
        if held.is_flattened:
            self._refuse_quantised_shards(state)
        if self.stepper is self._optimizer:
            return state
        # Under ZeRO 1, one rank has all of a parameter's state.
        state = from_any_rank(map_tensors(torch.Tensor.cpu, state), self._optimizer.process_group)
        return map_tensors(lambda each: each.to(held.handles[0].device), state or {})

    def has_state(self, held: Held) -> bool:
        """Under ZeRO 1, only on the rank that keeps it."""
        return bool(self.stepper.state.get(held.handles[0]))

    def has_skipped(self, gradients_are_finite: bool) -> bool:
        """Whether the update was skipped because its float16 gradients overflowed."""
        return bool(getattr(self._optimizer, "found_inf", False))

    def _refuse_quantised_shards(self, state: dict[str, Any]) -> None:
        """Refuse this state of a flat buffer if it is quantised, since its blocks are not those of any parameter."""
        if is_quantised(state):
            raise Unsupported(
                f"{type(self.stepper).__name__} quantises its state in blocks of each rank's flat shard, which gives "
                "other updates than on one device. Check the script with a 32-bit optimizer such as AdamW, or with DDP."
            )


def from_any_rank(own: Any, group: dist.ProcessGroup) -> Any:
    """The first of the group's values that is not empty."""
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, own, group=group)
    return next(filter(None, values), None)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        # FSDP may have offloaded the shard to the CPU, which its mesh's NCCL cannot gather from.
        shard: Any = tensor.to(tensor.device_mesh.device_type) if tensor.is_cpu else tensor
        tensor = shard.full_tensor()
    return tensor.wait() if hasattr(tensor, "wait") else tensor.to_dense()


def compute_device(parameters: Iterable[torch.Tensor]) -> torch.device:
    """The GPU on which these parameters are used, or else the CPU. An offloaded shard is used on its mesh's."""
    for each in parameters:
        if each.device.type != "cpu":
            return each.device
        if isinstance(each, DTensor) and (kind := each.device_mesh.device_type) != "cpu":
            return torch.device(kind, torch.get_device_module(kind).current_device())
    return torch.device("cpu")


def parameters_in(model: nn.Module, instead: Mapping[Slot, Any] | None = None) -> list[tuple[Any, list[Slot]]]:
    """Each parameter once, with all its slots. `instead` has the tensors to take in place of those in some slots."""
    found: dict[int, tuple[Any, list[Slot]]] = {}
    for module in model.modules():
        for name, shown in module._parameters.items():
            if shown is not None:
                tensor = (instead or {}).get((module, name), shown)
                found.setdefault(id(tensor), (tensor, []))[1].append((module, name))
    return list(found.values())


def around(model: nn.Module, wrappers: list[Any], kind: str) -> list[Any]:
    """Those of `wrappers` that have the class named `kind` and contain the model, innermost first."""
    return [each for each in wrappers if is_a(each, kind) and model in each.modules()]


def is_a(value: object, kind: str) -> bool:
    """`isinstance` by the class's name, so that no engine is imported that the script does not use."""
    return any(base.__name__ == kind for base in type(value).__mro__)
