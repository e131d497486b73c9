"""The reference: the script's model class, built anew from its config, with the weights that the ranks had."""

import copy
import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.check.record import Model, Parameter, Recipe, WholeTensor
from parallelx.check.replay.recorded import RecordedStep
from parallelx.data.batch import IGNORED_LABEL, Batch
from parallelx.errors import Unsupported, first_line
from parallelx.models.calls import without_cache
from parallelx.models.meta import build_meta_model
from parallelx.models.randomness import Randomness
from parallelx.models.structure import aliases, ancestors, assign, block_names, lookup
from parallelx.verdict.reference.model import Precision, ReferenceModel, main_dtype, weightless_copy
from parallelx.verdict.reference.reference import Reference, ReferenceSize

# TRL's forward takes these, and then returns the labels' log-probabilities in place of the logits.
_FUSED_HEAD = ("fused_lm_head", "router_aux_loss_coef")


def meta_model(model: Model, seed: int = 0) -> Any:
    """The model as its class builds it, without weights."""
    assert model.recipe is not None
    try:
        recipe: Recipe = pickle.loads(model.recipe)
        built = build_meta_model(functools.partial(_construct, recipe), torch.float32, seed)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unsupported(f"No plain {model.name} can be built from the script's config ({cause}).") from error
    Randomness(built).switch(on=False)
    return built


def _construct(recipe: Recipe) -> Any:
    model = recipe.kind(recipe.config, *recipe.arguments, **recipe.keywords)
    vars(model).update({name: each for name, each in recipe.attributes.items() if name != "training"})
    for name, config in recipe.adapters.items():
        import peft

        if isinstance(getattr(config, "init_lora_weights", None), str):
            # Such an initialisation reads weights. Its outcome is in those that were recorded.
            config.init_lora_weights = True
        if recipe.peft_kind is None:
            peft.inject_adapter_in_model(config, model, name)
        elif isinstance(model, recipe.peft_kind):
            model.add_adapter(name, config)
        else:
            model = recipe.peft_kind(model, config, name)
    for name, module in model.named_modules():
        if name in recipe.padding_indices:
            module.padding_idx = recipe.padding_indices[name]
    return model


def check_structure(meta: nn.Module, model: Model, parameters: Mapping[str, Parameter], index: int) -> None:
    """Refuse a model that is not the one that its config describes. A head may have been given another size."""
    own = {alias: each for each in parameters.values() for alias in each.aliases[index]}
    plain, blocks = dict(meta.named_parameters(remove_duplicate=False)), set(block_names(meta))
    if odd := sorted(own.keys() ^ plain.keys()):
        side = "lacks" if odd[0] in plain else "has the added"
        raise Unsupported(
            f"The script's {model.name} {side} parameter {odd[0]}, so no plain model can be built from its config. "
            "Layers that are added, swapped or removed, as in another engine's pipeline, cannot be watched."
        )
    for name, each in own.items():
        if each.weight.shape != plain[name].shape and not blocks.isdisjoint(ancestors(name)):
            raise Unsupported(
                f"{name} has the shape {each.weight.shape}, and by the config {tuple(plain[name].shape)}. Weights "
                "that are cut by hand, or packed, cannot be watched."
            )


def untied(meta: nn.Module, model: Model, parameters: Mapping[str, Parameter], index: int) -> list[str] | None:
    """Names that the config ties, and that are separate parameters of one shape.

    transformers itself leaves apart those that a checkpoint has with different values.
    """
    own = {alias: each for each in parameters.values() for alias in each.aliases[index]}
    for first, *others in aliases(meta).values():
        for other in (name for name in others if own[name] is not own[first]):
            if own[first].trains and own[other].trains and own[other].weight.shape == own[first].weight.shape:
                is_listed = any(name.endswith(tuple(model.tied_keys)) for name in (first, other))
                if is_listed or own[other].weight.equals(own[first].weight):
                    return [first, other]
    return None


def take_shapes(meta: nn.Module, parameters: Mapping[str, Parameter], index: int) -> None:
    """Give `meta` the script's shapes and ties."""
    for each in parameters.values():
        assign(meta, each.aliases[index], torch.empty(each.weight.shape, device="meta"))


def changed_buffer(meta: nn.Module, model: Model, buffers: Mapping[str, WholeTensor]) -> tuple[str, bool] | None:
    """A buffer that is computed from the config, such as the rotary frequencies, and has other values on the ranks.

    Also returns whether those are so far off that they look like uninitialised memory.
    """
    stored = meta.state_dict(keep_vars=True)
    for name, expected in meta.named_buffers():
        if name not in stored and name in buffers and buffers[name].shape == expected.shape:
            found = buffers[name]().double()
            is_same = torch.allclose(found, expected.double(), 2**-7, 2**-24, equal_nan=True)
            if not is_same and lookup(meta_model(model, seed=1), name).equal(expected):
                ratios = (found / expected)[expected != 0]
                return name, not ((ratios > 1e-3) & (ratios < 1e3)).all()
    return None


def script_reference(meta: Any, index: int, step: RecordedStep, factors: tuple[int, ...], folder: Path) -> Reference:
    """The reference for one of the script's models, with the weights, buffers and dtypes that it had in `step`."""
    parameters, usage = step.parameters_of(index), step.first.usage
    device = torch.device("cuda" if usage and usage.device.startswith("cuda") else "cpu")
    if step.rounding != step.dtype:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    meta = copy.deepcopy(meta)
    for name, each in parameters.items():
        meta.get_parameter(name).requires_grad_(each.trains)
        assign(meta, each.aliases[index], torch.empty(each.weight.shape, dtype=each.dtype, device="meta"))
    weights = {alias: each.weight for each in parameters.values() for alias in each.aliases[index]}
    example = next((call.inputs() for call in step.calls_of(0, index) if not call.missing), {})
    budget = ReferenceSize(meta, example).budget(device, step.dtype)

    def build(precision: Precision) -> ScriptModel:
        model = weightless_copy(meta, step.first.buffers[index], precision)
        return ScriptModel(model, weights, main_dtype(model), precision, budget, folder)

    return Reference(build, step.dtype, step.rounding, budget, folder, factors)


class ScriptModel(ReferenceModel):
    """Takes the arguments that a script gave its own model, which may be meant for TRL's `forward`."""

    def call(self, inputs: Mapping[str, Any]) -> Any:
        output = super().call(model_inputs(inputs) | without_cache(self.model))
        if not inputs.get("fused_lm_head"):
            return output
        log_probs = _log_probs(output["logits"], shifted_labels(inputs).to(self.device))
        if output.get("aux_loss") is not None:
            return {**output, "log_probs": log_probs}
        count = inputs.get("num_items_in_batch") or max(1, Batch(inputs).count("shifted labels"))
        return {"loss": -log_probs.sum() / float(count), "log_probs": log_probs}


def model_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _FUSED_HEAD}


def shifted_labels(inputs: Mapping[str, Any]) -> torch.Tensor:
    """The label that each position of a causal model predicts."""
    return inputs["labels"][:, 1:] if inputs.get("shift_labels") is None else inputs["shift_labels"]


def _log_probs(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each label's log-probability, or 0. Like TRL it subtracts the log-sum-exp, which rounds more than a softmax."""
    wide = logits[:, : labels.shape[1]].to(torch.promote_types(logits.dtype, torch.float32))
    own = wide.gather(-1, labels.clamp(min=0)[..., None])[..., 0] - wide.logsumexp(-1)
    return own.masked_fill(labels == IGNORED_LABEL, 0)
