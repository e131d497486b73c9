"""Builds the unsplit model, with the job's weights."""

import functools
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from parallelx.models import lora
from parallelx.models.deferred import Deferred, copies_deferred, defer_only_blocks
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, assign
from parallelx.models.weights import RandomWeights, initial_weights, new_lora_weight
from parallelx.utils import progress


def whole_model(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Build the unsplit model on the CPU.

    A pretrained model comes from transformers' own loader, so the reference shares no reading code with ranks.
    """
    if spec.adapter:
        return _adapted(spec, whole_model(spec.base, dtype))
    read: Callable[[str], torch.Tensor]
    if spec.pretrained:
        model, missing = spec.from_pretrained(dtype)
        if not missing:
            return model
        # transformers has filled the gaps too, but with draws that differ from process to process.
        read = initial_weights(spec, missing).__getitem__
    else:
        model = spec.meta_model(dtype)
        missing = set(aliases(model))
        read = RandomWeights(model, spec.seed).read
    for name, names in aliases(model).items():
        if name in missing:
            assign(model, names, read(name).to(model.get_parameter(name).dtype))
            progress.report()
    return model


def deferred_model(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Like `whole_model` for a spec without an adapter, but the blocks' weights are read or drawn for each use."""
    if spec.pretrained:
        with copies_deferred():
            model = whole_model(spec, dtype)
    else:
        model = spec.meta_model(dtype)
        weights = RandomWeights(model, spec.seed)

        def draw(name: str, dtype: torch.dtype) -> torch.Tensor:
            return weights.read(name).to(dtype)

        for name, names in aliases(model).items():
            like = model.get_parameter(name)
            assign(model, names, Deferred(like, functools.partial(draw, name, like.dtype)))
    defer_only_blocks(model)
    return model


def _adapted(spec: ModelSpec, model: PreTrainedModel) -> PreTrainedModel:
    if folder := spec.adapter_folder:
        lora.with_saved_lora(model, folder)
    else:
        lora.with_lora(model, spec.lora_config(model))
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.data.copy_(new_lora_weight(name, parameter.shape, spec.seed))
    spec.finish_adapting(model)
    if folder and spec.target.trains:
        # The first load has rounded the layers that train whole to the base's dtype, and they are wider now.
        lora.reload_weights(model, folder)
    return model
