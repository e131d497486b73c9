"""Switches a model's training-time randomness, which two runs cannot share."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_prob|drop_rate|jitter|mask_\w+_prob")


class Randomness:
    """Dropout rates and their like, wherever the model keeps them: on modules or in its configs."""

    def __init__(self, model: nn.Module) -> None:
        self._on = True
        modules = list(model.modules())
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
        self._rates: list[tuple[Any, str, float]] = [
            (holder, name, value)
            for holder in [*modules, *configs.values()]
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, float) and value > 0 and (_RATE.search(name) or (name == "p" and is_dropout(holder)))
        ]

    def __bool__(self) -> bool:
        return bool(self._rates)

    @property
    def skips_layers(self) -> bool:
        return any("layerdrop" in name for _, name, _ in self._rates)

    def switch(self, *, on: bool) -> None:
        for holder, name, value in self._rates:
            setattr(holder, name, value if on else 0.0)
        self._on = on

    @contextlib.contextmanager
    def as_configured(self) -> Iterator[None]:
        was_on = self._on
        self.switch(on=True)
        try:
            yield
        finally:
            self.switch(on=was_on)


def is_dropout(module: object) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def set_training(model: nn.Module, training: bool) -> None:
    """Batch norm keeps its running statistics: those of a split batch are not those of the whole one."""
    model.train(training)
    for module in batch_norms(model):
        module.eval()
