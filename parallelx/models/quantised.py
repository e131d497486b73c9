"""A quantised checkpoint's weights, as the unquantised model would have to hold them to compute the same."""

import functools
import sys
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported, import_extra
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import lookup, output_dim, owner
from parallelx.models.weights import WeightSource


def quantisation_of(config: Any) -> str | None:
    """Such as "nf4", "int8" or "gptq". None if the checkpoint is not quantised."""
    settings = getattr(config, "quantization_config", None) or {}
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    return "int8" if settings.get("load_in_8bit") else settings.get("quant_method")


def is_bitsandbytes(quantisation: str | None) -> bool:
    return quantisation in ("nf4", "fp4", "int8")


class DequantisedWeights(WeightSource):
    """transformers loads the checkpoint, which stays packed. Each weight is unpacked when it is read."""

    def __init__(self, spec: ModelSpec, meta_model: nn.Module) -> None:
        if is_bitsandbytes(quantisation_of(spec.config)):
            import_extra("bitsandbytes", "quantization", "A checkpoint in 4 or 8 bits")
        self._meta, self._name = meta_model, spec.settings.name_or_path
        self._packed, missing = spec.from_pretrained(torch.float32, device_map="cpu")
        self.missing = [name for name, _ in meta_model.named_parameters() if name in missing]

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def is_packed(self, name: str) -> bool:
        values = getattr(*owner(self._packed, name), None)
        is_plain = isinstance(values, torch.Tensor) and type(values.data) is torch.Tensor and values.itemsize > 1
        return not (is_plain and values is not None and values.shape == lookup(self._meta, name).shape)

    @torch.no_grad()
    def read(self, name: str) -> torch.Tensor:
        (layer, attribute), wanted = owner(self._packed, name), lookup(self._meta, name)
        values: Any = getattr(layer, attribute, None)
        if not self.is_packed(name):
            return values.detach()
        if attribute != "weight" or (dim := output_dim(owner(self._meta, name)[0])) is None:
            raise Unsupported(f"{name} of {self._name} is quantised, and only a linear layer's weight can be unpacked.")
        if state := getattr(values, "quant_state", None):
            weight = sys.modules["bitsandbytes.functional"].dequantize_4bit(values.data, state)
        else:
            # Whatever its format, a linear layer turns the identity into its weight.
            identity = torch.eye(wanted.shape[1 - dim])
            weight = (layer(identity) - layer(identity[:1] * 0)).T
        return weight.T if dim else weight

    @functools.cached_property
    def _stored(self) -> set[str]:
        return set(self._meta.state_dict())
