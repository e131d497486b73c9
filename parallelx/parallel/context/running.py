"""What the code inside a block needs to know about the part of the sequence that it has."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported
from parallelx.parallel.context.attention import attend, intercepting_attention
from parallelx.parallel.context.partition import ContextPartition
from parallelx.planning.plan import Exchange
from parallelx.utils.scopes import binding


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
    # Inside a traced module, the state around it.
    traced_from: "Running | None" = None
    # In the planner's proof, a traced module may gather only its keys and values.
    must_stay_divided: bool = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with binding(_RUNNING, self), intercepting_attention(self._attend if self.partition else None):
            yield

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
