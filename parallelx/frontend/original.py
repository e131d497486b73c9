"""A user's model as it was before it was split, from which `model.verify` builds its reference."""

import contextlib
import copy
import functools
from typing import Any

import torch
from torch import nn

from parallelx.errors import UserError, first_line
from parallelx.models.randomness import FixedRates
from parallelx.models.structure import aliases, assign
from parallelx.planning.rates import find_fixed_rates
from parallelx.verdict.reference.snapshot import CodeSnapshot
from parallelx.verify.observation import Observation


class Original:
    """A model as it was handed in, without its weights. If it cannot be copied, only `check` says so."""

    def __init__(self, model: nn.Module, example: dict[str, torch.Tensor], code: CodeSnapshot) -> None:
        self.code = code
        code.add(model)
        self._model: Any = None
        self._example = example
        self._obstacle = _code_tied_to(model)
        # A copy takes what it finds in the memo, so no weight is ever duplicated.
        memo = {id(each): nn.Parameter(each.detach().to("meta"), each.requires_grad) for each in model.parameters()}
        try:
            self._model = None if self._obstacle else copy.deepcopy(model, memo)
        except Exception as error:
            self._obstacle = f"it cannot be copied ({first_line(error)})"

    def check(self) -> None:
        if self._obstacle:
            raise UserError(f"The model has no reference to be verified against: {self._obstacle}.")

    @functools.cached_property
    def fixed_rates(self) -> FixedRates:
        """The rates that must stay on for a comparison. Copies that are made afterwards know them too."""
        with self.code.restored():
            return find_fixed_rates(self._model, self._example, trains=True)

    def as_recorded(self, record: Observation, trained: set[str]) -> Any:
        """A copy without weights, whose parameters have the dtypes of those in `record`, and train if `trained`."""
        model = copy.deepcopy(self._model)
        for name, names in aliases(model).items():
            stored = record.stored.get(f"weight.{name}")
            if stored is None or tuple(stored.shape) != model.get_parameter(name).shape:
                raise UserError(f"{name} has changed since parallelize. Make such changes before it, and verify then.")
            model.get_parameter(name).requires_grad_(name in trained)
            assign(model, names, torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
        return model


def _code_tied_to(model: nn.Module) -> str | None:
    """Say why the model cannot be copied, if a hook or a patched `forward` holds one of its layers.

    A copy shares plain functions with the model, so such a function would run the split layer.
    """
    own = {id(each) for each in [*model.modules(), *model.parameters()]}
    for name, module in model.named_modules():
        for function in [
            vars(module).get("forward"),
            *module._forward_hooks.values(),
            *module._forward_pre_hooks.values(),
        ]:
            held = [*(getattr(function, "__defaults__", None) or ())]
            for cell in getattr(function, "__closure__", None) or ():
                with contextlib.suppress(ValueError):
                    held.append(cell.cell_contents)
            if any(id(getattr(value, "__self__", value)) in own for value in held):
                return (
                    f"a function on {name or 'it'} holds one of its layers, which a copy would share. "
                    "Make that function a method, or have it use its `module` argument"
                )
    return None
