"""The reference of `model.verify`: the model from before the split, which also stands in for it while a loss runs.

A loss may call the model again with its adapter off, call a split teacher, or read what a hook has kept. Only rank 0
runs the reference, so such a call would wait for the other ranks for ever. And a fault in it would be on both sides.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from parallelx.data.batch import Batch
from parallelx.errors import UserError, first_line
from parallelx.models.calls import without_cache
from parallelx.models.randomness import FixedRates
from parallelx.models.structure import adapter_state, aliases, assign
from parallelx.parallel.data.axis import autocast_dtype
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.training.loss_state import LossState
from parallelx.parallel.training.step import LossFunction
from parallelx.planning.rates import find_fixed_rates
from parallelx.utils.hooks import is_users
from parallelx.utils.trees import map_tensors
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, Precision, ReferenceModel, main_dtype, weightless_copy
from parallelx.verdict.reference.snapshot import CodeSnapshot, closure_of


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
            if stored is None or stored.shape != model.get_parameter(name).shape:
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
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        for function in [vars(module).get("forward"), *hooks]:
            held = [*(getattr(function, "__defaults__", None) or ()), *closure_of(function)]
            if any(id(getattr(value, "__self__", value)) in own for value in held):
                return (
                    f"a function on {name or 'it'} holds one of its layers, which a copy would share. "
                    "Make that function a method, or have it use its `module` argument"
                )
    return None


@dataclass
class UsersLoss:
    """The loss that the ranks took. Without a `function`, it is the model's own."""

    function: LossFunction | None
    # As it was before the ranks' step.
    state: LossState
    # If there are any, the loss is that of these batches together, in place of the batch that it is asked for.
    batches: list[dict[str, Any]]
    config: Any


class StandIn(ReferenceModel):
    """The plain model for `split`: a copy of `meta`, with the weights and buffers in `record`."""

    def __init__(
        self,
        split: ParallelModel,
        meta: nn.Module,
        record: Observation,
        precision: Precision,
        budget: ReferenceBudget,
        folder: Path,
        users_loss: UsersLoss,
    ) -> None:
        model = weightless_copy(meta, record.readers("buffer"), precision)
        super().__init__(model, record.readers("weight"), main_dtype(model), precision, budget, folder)
        self._split, self._users_loss = split, users_loss
        # Those for the other split models that the loss calls.
        self.teachers: list[StandIn] = []

    def call(self, inputs: Mapping[str, Any]) -> Any:
        return super().call({**inputs, **without_cache(self.model), "return_dict": True})

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        self._users_loss.state.restore()
        terms = [self._total_and_count(each) for each in self._users_loss.batches or [batch]]
        return torch.stack([total.view(()) for total, count in terms if count]).sum() / sum(count for _, count in terms)

    def results(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        # A loss may need gradients inside, and may be what draws the random numbers.
        with torch.enable_grad():
            loss = self.loss(batch).detach()
        return [*super().results(batch), loss]

    def _total_and_count(self, batch: dict[str, Any]) -> tuple[torch.Tensor, float]:
        if (function := self._users_loss.function) is None:
            return self.call(batch)["loss"], 1.0
        with contextlib.ExitStack() as undo:
            for plain in (self, *self.teachers):
                plain._borrow_hooks(undo)
            output = self.call(batch)
            for plain in (self, *self.teachers):
                plain._stand_in(undo)
            with self.running():
                loss = function(output, Batch(self.own_copy(batch), self._users_loss.config))
        return (loss[0], float(loss[1])) if isinstance(loss, tuple | list) else (loss, 1.0)

    def _borrow_hooks(self, undo: contextlib.ExitStack) -> None:
        """Show the activations to the hooks that were put on the split model, which may keep them for the loss.

        The hooks get copies, and what they return is dropped. So one that changes the split model's results fails.
        """
        for module, twin in _namesakes(self._split.module, self.model):
            for kind in ("forward_pre_hook", "forward_hook"):
                for key, hook in getattr(module, f"_{kind}s").items():
                    # The copy has the hooks from before `parallelize`, under the same keys.
                    if is_users(hook) and key not in getattr(twin, f"_{kind}s"):
                        with_kwargs = key in getattr(module, f"_{kind}s_with_kwargs")
                        register = getattr(twin, f"register_{kind}")
                        undo.enter_context(register(functools.partial(_show, hook, module), with_kwargs=with_kwargs))

    def _stand_in(self, undo: contextlib.ExitStack) -> None:
        """Answer the calls of the split model and of its modules, and take the place of its weights."""
        for module, twin in [(self._split, self.model), *_namesakes(self._split.module, self.model)]:
            # These go past the split module's hooks and compiled code. PEFT may swap the `forward` again.
            calls = {"_call_impl": functools.partial(_call_forward, module), "_compiled_call_impl": None}
            calls["forward"] = functools.partial(self._answer, twin)
            if hasattr(twin, "generate"):
                calls["generate"] = functools.partial(self._answer, twin.generate)
            undo.enter_context(mock.patch.dict(vars(module), calls))
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        shards = self._split.module.named_parameters(remove_duplicate=False)
        undo.enter_context(_Substituting({id(shard): weights[name] for name, shard in shards if name in weights}))

    def _answer(self, call: Callable, /, *args: Any, gather: bool = False, **kwargs: Any) -> Any:
        """Make a call in the mode that the loss has put the split model in."""
        mode, module = self.mode, self._split.module
        self.set_mode(Mode(module.training, autocast_dtype(self.device), adapter_state(module)))
        try:
            with self.running():
                given = self.own_copy({"args": args, "kwargs": kwargs})
                return call(*given["args"], **given["kwargs"])
        finally:
            self.set_mode(mode)


def _namesakes(split: nn.Module, plain: nn.Module) -> list[tuple[nn.Module, Any]]:
    copies = dict(plain.named_modules())
    return [(module, copies[name]) for name, module in split.named_modules() if name in copies]


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def _show(hook: Callable, module: nn.Module, _copy: nn.Module, *values: Any) -> None:
    hook(module, *map_tensors(torch.clone, values))


class _Substituting(TorchFunctionMode):
    """Gives every operation the tensors in `substitutes` in place of those with these ids."""

    def __init__(self, substitutes: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda tensor: self._substitutes.get(id(tensor), tensor), (args, kwargs or {}))
        return func(*args, **kwargs)
