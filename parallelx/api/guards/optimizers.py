"""Stops torch's optimizers and clipping from treating one rank's part of a model as the whole.

They are given bare tensors and know nothing of the model, so the checks hook into torch itself.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.api.guards.shard_guard import call_guarded, guards_lifted, lift_guards, restore_guards
from parallelx.errors import UserError
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.recovery import can_recover, failing_together
from parallelx.parallel.comm.together import wait_for_all
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.placement import STAMP
from parallelx.parallel.training.optimizer import quantises_state, works_on_parts
from parallelx.utils.optimizers import ELEMENTWISE
from parallelx.utils.trees import tensors

_FIX = "Use parallelx.save_checkpoint and load_checkpoint, or let each rank save and load a file of its own."


def stamp_of(model: ParallelModel) -> str | None:
    """Words for the part of the model that this rank holds, if torch would take it for the whole."""
    mesh = model.mesh
    groups = {"tensor": mesh.tensor, "pipeline": mesh.pipeline, "expert": mesh.expert}
    places = [f"{axis} rank {group.rank} of {group.size}" for axis, group in groups.items() if group.size > 1]
    return ", ".join(places) if model.plan.divides_weights else None


def check_shards(state: dict[str, Any], stamp: str | None) -> None:
    """Refuse a state that is for another part of the model than the one with this `stamp`, or another FSDP rank's."""
    if (found := state.get(STAMP)) != stamp:
        raise UserError(
            f"This state was saved by {found or 'a whole model'}, not by {stamp or 'a whole model'}. {_FIX}"
        )
    # A DTensor that another rank has pickled still has that rank's values, and its place in the mesh.
    for value in tensors(state):
        if isinstance(value, DTensor):
            mesh, place = value.device_mesh, value.device_mesh.get_coordinate() or ()
            own = (mesh.mesh == dist.get_rank()).nonzero().flatten().tolist()
            dims = [dim for dim, placement in enumerate(value.placements) if placement.is_shard()]
            if own and any(place[dim] != own[dim] for dim in dims):
                raise UserError(f"This state dict has the shards of another rank. {_FIX}")


@contextlib.contextmanager
def loading_shards(world: Group) -> Iterator[None]:
    """All ranks load together, so that a refusal reaches the one that saved the state, too."""
    if not can_recover():
        wait_for_all(world, f"Every rank must call load_state_dict, as each holds a part of the model. {_FIX}")
    with guards_lifted(), failing_together(world):
        yield


