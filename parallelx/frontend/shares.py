"""Stops a rank's share of a model from being saved, copied, wrapped or rebuilt as if it were the whole."""

import functools
import weakref
from typing import Any

from torch import nn

from parallelx.errors import UserError
from parallelx.frontend.state_dicts import check_shards, loading_shards
from parallelx.frontend.unrecorded import Refusing
from parallelx.models.structure import block_names, has_parameters, join, owner, transformers_model
from parallelx.parallel.comm.group import Group
from parallelx.parallel.model import ParallelModel
from parallelx.planning.plan import Split
from parallelx.sequence.mixers import is_planned
from parallelx.utils.hooks import changing_hooks

_BEFORE = "Do that before parallelize."
_SHARE = "This is one rank's share of the model"
_REFUSED_METHODS = {
    "save_pretrained": f"{_SHARE}. Call save_pretrained on what parallelize returned.",
    "resize_token_embeddings": f"{_SHARE}, which cannot be resized. {_BEFORE}",
    "resize_position_embeddings": f"{_SHARE}, which cannot be resized. {_BEFORE}",
    "merge_and_unload": f"{_SHARE}. Save the adapter, and merge it into a plain model.",
    "merge_adapter": f"{_SHARE}. Save the adapter, and merge it into a plain model.",
    "unload": f"{_SHARE}. Use disable_adapter() for the base model's outputs.",
    "__deepcopy__": f"{_SHARE}, and a copy would keep using its weights. Copy it before parallelize, and split both.",
}
_STATE_DICT = (
    f"{_SHARE}, so its state_dict would pass parts for whole tensors. Use parallelx.save_checkpoint and "
    "load_checkpoint, or dict(model.whole_parameters())."
)
OTHER_TRAINERS = Refusing(
    "Trainer, accelerate and DistributedDataParallel divide and sum on their own, and cannot drive a model that "
    "parallelize has split. Train it with model.step(batch) in a loop of your own."
)

_SPLIT: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_split(model: nn.Module) -> bool:
    return any(module in _SPLIT for module in model.modules())


def guard_split_model(model: ParallelModel) -> None:
    """Make the methods that need the whole model raise. FSDP's own `state_dict` is left, as DTensors are right."""
    _SPLIT.add(model.module)
    inner = transformers_model(model.module)
    # PEFT has a tuner between its own model and that of transformers.
    wrappers = [] if inner is model.module else [model.module, model.module.base_model]
    for module in [*wrappers, inner]:
        vars(module)["_ddp_params_and_buffers_to_ignore"] = OTHER_TRAINERS
        for name, message in _REFUSED_METHODS.items():
            if hasattr(module, name) or name == "__deepcopy__":
                vars(module)[name] = Refusing(message)
    if model.plan.divides_weights:
        _count_whole_parameters(model)
        _refuse_state_dicts(model)
    elif model.is_sharded:
        model.module.register_load_state_dict_pre_hook(functools.partial(_check_shards, model.mesh.world))


def _refuse_state_dicts(model: ParallelModel) -> None:
    refuse = functools.partial(Refusing(_STATE_DICT).refuse)
    places, held = model.placement.places, model.placement.held
    parts = [alias for name, place in places.items() if place.is_cut or name not in held for alias in place.names]
    for module in {model.module, *(owner(model.module, name)[0] for name in parts)}:
        module.register_state_dict_pre_hook(refuse)
        module.register_load_state_dict_pre_hook(refuse)
        vars(module)["__deepcopy__"] = Refusing(_REFUSED_METHODS["__deepcopy__"])


def structure_of(model: ParallelModel) -> dict[str, Any]:
    """What the split relies on, by name: each module and shape, and the `forward` and hooks of the split layers."""
    root, plan = model.module, model.plan
    found: dict[str, Any] = {name or "the model": id(module) for name, module in root.named_modules()}
    found |= {name: parameter.shape for name, parameter in root.named_parameters()}
    if plan.tensor:
        for split in plan.tensor.splits:
            for scope in split.scopes:
                found |= _structure_of_split(root, split, scope)
    divided = block_names(root) if model.mesh.layout.sequence else []
    if plan.context:
        for block in plan.context.by_block():
            divided += [name for name, _ in root.get_submodule(block).named_modules(prefix=block)]
    for name in divided:
        # These would see one rank's positions.
        inner = root.get_submodule(name)
        found[f"A hook of {name}"] = changing_hooks(inner._forward_hooks | inner._forward_pre_hooks)
        forward = vars(inner).get("forward")
        found[f"The forward of {name}"] = id(None if is_planned(forward) else forward)
    if plan.pipeline:
        found["The model's forward"] = id(vars(transformers_model(root)).get("forward"))
    if plan.pipeline or model.is_sharded:
        found["The dtype"] = next((parameter.dtype for parameter in root.parameters()), None)
    return found


def _structure_of_split(root: nn.Module, split: Split, scope: str) -> dict[str, Any]:
    """The forwards and hooks that would see only one rank's features."""
    found: dict[str, Any] = {}
    for name in [*split.columns, split.row or ""]:
        layer = root.get_submodule(join(scope, name))
        hooks = layer._forward_pre_hooks if name == split.row else layer._forward_hooks
        forward = id(vars(layer).get("forward"))
        found[f"The forward or a hook of {join(scope, name)}"] = forward, changing_hooks(hooks) if name else []
    if split.kind == "paired":
        # The activations between the layers.
        for name, inner in root.get_submodule(scope).named_modules(prefix=scope):
            if not inner._modules and not has_parameters(inner):
                found[f"A hook of {name}"] = changing_hooks(inner._forward_hooks | inner._forward_pre_hooks)
    return found


def refuse_change(before: dict[str, Any], now: dict[str, Any]) -> None:
    changed = next(name for name in {**now, **before} if before.get(name) != now.get(name))
    raise UserError(f"{changed} was changed after the model was split, which its plan does not cover. {_BEFORE}")


def _count_whole_parameters(model: ParallelModel) -> None:
    """Have transformers' and PEFT's own counts be those of the unsplit model."""
    root, places = model.module, model.placement.places

    def num_parameters(only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        return sum(
            places[name].shape.numel()
            for name, parameter in root.named_parameters()
            if parameter.requires_grad or not only_trainable
            if not (exclude_embeddings and isinstance(owner(root, name)[0], nn.Embedding))
        )

    vars(transformers_model(root))["num_parameters"] = num_parameters
    if hasattr(root, "get_nb_trainable_parameters"):
        vars(root)["get_nb_trainable_parameters"] = lambda: (num_parameters(only_trainable=True), num_parameters())


def _check_shards(world: Group, _: nn.Module, state: dict[str, Any], *__: Any) -> None:
    with loading_shards(world):
        check_shards(state, None)
