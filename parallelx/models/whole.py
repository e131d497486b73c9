"""Builds the unsplit model, with the job's weights."""

import torch
from transformers import PreTrainedModel

from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, assign
from parallelx.models.weights import RandomWeights
from parallelx.utils import progress


def whole_model(spec: ModelSpec, dtype: torch.dtype) -> PreTrainedModel:
    """A pretrained model comes from transformers' own loader, so the reference shares no reading code with ranks."""
    if spec.pretrained:
        model, missing = spec.from_pretrained(dtype)
    else:
        model = spec.meta_model(dtype)
        missing = set(aliases(model))
    random = RandomWeights(model, spec.seed)
    for name, names in aliases(model).items():
        if name in missing:
            assign(model, names, random.read(name).to(model.get_parameter(name).dtype))
            progress.report()
    return model