class WatchedParameters:
    """One split model's parameters on this rank. Every optimizer that steps is checked against them."""

    def __init__(self, model: ParallelModel, *, replaced: list[Any], placeholders: list[Any]) -> None:
        """`replaced` are the parameters that others have taken the place of."""
        _install()
        placement = model.placement
        # Whether other ranks hold other parts, of which torch knows nothing.
        self.is_partial = model.plan.divides_weights
        self.is_sharded, self.world, self.stamp = model.is_sharded, model.mesh.world, stamp_of(model)
        # Whether an optimizer has stepped since this was last read; None until one has.
        self.stepped: bool | None = None
        # Each parameter here, and the ranks with the same share of it.
        self.held = WeakIdKeyDictionary(
            {placement.parameter(name): placement.copies(name).group.world_ranks for name in placement.held}
        )
        cut = [placement.parameter(name) for name, place in placement.held.items() if place.is_cut]
        self.cut = WeakIdKeyDictionary(dict.fromkeys(cut))
        self.placeholders = WeakIdKeyDictionary(dict.fromkeys(placeholders))
        self.replaced = WeakIdKeyDictionary(dict.fromkeys(replaced))
        self._checked: weakref.WeakKeyDictionary[optim.Optimizer, int] = weakref.WeakKeyDictionary()
        _WATCHED.add(self)

    def is_of_the_model(self, parameter: torch.Tensor) -> bool:
        return parameter in self.held or parameter in self.placeholders

    def before_step(self, optimizer: optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._checked.get(optimizer) != len(parameters):
            self._check(optimizer, parameters)
            self._checked[optimizer] = len(parameters)
        if any(parameter in self.held for parameter in parameters):
            self.stepped = True

    def _check(self, optimizer: optim.Optimizer, parameters: list[torch.Tensor]) -> None:
        kind = type(optimizer).__name__
        rebuild = "Build it after parallelize, from the returned model's parameters."
        if any(parameter in self.replaced for parameter in parameters):
            raise UserError(
                f"This {kind} has the parameters from before FSDP sharded them, or from the meta device. {rebuild}"
            )
        if type(optimizer) not in (*ELEMENTWISE, ZeroRedundancyOptimizer):
            self._check_works_on_parts(optimizer)
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            ranks = set(dist.get_process_group_ranks(optimizer.process_group))
            if any(not ranks.issubset(self.held[each]) for each in parameters if each in self.held):
                raise UserError(
                    f"{kind} would copy this rank's weights over other ranks' different ones. Give it "
                    "process_group=model.mesh.copies.group.process_group, and step any experts with a plain optimizer."
                )
        for parameter in filter(self.cut.__contains__, parameters):
            tensors = [value for value in optimizer.state.get(parameter, {}).values() if getattr(value, "ndim", 0)]
            if type(optimizer) in ELEMENTWISE and any(value.shape != parameter.shape for value in tensors):
                raise UserError(f"This {kind} has state for the unsplit parameters. {rebuild}")

    def _check_works_on_parts(self, optimizer: optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            held = [parameter for parameter in group["params"] if parameter in self.held]
            if held and self.is_sharded and quantises_state(optimizer, group, held[0].device):
                raise UserError(
                    f"{type(optimizer).__name__} quantises its state in blocks of a whole matrix, and FSDP gives this "
                    "rank a shard. Use a 32-bit optimizer such as AdamW, or a layout such as dp2 or pp2."
                )
            is_cut = any(each in self.cut for each in held)
            if held and self.is_partial and not works_on_parts(optimizer, group, held, cut=is_cut):
                raise UserError(
                    f"{type(optimizer).__name__} needs whole matrices or the whole model, and this rank has a part. "
                    "Use an elementwise optimizer such as AdamW, or split on the data axis alone."
                )


_WATCHED: weakref.WeakSet[WatchedParameters] = weakref.WeakSet()
_STEPPING: weakref.WeakKeyDictionary[optim.Optimizer, weakref.finalize] = weakref.WeakKeyDictionary()
_INSIDE_ZERO: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
# For an optimizer, each group's parameters and their names from before the placeholders were taken out.
_HIDDEN: weakref.WeakKeyDictionary[optim.Optimizer, list[dict[str, list]]] = weakref.WeakKeyDictionary()


def _watching(optimizer: optim.Optimizer) -> WatchedParameters | None:
    """The split model of which the optimizer has a shard or a placeholder, if there is one."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    sharded = (watched for watched in _WATCHED if watched.stamp or watched.is_sharded)
    return next((watched for watched in sharded if any(map(watched.is_of_the_model, parameters))), None)


def _hide_placeholders(optimizer: optim.Optimizer) -> None:
    """Take other stages' parameters out of the optimizer's groups, until `_show_placeholders`."""
    placeholders = {id(each) for watched in _WATCHED for each in watched.placeholders}
    _HIDDEN[optimizer] = []
    if not placeholders:
        return
    for group in optimizer.param_groups:
        lists: dict[str, list] = {key: group[key] for key in ("params", "param_names") if key in group}
        kept = [id(each) not in placeholders for each in group["params"]]
        group.update({key: list(itertools.compress(each, kept)) for key, each in lists.items()})
        _HIDDEN[optimizer].append(lists)
    # Adagrad, for one, makes state for all parameters when it is built.
    for placeholder in [each for each in optimizer.state if id(each) in placeholders]:
        del optimizer.state[placeholder]


def _show_placeholders(optimizer: optim.Optimizer) -> None:
    for group, lists in zip(optimizer.param_groups, _HIDDEN.pop(optimizer, ()), strict=False):
        group.update(lists)


class _StepKeywords(dict[str, Any]):
    """The keyword arguments of an optimizer's step. Unlike a plain dict, it can say when the step's frame is gone."""


def _guarded(value: Any) -> Any:
    """A closure or a hook is the user's code, and runs with the guards in place."""
    is_guarded = isinstance(value, functools.partial) and value.func is call_guarded
    return functools.partial(call_guarded, value) if callable(value) and not is_guarded else value


def _before_step(optimizer: optim.Optimizer, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    # An earlier step may have ended in an exception.
    _after_step(optimizer)
    lift_guards(holder := object())
    # No hook runs if the step raises. The guards then return when the exception is dropped, and with it this dict.
    keywords = _StepKeywords(kwargs)
    _STEPPING[optimizer] = weakref.finalize(keywords, restore_guards, holder)
    try:
        for watched in list(_WATCHED):
            watched.before_step(optimizer)
    except Exception:
        _after_step(optimizer)
        raise
    if not _watching(optimizer):
        _after_step(optimizer)
        return None
    for hooks in (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks):
        hooks.update({key: _guarded(hook) for key, hook in hooks.items()})
    if "closure" in keywords:
        keywords["closure"] = _guarded(keywords["closure"])
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        _INSIDE_ZERO.add(optimizer.optim)
    else:
        _hide_placeholders(optimizer)
    return (optimizer, *map(_guarded, args[1:2]), *args[2:]), keywords


def _after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    _show_placeholders(optimizer)
    if restore := _STEPPING.pop(optimizer, None):
        restore()


@contextlib.contextmanager
def _numbering_own_parameters(optimizer: optim.Optimizer) -> Iterator[None]:
    """A stage's state must not fit an unsplit model. ZeRO, though, relies on the numbers that it began with."""
    _show_placeholders(optimizer)
    if not isinstance(optimizer, ZeroRedundancyOptimizer) and optimizer not in _INSIDE_ZERO:
        _hide_placeholders(optimizer)
    try:
        yield
    finally:
        _show_placeholders(optimizer)


@functools.cache
def _install() -> None:
    total_norm = clip_grad._get_total_norm
    save, load = optim.Optimizer.state_dict, optim.Optimizer.load_state_dict

    @functools.wraps(total_norm)
    def checked_total_norm(tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        with guards_lifted():
            parts = {id(parameter.grad) for watched in _WATCHED if watched.is_partial for parameter in watched.held}
            if not parts.isdisjoint(map(id, tensors)):
                raise UserError(
                    "torch would take the norm of one rank's part of the gradients. Call "
                    "model.clip_grad_norm_(max_norm) on what parallelize returned; with None it only returns the norm."
                )
        return total_norm(tensors, *args, **kwargs)

    @functools.wraps(save)
    def stamped_state_dict(optimizer: optim.Optimizer) -> dict[str, Any]:
        if not (watched := _watching(optimizer)) or not watched.stamp:
            return save(optimizer)
        with _numbering_own_parameters(optimizer):
            return save(optimizer) | {STAMP: watched.stamp}

    @functools.wraps(load)
    def checked_load_state_dict(optimizer: optim.Optimizer, state_dict: dict[str, Any]) -> None:
        if not (watched := _watching(optimizer)):
            check_shards(state_dict, None)
            return load(optimizer, state_dict)
        with loading_shards(watched.world), _numbering_own_parameters(optimizer):
            check_shards(state_dict, watched.stamp)
            return load(optimizer, state_dict)

    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = checked_total_norm
    # torch has hooks for these only on each optimizer, and a new one loads its state before it has ever stepped.
    optim.Optimizer.state_dict = stamped_state_dict  # type: ignore[method-assign,assignment]
    optim.Optimizer.load_state_dict = checked_load_state_dict  # type: ignore[method-assign,assignment]
