"""The reference: the script's model class, built anew from its config, with the weights that the ranks had."""

import copy
import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.check.record import Model, Parameter, RecordedStep, WholeTensor
from parallelx.check.replay.findings import ScriptFindings
from parallelx.data.batch import IGNORED_LABEL, Batch
from parallelx.errors import Unsupported, cause_of
from parallelx.models.calls import without_cache
from parallelx.models.meta import build_meta_model
from parallelx.models.randomness import Randomness
from parallelx.models.structure import aliases, ancestors, assign, block_names, lookup
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Precision, ReferenceModel, main_dtype, weightless_copy
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.reference.size import ReferenceSize

# TRL's forward takes these, and then returns the labels' log-probabilities in place of the logits.
_FUSED_HEAD = ("fused_lm_head", "router_aux_loss_coef")


def meta_model(model: Model, seed: int = 0) -> Any:
    """The model as its class builds it, without weights."""
    assert model.recipe is not None
    try:
        built = build_meta_model(pickle.loads(model.recipe), torch.float32, seed)
    except Exception as error:
        raise Unsupported(f"No plain {model.name} can be built from its config ({cause_of(error)}).") from error
    Randomness(built).switch(on=False)
    return built


def check_structure(meta: nn.Module, model: Model, own: Mapping[str, Parameter]) -> None:
    """Refuse a model that is not the one that its config describes. A head may have been given another size."""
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


def check_ties(meta: nn.Module, model: Model, own: Mapping[str, Parameter], findings: ScriptFindings) -> None:
    """Fail if names that the config ties are separate parameters of one shape.

    transformers itself leaves apart those that a checkpoint has with different values.
    """
    for first, *others in aliases(meta).values():
        for other in (name for name in others if own[name] is not own[first]):
            if own[first].trains and own[other].trains and own[other].weight.shape == own[first].weight.shape:
                is_listed = any(name.endswith(tuple(model.tied_keys)) for name in (first, other))
                if is_listed or own[other].weight.equals(own[first].weight):
                    seen = f"{first} and {other} are one weight by the config, and are trained as two."
                    return findings.fail("first weights", other, "untied weights", seen)


def check_buffers(meta: nn.Module, model: Model, buffers: Mapping[str, WholeTensor], findings: ScriptFindings) -> None:
    """Find a buffer that is computed from the config, such as the rotary frequencies, and has other values."""
    stored = meta.state_dict(keep_vars=True)
    for name, expected in meta.named_buffers():
        if name not in stored and name in buffers and buffers[name].shape == expected.shape:
            found = buffers[name]().double()
            is_same = torch.allclose(found, expected.double(), 2**-7, 2**-24, equal_nan=True)
            if not is_same and lookup(meta_model(model, seed=1), name).equal(expected):
                ratios = (found / expected)[expected != 0]
                looks_uninitialised = not ((ratios > 1e-3) & (ratios < 1e3)).all()
                seen = f"{name} does not have the values that the model computes from its config."
                # A script may rescale such a buffer on purpose. One that splits its weights has more likely lost it.
                if looks_uninitialised or model.setup.layout.get("zero") or model.setup.layout.get("tensor", 1) > 1:
                    return findings.fail("first weights", name, "lost buffers", seen)
                return findings.note(f"{seen} The replay took the script's.")


def script_references(
    meta: Any, index: int, step: RecordedStep, factors: tuple[int, ...], folder: Path
) -> list[Reference]:
    """The references to try for one of the script's models, with its weights, buffers and dtypes in `step`."""
    parameters, usage = step.parameters_of(index), step.first.usage
    device = torch.device(torch.device(usage.device).type if usage else "cpu")
    if step.rounding != step.dtype:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    meta = copy.deepcopy(meta)
    for name, each in parameters.items():
        meta.get_parameter(name).requires_grad_(each.trains)
        assign(meta, each.aliases[index], torch.empty(each.weight.shape, dtype=each.dtype, device="meta"))
    weights = {name: each.weight for name, each in parameters.items()}
    example = next((call.inputs() for call in step.calls_of(0, index) if not call.missing), {})

    def build(budget: ReferenceBudget, precision: Precision) -> ScriptModel:
        model = weightless_copy(meta, step.first.buffers[index], precision)
        return ScriptModel(model, weights, main_dtype(model), precision, budget, folder)

    return [
        Reference(functools.partial(build, budget), step.dtype, step.rounding, budget, folder, factors)
        for budget in ReferenceSize(meta, example).budgets_for_script(device, step.dtype)
    ]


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
