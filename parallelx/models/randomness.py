"""Switches dropout and a model's other training-time randomness on and off, since two runs cannot share it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

RATE = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_prob|drop_rate|jitter|mask_\w+_prob")
# Those that the functions have been called with since `switch_off_functional_dropout`.
FUNCTIONAL_RATES: set[float] = set()

# A kind of rate: the class of the module or config that holds it, and its name there.
RateKind = tuple[str, str]


@dataclass
class FixedRates:
    """The rates that are part of what a model computes, and so stay on when its randomness is switched off.

    NLLB-MoE, for one, scales by `1 - rate` in evaluation. `planning.rates.find_fixed_rates` finds them by running.
    """

    in_eval: set[RateKind] = field(default_factory=set)
    in_training: set[RateKind] = field(default_factory=set)
    # Rates that must be off although that is more than leaving dropout out, each with the reason.
    lost: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module) -> "FixedRates":
        """The model's own record, which is empty until it is filled."""
        return vars(model).setdefault("_fixed_rates", cls())

    def attach(self, model: nn.Module) -> None:
        vars(model)["_fixed_rates"] = self

    def notes(self) -> list[str]:
        return [
            f"{name} is set to 0 during verification, in the reference too: {why}." for name, why in self.lost.items()
        ]


class Rate(NamedTuple):
    """One dropout rate or its like: the module or config that holds it, its name, and its configured value."""

    holder: Any
    name: str
    value: float
    kind: RateKind


class Randomness:
    """Dropout rates and their like, wherever the model keeps them: on modules or in its configs.

    Switching them off spares the model's `FixedRates`. Those differ by mode, so change that with `set_training`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._on = model, True
        modules = list(model.modules())
        configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
        self.rates = [
            Rate(holder, name, value, (type(holder).__name__, name))
            for holder in [*modules, *configs.values()]
            for name, value in getattr(holder, "__dict__", {}).items()
            if _is_rate(holder, name, value)
        ]

    def __bool__(self) -> bool:
        return bool(self.rates)

    @property
    def skips_layers(self) -> bool:
        return any("layerdrop" in rate.name for rate in self.rates)

    def switch(self, *, on: bool) -> None:
        """Restore every rate to its configured value, or set all but the `FixedRates` to 0."""
        self._on = on
        self.follow_mode()
        fixed = FixedRates.of(self._model)
        if fixed.in_eval != fixed.in_training:
            vars(self._model)["_switched_randomness"] = self

    def follow_mode(self) -> None:
        """Set the rates for the mode that the model is in."""
        fixed = FixedRates.of(self._model)
        kept = fixed.in_training if self._model.training else fixed.in_eval
        for holder, name, value, kind in self.rates:
            # A config may be a frozen dataclass.
            object.__setattr__(holder, name, value if self._on or kind in kept else 0.0)

    @contextlib.contextmanager
    def as_configured(self) -> Iterator[None]:
        """Restore the configured rates while the block runs."""
        was_on = self._on
        self.switch(on=True)
        try:
            yield
        finally:
            self.switch(on=was_on)


def _is_rate(holder: object, name: str, value: Any) -> bool:
    if name == "neftune_noise_alpha":
        return bool(value)
    is_named = RATE.search(name) or (name == "p" and (is_dropout(holder) or drops_rows(holder)))
    return isinstance(value, float) and value > 0 and bool(is_named)


def switch_off_functional_dropout() -> None:
    """For the rest of this process, also where a `forward` has the rate written into it."""
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        setattr(nn.functional, name, _no_dropout)
    attend = nn.functional.scaled_dot_product_attention

    def attend_to_all(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *more: Any, **options: Any
    ) -> Any:
        _note_rate(dropout_p)
        return attend(query, key, value, attn_mask, 0.0, *more, **options)

    nn.functional.scaled_dot_product_attention = attend_to_all


def _no_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    _note_rate(p if training else 0)
    return input


def _note_rate(rate: float) -> None:
    if rate and not torch.compiler.is_compiling():
        FUNCTIONAL_RATES.add(float(rate))


def is_dropout(module: object) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def set_training(model: nn.Module, training: bool) -> None:
    """Set training or evaluation mode, but keep batch norm in evaluation.

    It then uses its running statistics: those of a split batch are not those of the whole one.
    """
    model.train(training)
    for module in batch_norms(model):
        module.eval()
    if randomness := vars(model).get("_switched_randomness"):
        randomness.follow_mode()


def drops_rows(module: object) -> bool:
    """Whether this is stochastic depth, which skips a branch for a whole row."""
    return type(module).__name__.endswith(("DropPath", "StochasticDepth"))
