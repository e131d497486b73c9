"""Stops torch's optimizers and clipping from treating one rank's part of a model as the whole.

They are given bare tensors and know nothing of the model, so the checks hook into torch itself.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.errors import UserError
from parallelx.training.elementwise import ELEMENTWISE, works_on_parts


class WatchedParameters:
    """One split model's parameters on this rank. Every optimizer that steps is checked against them."""

    def __init__(
        self, held: list[Any], *, cut: list[Any], replaced: list[Any], is_partial: bool, copies: list[list[int]]
    ) -> None:
        """`cut` are shares of matrices, `replaced` those that others have taken the place of. `is_partial` says
        that other ranks hold other parts. `copies` has, for each of `held`, the ranks with the same share of it."""
        _install()
        self.is_partial = is_partial
        # Whether an optimizer has stepped since this was last read; None until one has.
        self.stepped: bool | None = None
        self.held = WeakIdKeyDictionary(dict(zip(held, copies, strict=True)))
        self.cut = WeakIdKeyDictionary(dict.fromkeys(cut))
        self.replaced = WeakIdKeyDictionary(dict.fromkeys(replaced))
        self._checked: weakref.WeakKeyDictionary[optim.Optimizer, int] = weakref.WeakKeyDictionary()
        _WATCHED.add(self)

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
        for group in optimizer.param_groups if self.is_partial and type(optimizer) not in ELEMENTWISE else ():
            held = [parameter for parameter in group["params"] if parameter in self.held]
            if held and not works_on_parts(optimizer, group, held, cut=any(each in self.cut for each in held)):
                raise UserError(
                    f"{kind} needs whole matrices or the whole model, and this rank has a part. Use an elementwise "
                    "optimizer such as AdamW, or split on the data axis alone."
                )
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            ranks = set(dist.get_process_group_ranks(optimizer.process_group))
            if any(not ranks.issubset(self.held[each]) for each in parameters if each in self.held):
                raise UserError(
                    f"{kind} would copy this rank's weights over other ranks' different ones. Give it "
                    "process_group=model.mesh.copies.group.process_group, and step any experts with a plain optimizer."
                )
        for parameter in filter(self.cut.__contains__, parameters):
            moments = [value for value in optimizer.state.get(parameter, {}).values() if getattr(value, "ndim", 0)]
            if type(optimizer) in ELEMENTWISE and any(value.shape != parameter.shape for value in moments):
                raise UserError(f"This {kind} has state for the unsplit parameters. {rebuild}")


_WATCHED: weakref.WeakSet[WatchedParameters] = weakref.WeakSet()


@functools.cache
def _install() -> None:
    total_norm = clip_grad._get_total_norm

    def before_step(optimizer: optim.Optimizer, *_: Any) -> None:
        for watched in list(_WATCHED):
            watched.before_step(optimizer)

    @functools.wraps(total_norm)
    def checked_total_norm(tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        parts = {id(parameter.grad) for watched in _WATCHED if watched.is_partial for parameter in watched.held}
        if not parts.isdisjoint(map(id, tensors)):
            raise UserError(
                "torch would take the norm of one rank's part of the gradients. Call model.clip_grad_norm_(max_norm) "
                "on what parallelize returned; with None it only returns the norm."
            )
        return total_norm(tensors, *args, **kwargs)

    register_optimizer_step_pre_hook(before_step)
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = checked_total_norm
