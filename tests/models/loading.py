"""Compares what a rank loads from a folder with what `from_pretrained` does."""

import torch

from parallelx.config.schema import Layout, ModelConfig
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases
from parallelx.models.weights import weights_of
from parallelx.models.whole import whole_model
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.placement import Placement
from parallelx.planning.plan import Plan
from tests.helpers import twin_spec


def saved_twin(model_type, folder, config=None, **options):
    """Its stored buffers are not those that the constructor makes, so a loader that skips them shows."""
    model = whole_model(twin_spec(model_type, **config or {}), torch.float32)
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.add_(torch.rand(buffer.shape, generator=torch.Generator().manual_seed(0)) / 3)
    model.save_pretrained(folder, **options)
    return model


def folder_spec(folder, **settings):
    return ModelSpec(ModelConfig(name_or_path=str(folder), **settings))


def load_as_a_rank(spec, dtype, scratch):
    model = spec.meta_model(dtype)
    weights = weights_of(spec, model, scratch)
    placement = Placement(model, Plan(), Mesh(Layout(), torch.device("cpu")))
    placement.load_buffers(weights)
    placement.load(list(placement.places), weights)
    return model


def differences(spec, dtype, scratch):
    """Each way in which the two models differ. Tensors that the checkpoint lacks may differ in their values."""
    ours = load_as_a_rank(spec, dtype, scratch)
    theirs, info = spec.model_class.from_pretrained(spec.folder(), **spec.options(dtype), output_loading_info=True)
    found = []
    if (ties := list(aliases(ours).values())) != (expected := list(aliases(theirs).values())):
        found.append(f"ties: {[names for names in ties + expected if (names in ties) != (names in expected)]}")
    own, other = _tensors(ours), _tensors(theirs)
    found += [f"{name}: on one side only" for name in own.keys() ^ other.keys()]
    for name in (name for name in own if name in other):
        for aspect in ("dtype", "shape", "requires_grad"):
            if getattr(own[name], aspect) != getattr(other[name], aspect):
                found.append(f"{name}: {aspect} {getattr(own[name], aspect)}, not {getattr(other[name], aspect)}")
        if name not in info["missing_keys"] and not torch.equal(own[name], other[name]):
            found.append(f"{name}: values")
    if ours.can_generate() and ours.generation_config.to_dict() != theirs.generation_config.to_dict():
        found.append("generation settings")
    return found


def _tensors(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
