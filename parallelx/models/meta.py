"""Builds a model without its weights, and does to it what `from_pretrained` does besides filling it.

Each decision is transformers' own: its dtype plan, its initialiser, its `tie_weights`.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import build_glob_alternation
from transformers.initialization import no_init_weights, no_tie_weights

from parallelx.models.contents import Contents
from parallelx.models.structure import aliases, assign, lookup, owner, stored_buffers
from parallelx.models.weightless import constructing, fill_meta_buffers, parameters_on_meta


def build_meta_model(
    construct: Callable[[], PreTrainedModel],
    dtype: torch.dtype,
    seed: int,
    contents_of: Callable[[PreTrainedModel], Contents] | None = None,
    *,
    keep_vectors: bool = False,
) -> PreTrainedModel:
    """Construct a model with its parameters on the meta device. Buffers stay real, since no checkpoint has them all.

    Given `contents_of`, the model is left as `from_pretrained` would leave it after loading that checkpoint.
    With `keep_vectors`, parameters of at most one dim are real too.
    """
    with constructing(seed):
        with parameters_on_meta(keep_vectors), contextlib.ExitStack() as deferred:
            if contents_of:
                # `from_pretrained` puts these off until it has loaded.
                deferred.enter_context(no_init_weights())
                deferred.enter_context(no_tie_weights())
            model = construct()
        fill_meta_buffers(model)
        if contents_of:
            follow_checkpoint(model, contents_of(model), dtype)
        else:
            widen_fragile_tensors(model, dtype)
    return model.eval()


def follow_checkpoint(model: PreTrainedModel, contents: Contents, dtype: torch.dtype) -> None:
    """Give a model that is not yet initialised or tied the loaded one's dtypes, buffers, frozen parts and ties."""
    is_fragile = _fragile_test(model, dtype)
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        value = tensor.detach().float() if name in contents.keys and is_fragile(name) else tensor.detach()
        # Loading makes a new parameter for each name, so it thaws any that the model's constructor froze.
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(*owner(model, name), nn.Parameter(value, value.is_floating_point()) if is_parameter else value)
        lookup(model, name)._is_hf_initialized = name in contents.keys  # type: ignore[attr-defined]
    versions = {name: lookup(model, name)._version for name in contents.keys}
    # This computes the buffers that no checkpoint holds, under the default dtype and not the model's.
    model.initialize_weights()
    # A few models write into loaded tensors here, so theirs cannot be read in place.
    contents.converted |= {name for name, version in versions.items() if lookup(model, name)._version != version}
    _tie(model, contents, missing=state.keys() - contents.keys.keys())


def widen_fragile_tensors(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Cast to float32 the tensors that `from_pretrained` would keep in it, had they come from a checkpoint."""
    is_fragile = _fragile_test(model, dtype)
    for name, names in aliases(model).items():
        if is_fragile(name):
            assign(model, names, model.get_parameter(name).detach().float())
    for name, buffer in stored_buffers(model).items():
        if is_fragile(name):
            setattr(*owner(model, name), buffer.float())


def _fragile_test(model: PreTrainedModel, dtype: torch.dtype) -> Callable[[str], bool]:
    """A test for the names that stay in float32 when the model is loaded in `dtype`."""
    patterns = list(model._get_dtype_plan(dtype))
    alternation = build_glob_alternation(patterns)[0] if patterns else None
    return lambda name: bool(alternation and alternation.search(name))


def _tie(model: PreTrainedModel, contents: Contents, missing: set[str]) -> None:
    """Run `tie_weights`, which leaves two stored tensors apart if their values differ.

    It compares stand-ins: vectors as long as the tensors, and equal exactly where the stored tensors are.
    """
    names = list(dict.fromkeys(name for pair in model.all_tied_weights_keys.items() for name in pair))
    originals = {name: lookup(model, name) for name in names}
    stood_for: dict[int, tuple[nn.Parameter, torch.Tensor]] = {}
    for name, original in originals.items():
        if isinstance(original, nn.Parameter):
            first = next(at for at, other in enumerate(names) if contents.are_equal(name, other, original.dtype))
            stand_in = nn.Parameter(torch.full(original.shape[:1], float(first)))
            stood_for[id(stand_in)] = stand_in, original
            setattr(*owner(model, name), stand_in)
    model.tie_weights(missing_keys=missing, recompute_mapping=False)
    for name in names:
        if found := stood_for.get(id(lookup(model, name))):
            setattr(*owner(model, name), found[1])
