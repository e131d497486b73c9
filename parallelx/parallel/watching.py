"""Shows the verdict whole outputs and gradients, without changing how the ranks compute them."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import ancestors, join
from parallelx.parallel.chunked_loss.logits import LazyLogits
from parallelx.parallel.context.partition import ContextPartition
from parallelx.parallel.context.running import running
from parallelx.parallel.context.shard import SequenceShard
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import Plan
from parallelx.utils.hooks import Watched

# Logits that the loss never holds are computed whole for the verdict only up to this size.
_MOST_LOGIT_BYTES = 2**30


def watch(model: nn.Module, plan: Plan, mesh: Mesh, name: str, output: torch.Tensor) -> Watched:
    """How to get the whole of the module `name`'s output, and of its gradient, from this rank's part."""
    if isinstance(output, LazyLogits):
        if output.transforms:
            return Watched(lambda: None)
        is_small = output.numel() * output.element_size() <= _MOST_LOGIT_BYTES
        head = output.head_call
        return Watched(torch.no_grad()(head.logits) if is_small else lambda: None, some=head.some_logits)
    if (plan.context or plan.expert) and _is_inside_experts(name, plan):
        return Watched(lambda: None)

    # On a block, hooks get the plain tensor that carries a tensor rank's shard.
    form = vars(output).get("sequence_form") if not isinstance(output, SequenceShard) else None
    shard = form(output) if form else output
    if isinstance(shard, SequenceShard) and not shard.is_intact:
        shard = output = shard.whole()
    rebuilt: Callable = output.form() if isinstance(output, SequenceShard) else lambda view: view
    joins: list[Callable[[torch.Tensor], torch.Tensor]] = []
    is_context_part = False
    state, outline = running(), shard
    while isinstance(shard, SequenceShard):
        is_context_part |= isinstance(shard.partition, ContextPartition)
        joins.insert(0, functools.partial(shard.partition.joined, dim=shard.along))
        shard = shard.part
    if (partition := state.partition) and (at := partition.find_positions(outline, state.rows)):
        is_context_part = True
        joins.append(lambda part: partition.gather_at(part, at))

    if cut := _cut_before_relu(model, plan, name, output.ndim - 1):
        joins.append(lambda part: cut.join(mesh.tensor.gather_uneven(part, cut.dim, cut.widths)))

    @torch.no_grad()
    def joined(part: torch.Tensor) -> torch.Tensor:
        for gather in joins:
            part = gather(part)
        return part

    def gradient(own: torch.Tensor) -> torch.Tensor:
        """The context ranks' gradients are averaged, like those of the weights."""
        ranks, whole = mesh.context, joined(own)
        if ranks.size == 1:
            return whole
        dtype = torch.promote_types(whole.dtype, torch.float32)
        wide = whole.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return ((wide if is_context_part else ranks.all_reduce(wide)) / ranks.size).to(whole.dtype)

    values = shard.detach()
    return Watched(lambda: joined(values), output if form else shard, gradient, rebuilt)


def _cut_before_relu(model: nn.Module, plan: Plan, name: str, dim: int) -> Cut | None:
    """How the module's output is cut along `dim`, if it is a split layer that feeds a ReLU.

    The replay needs that output whole: on an input of its own, rounding could switch the ReLU the other way.
    """
    if plan.tensor is None:
        return None
    for scope, split in plan.tensor.by_scope():
        if [join(scope, column) for column in split.columns] == [name] and split.kind == "paired":
            cut = split.cuts.get(join(split.columns[0], "weight"))
            has_relu = any(isinstance(module, nn.ReLU) for module in model.get_submodule(scope).modules())
            return cut.along(dim) if cut and has_relu and not cut.overlaps else None
    return None


def _is_inside_experts(name: str, plan: Plan) -> bool:
    """Whether the module lies in an expert. Which tokens reach it, if any, differs from rank to rank."""
    outer = list(ancestors(name))[1:]
    stacks = plan.expert.stacks if plan.expert else {}
    return any(path in stacks or path.rpartition(".")[2] == "experts" for path in outer)
