"""Builds the unsplit model, with the job's weights."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import PreTrainedModel

from parallelx.models import lora
from parallelx.models.deferred import Deferred, copies_deferred, defer_only_blocks, values_of
from parallelx.models.new_adapter import NewAdapterWeights
from parallelx.models.quantised import DequantisedWeights
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, assign, owner, stored_buffers
from parallelx.models.weights import FourBitWeights, RandomWeights, initial_weights
from parallelx.utils import progress


def whole_model(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Build the unsplit model on the CPU.

    A pretrained model comes from transformers' own loader, so the reference shares no reading code with ranks.
    It holds 4-bit weights dequantised.
    """
    if spec.adapter:
        return _adapted(spec, whole_model(spec.base, dtype))
    if spec.is_4_bit or not spec.pretrained:
        model = deferred_model(spec, dtype)
        for name, names in aliases(model).items():
            assign(model, names, values_of(model.get_parameter(name)).detach())
            progress.report()
        return model
    model, missing = spec.from_pretrained(dtype)
    _fill_gaps(spec, model, missing)
    return model


def deferred_model(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """Like `whole_model` for a spec without an adapter, but the blocks' weights are read or drawn for each use."""
    if not spec.pretrained:
        model = spec.meta_model(dtype)
        _defer_parameters(model, FourBitWeights(RandomWeights(model, spec.seed), model).read)
    elif spec.is_4_bit:
        model, missing = dequantised_model(spec, dtype)
        _fill_gaps(spec, model, missing)
    else:
        with copies_deferred():
            model = whole_model(spec, dtype)
    defer_only_blocks(model)
    return model


def dequantised_model(
    spec: ModelSpec, dtype: torch.dtype, settings: dict[str, Any] | None = None
) -> tuple[PreTrainedModel, list[str]]:
    """The model with plain layers and deferred weights, which transformers has loaded in 4 bits; and those it missed.

    `settings` replace the spec's own arguments for `BitsAndBytesConfig`.
    """
    model = spec.meta_model(dtype)
    weights = DequantisedWeights(spec, spec.meta_model(dtype), torch.float32, settings)
    _defer_parameters(model, weights.read)
    for name, buffer in stored_buffers(model).items():
        setattr(*owner(model, name), weights.read(name).to(buffer.dtype))
    return model, weights.missing


def _defer_parameters(model: PreTrainedModel, read: Callable[[str], torch.Tensor]) -> None:
    def values(name: str, dtype: torch.dtype) -> torch.Tensor:
        return read(name).to(dtype).contiguous()

    for name, names in aliases(model).items():
        like = model.get_parameter(name)
        assign(model, names, Deferred(like, functools.partial(values, name, like.dtype)))


def _fill_gaps(spec: ModelSpec, model: PreTrainedModel, missing: Collection[str]) -> None:
    """transformers has filled them too, but with draws that differ from process to process."""
    initial = initial_weights(spec, missing) if missing else {}
    for name, names in aliases(model).items():
        if name in missing:
            assign(model, names, initial[name].to(model.get_parameter(name).dtype))
            progress.report()


def _adapted(spec: ModelSpec, model: PreTrainedModel) -> PreTrainedModel:
    if folder := spec.adapter_folder:
        lora.with_saved_lora(model, folder)
    else:
        lora.with_lora(model, spec.lora_config(model))
    spec.finish_adapting(model)
    if not folder:
        first = NewAdapterWeights(model, spec.seed, model.get_parameter)
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.data.copy_(first.read(name))
    elif spec.target.trains:
        # The first load has rounded the layers that train whole to the base's dtype, and they are wider now.
        lora.reload_weights(model, folder)
    return model
