"""What a user's script may pass to a model under its layout."""

from collections.abc import Mapping
from typing import Any

from parallelx.data.batch import Batch, ModelInputs
from parallelx.errors import UserError
from parallelx.frontend.unrecorded import Refusing
from parallelx.models.randomness import Randomness
from parallelx.models.structure import transformers_model
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.pipeline.state import carries_state
from parallelx.planning.sketch import forward_parameters
from parallelx.utils.trees import leaves, tensors

# These bring no parameter into play that the example's forward did not.
_HARMLESS = {"labels", "start_positions", "end_positions", "attention_mask", "position_ids", "token_type_ids"}
_HARMLESS |= {"decoder_input_ids", "decoder_attention_mask", "cache_position", "logits_to_keep", "next_sentence_label"}


class InputRules:
    def __init__(self, model: ParallelModel, example: ModelInputs) -> None:
        self._model, self._inner = model, transformers_model(model.module)
        self._accepted = forward_parameters(self._inner)
        self._planned = set(example) | _HARMLESS
        self._may_skip_layers = (model.plan.pipeline or model.is_sharded) and Randomness(model.module).skips_layers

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
                "LayerDrop skips layers at random, which pipeline stages and FSDP's ranks cannot agree on. "
                "Set it to 0 in the config."
            )
        if model.stages is None:
            return
        model.stages.sends_everything = any(
            self._asks_for(f"output_{x}", inputs) for x in ("hidden_states", "attentions")
        )
        new = [name for name, value in inputs.items() if name in self._accepted and _has_rows(value)]
        new = sorted(set(new) - self._planned)
        # One data rank may have images where another has none.
        if new := [name for each in model.mesh.data.gather_objects(new) for name in each] if is_local else new:
            raise UserError(f"The stages were planned without the input {new[0]}. Add it to example_inputs.")

    def check_trainable(self, batch: Mapping[str, Any], *, is_divided: bool) -> None:
        wanting = [name for name, value in batch.items() if any(each.requires_grad for each in tensors(value))]
        if wanting and is_divided:
            raise UserError(
                f"{wanting[0]} requires a gradient, and each piece of the batch would give it only a part. Detach it, "
                "or make what computes it a part of the model."
            )

    def for_pieces(self, inputs: Mapping[str, Any]) -> ModelInputs:
        """The inputs, for an output whose fields have names."""
        is_tuple = inputs.get("return_dict") is False or not self._inner.config.return_dict
        return {**inputs, "return_dict": True} if is_tuple else dict(inputs)

    def obstacle(self, batch: Batch) -> str | None:
        return "a cache holds all rows" if carries_state(batch) else None

    def _asks_for(self, option: str, inputs: Mapping[str, Any]) -> bool:
        holders = [inputs.get("generation_config"), getattr(self._inner, "generation_config", None), self._inner.config]
        values = [inputs.get(option), *(getattr(holder, option, None) or None for holder in holders)]
        return next((value is not False for value in values if value is not None), False)


def named_arguments(model: Any, args: tuple, inputs: ModelInputs) -> ModelInputs:
    """Positional arguments under the names that the model's `forward` gives them."""
    signatures = (list(forward_parameters(each).values())[1:] for each in (model, transformers_model(model)))
    lists = ([each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] for parameters in signatures)
    names = next(filter(None, lists), [])[: len(args)]
    if len(names) < len(args) or not inputs.keys().isdisjoint(names):
        raise TypeError(f"{type(model).__name__}.forward got too many positional arguments, or one of them twice.")
    return dict(zip(names, args, strict=True)) | inputs


def _has_rows(value: Any) -> bool:
    return any(each.ndim for each in tensors(value))
