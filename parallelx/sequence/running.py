"""What the code inside a block needs to know about the part of the sequence that it has."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported
from parallelx.models.structure import recorded_outputs
from parallelx.sequence.attention import attend, intercepting_attention
from parallelx.sequence.partition import ContextPartition
from parallelx.sequence.paths import map_arguments, map_outputs
from parallelx.sequence.plan import Exchange, Signature
from parallelx.utils.lazy import whole


@dataclass(frozen=True)
class Running:
    """One call of a block."""

    # The context ranks' positions, or None where the code has the whole sequence.
    partition: ContextPartition | None = None
    rows: int = 1
    exchanges: dict[nn.Module, list[Exchange]] = field(default_factory=dict)
    # Whether the tensor ranks divide the outputs of their row layers.
    scatters: bool = False
    # Of what transformers' hooks collect, the kind and number of each entry that has the whole sequence.
    recorded_whole: set[tuple[str, int]] = field(default_factory=set)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _RUNNING.set(self)
        try:
            with intercepting_attention(self._attend if self.partition else None):
                yield
        finally:
            _RUNNING.reset(token)

    def _attend(self, function: Callable, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.partition is None or module not in self.exchanges:
            raise not_planned(type(module).__name__)
        return attend(self.partition, self.exchanges[module], function, module, *args, **kwargs)


_OUTSIDE = Running()
_RUNNING = contextvars.ContextVar("running block", default=_OUTSIDE)


def running() -> Running:
    return _OUTSIDE if torch.compiler.is_compiling() else _RUNNING.get()


def not_planned(name: str) -> Unsupported:
    return Unsupported(f"{name} did not run when the context axis was planned. Give example inputs that reach it.")


def gathering(module: nn.Module, signature: Signature) -> Callable:
    """The module's `forward`, with the whole sequence gathered before it and this rank's part taken after it."""
    forward = module.forward

    def gathered(*args: Any, **kwargs: Any) -> Any:
        outer = running()
        if (partition := outer.partition) is None:
            return forward(*args, **kwargs)

        def gather(path: str, value: torch.Tensor) -> torch.Tensor:
            at = signature.arguments.get(path)
            return partition.gather_at(whole(value), at) if at and partition.is_part(value, at) else value

        def take(path: str, value: torch.Tensor) -> torch.Tensor:
            if path in signature.outputs:
                at = signature.outputs[path]
                return partition.take_at(whole(value), at) if at and partition.is_whole(value, at) else value
            raise Unsupported(f"{type(module).__name__} returns more than when the context axis was planned.")

        args, kwargs = map_arguments(gather, module, args, kwargs)
        before = recorded_counts()
        with replace(outer, partition=None).entered():
            output = forward(*args, **kwargs)
        outer.recorded_whole.update(recorded_since(before))
        return map_outputs(take, output)

    vars(gathered)["gathers"] = True
    return gathered


def recorded_counts() -> dict[str, int]:
    return {kind: len(values) for kind, values in recorded_outputs().items()}


def recorded_since(counts: dict[str, int]) -> list[tuple[str, int]]:
    """The kind and number of each entry that transformers' hooks have collected since `recorded_counts`."""
    return [(kind, at) for kind, count in recorded_counts().items() for at in range(counts[kind], count)]
