"""The gradients of weights that several tensor ranks hold: summed where each has a part, and else made equal."""

import functools
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.models.cut import Cut
from parallelx.models.structure import aliases, ancestors, block_names, lookup, transformers_model
from parallelx.parallel.comm.averaging import Average, in_buckets
from parallelx.parallel.comm.group import Group
from parallelx.parallel.data import local
from parallelx.planning.plan import TensorPlan
from parallelx.utils.hooks import WatchingHook, after_accumulating
from parallelx.utils.internals import after_backward


def sum_shared_gradients(model: nn.Module, plan: TensorPlan, group: Group) -> None:
    """Add hooks that all-reduce the gradients of the plan's shared and overlapping weights.

    Such weights are a norm applied to every head, or a key/value head that serves queries on several ranks.
    """
    partial: dict[str, Cut | None] = dict.fromkeys(sorted(plan.shared()))
    partial |= {name: cut for name, cut in plan.cuts().items() if cut.overlaps}
    watched = WeakIdKeyDictionary()

    def watch(names: list[str], *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        for name in names:
            parameter = lookup(model, name)
            if parameter.requires_grad and parameter not in watched:
                watched[parameter] = parameter.register_hook(functools.partial(_sum, group, partial[name]))

    # FSDP puts other tensors in place of the parameters while a block runs, so look when it starts to.
    for block in block_names(model):
        if names := [name for name in partial if block in ancestors(name)]:
            model.get_submodule(block).register_forward_pre_hook(functools.partial(watch, names))


@torch.no_grad()
def average_gradients(parameters: Iterable[torch.Tensor], group: Group) -> None:
    """Give every rank's copy of an unsplit parameter the same gradient.

    Each rank has computed all of it, but a GPU adds in no fixed order, and copies that differ by a rounding error
    would drift apart from step to step.
    """
    gradients = [local(each.grad) for each in parameters if each.grad is not None and not each.grad.is_sparse]
    for bucket in in_buckets(gradients):
        torch._foreach_copy_(bucket, Average(bucket, group).result())


class AveragingAfterBackward:
    """Calls `average_gradients` when a backward ends. Under a tensor split alone, a user may start one at any time."""

    def __init__(self, model: nn.Module, plan: TensorPlan, group: Group) -> None:
        cuts = plan.cuts()
        self._names = [name for name, names in aliases(model).items() if cuts.keys().isdisjoint(names)]
        self._group, self._watched = group, WeakIdKeyDictionary()
        self._changed: dict[str, torch.Tensor] = {}
        # A parameter takes a hook only while it is trained, so look at each call.
        transformers_model(model).register_forward_pre_hook(WatchingHook(self._watch, model))

    @torch.compiler.disable
    def _watch(self, model: nn.Module, *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        for name in self._names:
            parameter = lookup(model, name)
            if parameter.requires_grad and parameter not in self._watched:
                self._watched[parameter] = after_accumulating(parameter, self._note, name)

    def _note(self, name: str, parameter: torch.Tensor) -> None:
        self._changed[name] = parameter
        after_backward(self._average)

    def _average(self) -> None:
        changed, self._changed = self._changed, {}
        average_gradients((changed[name] for name in sorted(changed)), self._group)


def _sum(group: Group, cut: Cut | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    if cut is None:
        return group.all_reduce(gradient.clone(memory_format=torch.contiguous_format))
    shape = list(gradient.shape)
    shape[cut.dim] = cut.size
    whole = gradient.new_zeros(shape).index_copy_(cut.dim, cut.index(group.rank, gradient.device), gradient)
    return cut.take(group.all_reduce(whole), group.rank).contiguous()
