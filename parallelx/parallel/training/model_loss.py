"""A model's own loss, and how the losses of a batch's micro-batches make up that of the whole."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, TypedDict

import torch

from parallelx.data.batch import Batch, Targets
from parallelx.data.splitting import MicroBatch, join_outputs
from parallelx.models.structure import transformers_model
from parallelx.utils.internals import LOSS_FUNCTION
from parallelx.utils.scopes import temporarily

# The loss is a mean over some targets, or a sum, as it is when the model is given `num_items_in_batch`.
Reduction = Targets | Literal["sum"]


class MicroBatchResult(TypedDict):
    """A micro-batch's output, with all else that joining it to the others takes."""

    output: Any
    targets: int
    attention_mask: torch.Tensor | None
    # The arguments of each call of a replaced `loss_function`.
    loss_calls: list[Any]


class ModelLoss:
    """The loss of a transformers model on one batch, in up to three terms.

    The usual one is a mean or a sum, so each micro-batch's can be weighted. The others need the whole batch: a router's
    load-balancing loss is a product of two means, and a `loss_function` that the user has put in may be anything.
    """

    def __init__(self, model: Any, batch: Batch, reduction: Reduction = "labels") -> None:
        self._model, self.reduction = transformers_model(model), reduction
        self._function: Callable | None = vars(self._model).get(LOSS_FUNCTION)
        self._calls: list[Any] = []
        wanted = batch.get("output_router_logits")
        self._has_router = _setting(self._model, "output_router_logits") if wanted is None else wanted

    @property
    def needs_whole_batch(self) -> bool:
        return bool(self._has_router or self._function)

    def weight(self, microbatch: MicroBatch, total: Callable[[Targets], int]) -> float:
        """The weight of a micro-batch's loss: its fraction of all targets. A mean of means would be wrong."""
        if microbatch.is_filler:
            return 0.0
        if self.reduction == "sum":
            return 1.0
        return microbatch.batch.count(self.reduction) / total(self.reduction)

    def targets(self, microbatch: MicroBatch) -> int:
        return 1 if self.reduction == "sum" else microbatch.batch.count(self.reduction)

    def deferred(self) -> contextlib.AbstractContextManager:
        """Have a replaced `loss_function` return zero and keep its arguments, for `join` to call it with all."""

        def record(*args: Any, **kwargs: Any) -> torch.Tensor:
            self._calls.append((args, kwargs))
            given = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
            return torch.zeros((), device=next(given).device)

        return temporarily(self._model, **{LOSS_FUNCTION: record}) if self._function else contextlib.nullcontext()

    def result(self, microbatch: MicroBatch, output: Any, *, only_loss: bool = False) -> MicroBatchResult:
        """Wrap a micro-batch's output for `join`. Call this right after the micro-batch's forward.

        `only_loss` drops the outputs that the loss is not computed from.
        """
        calls, self._calls = self._calls, []
        if only_loss:
            output = {name: output[name] for name in ("loss", "aux_loss", "router_logits") if name in output}
        mask = microbatch.batch.get("attention_mask") if self._has_router else None
        return MicroBatchResult(output=output, targets=self.targets(microbatch), attention_mask=mask, loss_calls=calls)

    def join(self, results: list[MicroBatchResult]) -> Any:
        """The model's output for the rows of all micro-batches together. It is differentiable in theirs."""
        outputs = [result["output"] for result in results]
        if len(results) == 1 and not results[0]["loss_calls"]:
            return outputs[0]
        joined = join_outputs(outputs)
        scalars = [name for name, value in joined.items() if isinstance(value, torch.Tensor) and not value.ndim]
        for name in scalars:
            joined[name] = self._reduce(results, name)
        if "aux_loss" in scalars and (balance := self._load_balancing_loss(results, joined)) is not None:
            if "loss" in scalars:
                joined["loss"] = joined["loss"] + router_coefficient(self._model) * (balance - joined["aux_loss"])
            joined["aux_loss"] = balance
        for args, kwargs in join_outputs([result["loss_calls"] for result in results]):
            assert self._function is not None
            joined["loss"] = joined["loss"] + self._function(*args, **kwargs)
        return joined

    def _reduce(self, results: list[MicroBatchResult], name: str) -> torch.Tensor:
        """Sum or average one scalar over the micro-batches that have targets, since 0 x NaN is NaN."""
        counted = [result for result in results if result["targets"]]
        if not counted:
            return results[0]["output"][name]
        total = torch.stack([result["output"][name] * result["targets"] for result in counted]).sum()
        return total if self.reduction == "sum" else total / sum(result["targets"] for result in counted)

    def _load_balancing_loss(self, results: list[MicroBatchResult], joined: Any) -> torch.Tensor | None:
        """The router's loss over the whole batch, or None unless the model uses transformers' usual function."""
        modules = (sys.modules[base.__module__] for base in type(self._model).__mro__)
        function = next(filter(None, (vars(module).get("load_balancing_loss_func") for module in modules)), None)
        logits = joined.get("router_logits")
        top_k = _setting(self._model, "num_experts_per_tok")
        if not (function and logits and top_k) or len(inspect.signature(function).parameters) != 4:
            return None
        mask = join_outputs([result["attention_mask"] for result in results])
        return function(logits, _setting(self._model, "num_experts"), top_k, mask)


def router_coefficient(model: Any) -> float:
    """The weight of the router's load-balancing loss."""
    return _setting(model, "router_aux_loss_coef") or _setting(model, "aux_loss_coef") or 0.0


def _setting(model: Any, name: str) -> Any:
    values = (getattr(holder, name, None) for holder in (model, model.config, model.config.get_text_config()))
    return next((value for value in values if value is not None), None)
