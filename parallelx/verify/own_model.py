"""The reference for a model that a user's script made: a copy from before it was split, with today's weights."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallelx.errors import UserError, first_line
from parallelx.models.calls import without_cache
from parallelx.models.kernels import Target, replace_kernels
from parallelx.models.randomness import FixedRates, Randomness, set_training
from parallelx.models.structure import adapter_state, aliases, assign, owner, set_adapter_state
from parallelx.planning.rates import find_fixed_rates
from parallelx.verify.exact_loss import exact_cross_entropy
from parallelx.verify.models import copied_weights, load_parameters, nudge_all, placed, take_gradients
from parallelx.verify.row_parts import RowParts

Readers = Mapping[str, Callable[[], torch.Tensor]]
# A batch's loss as a total and a count, from the model's output and the batch.
CountedLoss = Callable[[Any, dict[str, Any]], tuple[torch.Tensor, Any]]


class Original:
    """A model as it was handed in, without its weights. If it cannot be copied, only `build` says so."""

    def __init__(self, model: nn.Module, example: dict[str, torch.Tensor]) -> None:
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
        """The rates that must stay on for a comparison. Copies that are built afterwards know them too."""
        return find_fixed_rates(self._model, self._example, trains=True)

    def follow_adapters(self, model: nn.Module) -> None:
        """Switch on the PEFT adapters that are on in `model` today, at its scales."""
        set_adapter_state(self._model, adapter_state(model))

    def build(self, weights: Readers, buffers: Readers, dtypes: Mapping[torch.dtype, torch.dtype]) -> Any:
        """A whole copy on the CPU. `dtypes` says which dtypes to turn into which."""
        model: Any = copy.deepcopy(self._model)
        for name, names in aliases(model).items():
            values = weights[name]() if name in weights else None
            if values is None or values.shape != model.get_parameter(name).shape:
                raise UserError(f"{name} has changed since parallelize. Make such changes before it, and verify then.")
            assign(model, names, values.to(dtypes.get(values.dtype, values.dtype)))
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            values = buffers[name]() if name in buffers else buffer
            setattr(*owner(model, name), values.to("cpu", dtypes.get(values.dtype, values.dtype)))
        return model


@dataclass
class OwnPlainModel:
    """A whole copy at one dtype, in the mode that the user's model is in, with its randomness off."""

    model: Any
    device: torch.device
    dtype: torch.dtype
    autocast: torch.dtype | None
    counted_loss: CountedLoss
    is_training: bool
    jitter: float = 0.0
    # If there are any, a loss is that of these batches together, in place of the batch that it is asked for.
    loss_batches: list[dict[str, Any]] = field(default_factory=list)
    # The truth, against which the others are measured, computes its cross-entropy exactly.
    is_truth: bool = False
    parts: RowParts = field(default_factory=RowParts)

    def __post_init__(self) -> None:
        self.model.to(self.device)
        is_wide = self.dtype == torch.float64
        target = Target(self.device.type, self.dtype if is_wide else self.autocast or self.dtype)
        self.replaced_kernels = replace_kernels(self.model, target)
        Randomness(self.model).switch(on=False)
        set_training(self.model, self.is_training)
        nudge_all(self.model, self.jitter)

    def set_training(self, training: bool) -> None:
        """Do nothing: the copy stays in the mode that the user's model is in."""

    def load(self, weights: Readers) -> None:
        load_parameters(self.model, weights)
        nudge_all(self.model, self.jitter)

    def first_weights(self, dtype: torch.dtype) -> dict[str, Callable[[], torch.Tensor]]:
        return copied_weights(self.model, dtype)

    def take_gradients(self, scale: float) -> Mapping[str, torch.Tensor]:
        return take_gradients(self.model, scale)

    def call(self, inputs: dict[str, Any]) -> Any:
        with self._autocast():
            options = without_cache(self.model) | {"return_dict": True}
            with exact_cross_entropy(enabled=self.is_truth):
                return self.model(**placed(inputs, self.device, self.dtype) | options)

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        terms = []
        for each in self.loss_batches or [batch]:
            output = self.call(each)
            with self._autocast():
                terms.append(self.counted_loss(output, placed(each, self.device, self.dtype)))
        return torch.stack([total.view(()) for total, count in terms if count]).sum() / sum(count for _, count in terms)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)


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
