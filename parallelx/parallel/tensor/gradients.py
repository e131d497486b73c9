"""Sums the gradients of weights that several tensor ranks hold but each applies only to its own share."""

import functools

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.models.cut import Cut
from parallelx.models.structure import ancestors, block_names, lookup
from parallelx.parallel.comm.group import Group
from parallelx.planning.plan import TensorPlan


def sum_shared_gradients(model: nn.Module, plan: TensorPlan, group: Group) -> None:
    """Add hooks that all-reduce the gradients of the plan's shared and overlapping weights.

    Such weights are a norm applied to every head, or a key/value head that serves queries on several ranks.
    """
    partial: dict[str, Cut | None] = dict.fromkeys(sorted(plan.shared()))
    partial |= {name: cut for name, cut in plan.cuts().items() if cut.overlaps}
    watched = WeakIdKeyDictionary()

    def watch(names: list[str], *_: object) -> None:
        for name in names if torch.is_grad_enabled() else ():
            parameter = lookup(model, name)
            if parameter.requires_grad and parameter not in watched:
                watched[parameter] = parameter.register_hook(functools.partial(_sum, group, partial[name]))

    # FSDP puts other tensors in place of the parameters while a block runs, so look when it starts to.
    for block in block_names(model):
        if names := [name for name in partial if block in ancestors(name)]:
            model.get_submodule(block).register_forward_pre_hook(functools.partial(watch, names))


def _sum(group: Group, cut: Cut | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None:
        return None
    if cut is None:
        return group.all_reduce(gradient.clone(memory_format=torch.contiguous_format))
    shape = list(gradient.shape)
    shape[cut.dim] = cut.size
    whole = gradient.new_zeros(shape).index_copy_(cut.dim, cut.index(group.rank, gradient.device), gradient)
    return cut.take(group.all_reduce(whole), group.rank).contiguous()
