"""The random numbers that a call draws, as a VAE or a diffusion model does. The replay is given the same."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parallelx.verdict.record.tensor_file import StoredTensor, TensorFile

_FUNCTIONS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("normal", "bernoulli", "multinomial", "poisson", "normal_", "uniform_", "bernoulli_", "exponential_", "random_"),
}


@dataclass
class Draws:
    """torch's are kept as values, since another dtype would draw others. Python's and numpy's are drawn again."""

    values: list[StoredTensor | None] = field(default_factory=list)
    # The state before the call of each of those two generators that it used.
    states: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.values or self.states)

    @contextlib.contextmanager
    def recording(self, file: TensorFile) -> Iterator[None]:
        def keep(drawn: torch.Tensor) -> None:
            self.values.append(file.keep(drawn) if type(drawn) is torch.Tensor else None)

        before = _states()
        with _OnDraw(keep):
            yield
        self.states = {name: before[name] for name, now in _states().items() if before.get(name, now) != now}

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        remaining = iter(self.values)

        def put(drawn: torch.Tensor) -> None:
            if (read := next(remaining, None)) and read.shape == drawn.shape:
                drawn.data.copy_(read())

        if "python" in self.states:
            random.setstate(self.states["python"])
        if "numpy" in self.states:
            __import__("numpy").random.set_state(self.states["numpy"])
        with _OnDraw(put) if self.values else contextlib.nullcontext():
            yield


def _states() -> dict[str, Any]:
    states = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        kind, keys, *rest = numpy_random.get_state()
        states["numpy"] = kind, keys.tolist(), *rest
    return states


class _OnDraw(TorchFunctionMode):
    def __init__(self, on_draw: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._on_draw = on_draw

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", None) in _FUNCTIONS:
            self._on_draw(result)
        return result
