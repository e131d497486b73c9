"""A quantised checkpoint's weights, as the unquantised model would have to hold them to compute the same."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from parallelx.errors import Unsupported
from parallelx.models.four_bit import FOUR_BIT_TYPES, dequantise, import_bitsandbytes
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import lookup, output_dim, owner
from parallelx.models.weights import WeightSource


def is_bitsandbytes(quantisation: str | None) -> bool:
    return quantisation in (*FOUR_BIT_TYPES, "int8")


class DequantisedWeights(WeightSource):
    """transformers loads the checkpoint, which stays packed. Each weight is unpacked when it is read.

    4-bit weights are unpacked to `dtype`, or else to the one that they were quantised from. A checkpoint that is not
    stored quantised is loaded with the spec's `BitsAndBytesConfig`, or with the arguments `settings` for one.
    """

    def __init__(
        self,
        spec: ModelSpec,
        meta_model: nn.Module,
        dtype: torch.dtype | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        if is_bitsandbytes(spec.quantisation):
            import_bitsandbytes()
        self._meta, self._name, self._dtype = meta_model, spec.settings.name_or_path, dtype
        options: dict[str, Any] = {"device_map": "cpu"}
        if spec.quantises_on_loading:
            options["quantization_config"] = BitsAndBytesConfig(**settings or spec.four_bit_settings(meta_model))
        self._packed, missing = spec.from_pretrained(torch.float32, **options)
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
            weight = dequantise(values.data, state, self._dtype)
        else:
            # Whatever its format, a linear layer turns the identity into its weight.
            identity = torch.eye(wanted.shape[1 - dim])
            weight = (layer(identity) - layer(identity[:1] * 0)).T
        return weight.T if dim else weight

    @functools.cached_property
    def _stored(self) -> set[str]:
        return set(self._meta.state_dict())
