"""What a user's script may pass to a model under its layout."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from parallelx.api.guards.outputs import Refusing
from parallelx.data.batch import Batch, ModelInputs
from parallelx.errors import UserError
from parallelx.models.calls import forward_parameters, positional_names
from parallelx.models.randomness import Randomness
from parallelx.models.structure import rescaled_past, transformers_model
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.pipeline.cache import STATE_ARGUMENTS, carries_state
from parallelx.utils.trees import leaves, tensors

# These bring no parameter into play that the example's forward did not.
_HARMLESS = {"labels", "start_positions", "end_positions", "attention_mask", "position_ids", "token_type_ids"}
_HARMLESS |= {"decoder_input_ids", "decoder_attention_mask", "cache_position", "logits_to_keep", "next_sentence_label"}
RESCALED_POSITIONS = "the model scales its rotary positions by the longest row that it is given"


class InputRules:
    """Checks each call's inputs against the layout, and against the example that the model was planned with."""

    def __init__(self, model: ParallelModel, example: ModelInputs) -> None:
        self._model, self._inner = model, transformers_model(model.module)
        self._accepted = forward_parameters(self._inner)
        self._tables = _tables(Batch(example, self._inner.config))
        self._planned = {*example, *_HARMLESS, *STATE_ARGUMENTS}
        self._may_skip_layers = (model.plan.pipeline or model.runs_in_step) and Randomness(model.module).skips_layers

    def check(self, inputs: Mapping[str, Any], *, is_local: bool) -> None:
        """Refuse what the layout would get wrong, and have the stages send what this call asks for."""
        model, plan = self._model, self._model.plan
        for leaf in leaves(dict(inputs)):
            if isinstance(leaf, Refusing):
                leaf.refuse()
        if plan.tensor and self._asks_for("output_attentions", inputs):
            raise UserError("output_attentions would give only one rank's heads under a tensor split. Turn it off.")
        if self._may_skip_layers and model.module.training and Randomness(model.module).skips_layers:
            raise UserError(
                "LayerDrop skips layers at random, which stages, FSDP's ranks and expert ranks cannot agree on. "
                "Set it to 0 in the config."
            )
        if model.stages is None:
            return
        options = ("output_hidden_states", "output_attentions")
        model.stages.sends_everything = any(self._asks_for(option, inputs) for option in options)
        unplanned = (inputs.keys() & self._accepted.keys()) - self._planned
        new = sorted(name for name in unplanned if any(each.ndim for each in tensors(inputs[name])))
        if is_local:
            # One data rank may have images where another has none.
            new = [name for each in model.mesh.data.gather_objects(new) for name in each]
        if new:
            raise UserError(f"The stages were planned without the input {new[0]}. Add it to example_inputs.")

    def check_trainable(self, batch: Mapping[str, Any], *, is_divided: bool) -> None:
        """Refuse inputs that require a gradient in a step that runs in micro-batches."""
        wanting = [name for name, value in batch.items() if any(each.requires_grad for each in tensors(value))]
        if wanting and is_divided:
            raise UserError(
                f"{wanting[0]} requires a gradient, and each micro-batch would give it only a part. Detach it, "
                "or make what computes it a part of the model."
            )

    def for_microbatches(self, inputs: Mapping[str, Any]) -> ModelInputs:
        """The inputs with `return_dict` on, since the micro-batches' outputs are joined by their fields' names."""
        is_tuple = inputs.get("return_dict") is False or not self._inner.config.return_dict
        return {**inputs, "return_dict": True} if is_tuple else dict(inputs)

    def obstacle(self, batch: Batch, *, is_local: bool) -> str | None:
        """Why the batch must run whole, where that is not to be seen from a few short rows of it."""
        if carries_state(batch):
            return "a cache holds all rows"
        positions = batch.get("position_ids")
        tokens = batch.get("input_ids", batch.get("inputs_embeds"))
        length = 0
        if positions is not None:
            length = int(positions.max()) + 1
        elif tokens is not None:
            length = tokens.shape[1]
        if (is_local or positions is not None) and length > rescaled_past(self._inner):
            return RESCALED_POSITIONS
        # A table, such as a weight for each class, looks like rows in a batch that happens to be as long.
        tables = _tables(batch)
        self._tables |= tables
        shapes = {(name, value.shape) for name, value in batch.items() if isinstance(value, torch.Tensor)}
        names = sorted(name for name, _ in shapes & (self._tables - tables))
        return next((f"{name} did not have one entry for each row in an earlier batch" for name in names), None)

    def _asks_for(self, option: str, inputs: Mapping[str, Any]) -> bool:
        holders = [inputs.get("generation_config"), getattr(self._inner, "generation_config", None), self._inner.config]
        values = [inputs.get(option), *(getattr(holder, option, None) or None for holder in holders)]
        return next((value is not False for value in values if value is not None), False)


def check_step_arguments(batch: Any, loss_fn: Any, accumulate: Any, autocast: Any, loss_scale: Any = 1.0) -> None:
    if not isinstance(batch, Mapping):
        raise UserError(f"A batch is a dict of the model's keyword arguments, not a {type(batch).__name__}.")
    if loss_fn is not None and not callable(loss_fn):
        raise UserError(f"loss_fn={loss_fn!r} is not a function. Pass one that takes the output and the batch.")
    if not isinstance(accumulate, numbers.Integral) or accumulate < 1:
        raise UserError(f"accumulate={accumulate!r} is not a number of micro-batches. Pass a whole number from 1.")
    if autocast and not isinstance(autocast, torch.dtype):
        raise UserError(f"autocast={autocast!r} is not a dtype. Pass torch.bfloat16, torch.float16 or None.")
    if not 0 < loss_scale < math.inf:
        raise UserError(f"loss_scale={loss_scale!r} would lose the gradients. Pass a positive, finite number.")


def named_arguments(model: Any, args: tuple, inputs: ModelInputs) -> ModelInputs:
    """Positional arguments under the names that the model's `forward` gives them."""
    lists = (positional_names(type(each).forward) for each in (model, transformers_model(model)))
    names = next(filter(None, lists), [])[: len(args)]
    if len(names) < len(args) or not inputs.keys().isdisjoint(names):
        raise TypeError(f"{type(model).__name__}.forward got too many positional arguments, or one of them twice.")
    return dict(zip(names, args, strict=True)) | inputs


def _tables(batch: Batch) -> set[tuple[str, torch.Size]]:
    """The tensors that have neither a row for each example nor one for all, with their shapes."""
    others = [name for name in batch if batch.row_dim(name) is None and not batch.is_option(name)]
    others = [name for name in others if name not in batch.media_names]
    return {(name, batch[name].shape) for name in others if torch.is_tensor(batch[name])}
