"""What the watcher asks of an engine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.record import Setup, plain_name
from parallelx.errors import Unsupported
from parallelx.parallel.training.optimizer import is_quantised
from parallelx.utils.trees import map_tensors
from parallelx.utils.watching import Watched, as_it_is

# A module and the name of one of its own parameters.
Slot = tuple[nn.Module, str]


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

    @classmethod
    def of(cls, tensor: torch.Tensor, slots: list[Slot], dtype: torch.dtype | None = None) -> "Held":
        """For a plain tensor or a DTensor."""

        def gradient() -> torch.Tensor | None:
            return None if tensor.grad is None else whole(tensor.grad)

        return cls(slots, [tensor], tensor.requires_grad, dtype or tensor.dtype, lambda: whole(tensor), gradient, whole)


class EngineAdapter(ABC):
    setup: Setup
    # Whether it runs the backward by itself, in parts that do not start from the loss.
    runs_backward = False

    @abstractmethod
    def parameters(self) -> list[Held]:
        """Those of the model, and any others that the engine has split with it, in the same order on all ranks."""

    def computes(self, module: str) -> bool:
        """Whether the named module runs on this rank."""
        return True

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        """How to read the named module's output whole."""
        return as_it_is(module, output)

    def buffers(self, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
        return ((plain_name(name), whole(buffer)) for name, buffer in model.named_buffers(remove_duplicate=False))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    return tensor.wait() if hasattr(tensor, "wait") else tensor.to_dense()


def slots_of(model: nn.Module) -> Iterator[tuple[Slot, torch.Tensor]]:
    for module in model.modules():
        yield from (((module, name), each) for name, each in module._parameters.items() if each is not None)


def by_tensor(slots: Iterator[tuple[Slot, torch.Tensor]]) -> list[tuple[torch.Tensor, list[Slot]]]:
    """Each tensor once, with all its slots."""
    found: dict[int, tuple[torch.Tensor, list[Slot]]] = {}
    for slot, tensor in slots:
        found.setdefault(id(tensor), (tensor, []))[1].append(slot)
    return list(found.values())


def around(model: nn.Module, wrappers: list[Any], kind: str) -> list[Any]:
    """Those of `wrappers` that have the class named `kind` and contain the model, innermost first."""
    return [each for each in wrappers if is_a(each, kind) and model in each.modules()]


def is_a(value: object, kind: str) -> bool:
    """`isinstance` by the class's name, so that no engine is imported that the script does not use."""
    return any(base.__name__ == kind for base in type(value).__mro__)


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def refuse_quantised_shards(optimizer: Any, state: dict[str, Any]) -> None:
    """Refuse this state of a flat buffer if it is quantised, since its blocks are not those of any parameter."""
    if is_quantised(state):
        raise Unsupported(
            f"{type(optimizer).__name__} quantises its state in blocks of each rank's flat shard, which gives other "
            "updates than on one device. Check the script with a 32-bit optimizer such as AdamW, or under DDP."
        )


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """The current hyperparameters of an optimizer's parameter group, as plain values."""
    own = {key: each for key, each in group.items() if key not in ("params", "param_names")}
    return map_tensors(lambda each: each.item() if each.numel() == 1 else None, own)
