"""Tensors that transformers makes from several stored ones as it loads, such as a layer's stack of experts."""

import copy
import functools
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from parallelx.errors import UserError, first_line
from parallelx.models.cut import Shard
from parallelx.models.spec import ModelSpec
from parallelx.models.stored import StoredWeights
from parallelx.models.structure import lookup


class FusedWeights:
    """Runs transformers' own converter for one tensor at a time, so that no more than that is ever whole."""

    def __init__(self, spec: ModelSpec, stored: StoredWeights, dtype: torch.dtype) -> None:
        self._spec, self._stored, self._dtype = spec, stored, dtype

    def read(self, name: str) -> torch.Tensor:
        model = self._model
        first, sources = self._spec.contents(model).fused[name]
        converter = copy.deepcopy(self._converters[sources[0].pattern])
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, self._stored.read(key).to(lookup(model, first).dtype))
        try:
            made = converter.convert(first, model=model, config=model.config)[name]
        except (RuntimeError, ValueError) as error:
            raise UserError(f"The checkpoint's tensors do not make up {name} ({first_line(error)}).") from error
        whole = made[0] if isinstance(made, list) else made
        if whole.shape != lookup(model, name).shape:
            raise self._spec.shape_mismatch(name)
        return whole

    def fill(self, name: str, shard: Shard) -> None:
        shard.copy_from(self.read(name))

    @functools.cached_property
    def _model(self) -> Any:
        """A meta model that is not split, from which the converters read shapes and head counts."""
        return self._spec.meta_model(self._dtype)

    @functools.cached_property
    def _converters(self) -> dict[str, Any]:
        converters = [each for each in get_model_conversion_mapping(self._model) if isinstance(each, WeightConverter)]
        return {pattern: each for each in converters for pattern in each.source_patterns}
