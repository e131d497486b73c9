"""Stops a rank's share of a model from being saved, copied, wrapped or rebuilt as if it were the whole."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from parallelx.api.guards.agreement import require_same
from parallelx.api.guards.inputs import named_arguments
from parallelx.api.guards.loss_rules import model_call
from parallelx.api.guards.optimizers import check_shards, loading_shards
from parallelx.api.guards.outputs import Refusing, unrecorded
from parallelx.api.guards.parameter_hooks import prepare_backward
from parallelx.api.guards.shard_guard import guards_are_lifted, guards_lifted
from parallelx.errors import UserError
from parallelx.models.structure import ancestors, block_names, has_parameters, join, owner, transformers_model
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.recovery import can_recover, failing_together
from parallelx.parallel.comm.together import wait_for_all
from parallelx.parallel.context.mixers import is_planned
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.training.step import refuse_on_one_stage
from parallelx.planning.plan import Split
from parallelx.utils.hooks import changing_hooks
from parallelx.utils.internals import in_backward
from parallelx.utils.scopes import temporarily

_BEFORE = "Do that before parallelize."
_SHARE = "This is one rank's shard of the model"
_REFUSED_METHODS = {
    "save_pretrained": f"{_SHARE}. Call save_pretrained on what parallelize returned.",
    "resize_token_embeddings": f"{_SHARE}, which cannot be resized. {_BEFORE}",
    "resize_position_embeddings": f"{_SHARE}, which cannot be resized. {_BEFORE}",
    "merge_and_unload": f"{_SHARE}. Save the adapter, and merge it into the unsplit model.",
    "merge_adapter": f"{_SHARE}. Save the adapter, and merge it into the unsplit model.",
    "unload": f"{_SHARE}. Use disable_adapter() for the base model's outputs.",
    "__deepcopy__": f"{_SHARE}, and a copy would keep using its weights. Copy it before parallelize, and split both.",
}
_STATE_DICT = (
    f"{_SHARE}, so its state_dict would hold shards in place of whole tensors. Use parallelx.save_checkpoint and "
    "load_checkpoint, or dict(model.whole_parameters())."
)
OTHER_TRAINERS = Refusing(
    "Trainer, accelerate and DistributedDataParallel shard batches and reduce gradients themselves, and cannot drive "
    "a model that parallelize has split. Train it with model.step(batch) in a loop of your own."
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
        for scope, split in plan.tensor.by_scope():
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


_NEEDS_ALL = (
    "model.module holds only a part of the model, so a call of it needs the ranks that hold the rest, and they "
    "have not come. Call it on every rank, after a dist.barrier() if some are much later, and use the output on those "
    "that want it."
)
_DIFFERENT_INPUTS = (
    "Ranks that hold parts of one model called it with different inputs. Call what parallelize returned: it keeps "
    "their samples alike, and can give each data rank its own rows."
)

# If set, it is told of each call of a split model or of its modules.
ON_CALL: contextvars.ContextVar[Callable[[Any], None] | None] = contextvars.ContextVar("on call", default=None)


class DirectCalls:
    """Hooks on `model.module` that check each direct call, which runs undivided on the rows that it is given.

    All ranks that hold parts of one copy of the model must make the call, and tensor and pipeline ranks must give it
    the same rows. Its output has gradients only under a purely tensor-parallel layout.
    """

    def __init__(self, model: ParallelModel, check: Callable[[Mapping[str, Any]], None]) -> None:
        self._model, self._check = model, check
        self._depth = 0
        self._stream = contextlib.ExitStack()
        if model.mesh.world.size > 1:
            for module in {model.module, transformers_model(model.module)}:
                vars(module)["_direct_calls"] = self
                module.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
                module.register_forward_hook(_leave, with_kwargs=True, always_call=True)
        if model.plan.divides_weights or model.is_sharded:
            self._wrap_calls()

    def __reduce__(self) -> tuple:
        """A copy of a whole model is a plain model, with no guard."""
        return type(None), ()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For the calls that the split model makes itself. A pipeline ends those early, past the closing hook."""
        self._announce()
        with temporarily(self, _depth=self._depth + 1):
            yield

    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._depth += 1
        refuse_on_one_stage()
        if self._depth > 1:
            return
        self._announce()
        inputs, mesh = named_arguments(module, args, kwargs), self._model.mesh
        self._check(inputs)
        for group in (mesh.tensor, mesh.pipeline):
            require_same(group, inputs, _DIFFERENT_INPUTS)
        if mesh.tensor.size > 1 and module.training:
            self._model.streams.advance()
            self._stream.enter_context(self._model.streams.seeded(mesh.data.rank, 0))

    def leave(self, arguments: Any, output: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return output
        self._stream.close()
        if not self._model.divides_rows:
            return prepare_backward(self._model, output)
        # Only a pipeline cuts the graph between a direct call's inputs and its output.
        inputs = arguments if self._model.plan.pipeline else ()
        return unrecorded(output, self._model.module, inputs)

    def _announce(self) -> None:
        if on_call := ON_CALL.get():
            on_call(self._model)

    def _wrap_calls(self) -> None:
        """Wrap the calls of the model, and of its parts with shards. FSDP's hooks come before any of ours."""
        model = self._model
        wholes, places = {model.module, transformers_model(model.module)}, model.placement.places
        shards = [place for place in places.values() if place.is_cut or model.is_sharded]
        parts = {part for place in shards for name in place.names for part in ancestors(name.rpartition(".")[0])}
        for name, module in model.module.named_modules():
            if module in wholes:
                vars(module)["_call_impl"] = functools.partial(self._call_whole, module._call_impl)
            elif name in parts:
                vars(module)["_call_impl"] = functools.partial(self._call_part, name, module._call_impl)

    def _call_whole(self, call: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if can_recover():
            # A `loss_fn` may make this call, unless it would give the output to the last stage alone.
            with contextlib.nullcontext() if self._model.plan.pipeline else model_call():
                return call(*args, **kwargs)
        model, mesh, calls = self._model, self._model.mesh, self._model.streams.calls
        peers = [mesh.tensor, mesh.pipeline, mesh.expert]
        if model.is_sharded:
            peers += [mesh.shards, mesh.expert_copies.shards]
        for group in dict.fromkeys(peers):
            wait_for_all(group, _NEEDS_ALL)
        with guards_lifted():
            try:
                with failing_together(*peers, among_all=False):
                    return call(*args, **kwargs)
            except Exception:
                model.streams.calls = calls
                model.data_axis.abandon()
                raise

    def _call_part(self, name: str, call: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._announce()
        if guards_are_lifted() or in_backward():
            return call(*args, **kwargs)
        if self._model.is_sharded:
            raise UserError(
                f"FSDP gathers the weights of {name} only in a call of the whole model. Call that, with "
                "output_hidden_states=True for what lies inside it."
            )
        with guards_lifted():
            return call(*args, **kwargs)


def _enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if guard := vars(module).get("_direct_calls"):
        guard.enter(module, args, kwargs)


def _leave(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    return guard.leave((args, kwargs), output) if (guard := vars(module).get("_direct_calls")) else output
