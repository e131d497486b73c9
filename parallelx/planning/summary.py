"""What a user should know about a plan without opening it."""

import math

from torch import nn

from parallelx.models.structure import aliases, ancestors, block_names
from parallelx.planning.plan import Plan, TensorPlan


def block_share(plan: TensorPlan, model: nn.Module, kinds: tuple[str, ...] | None = None) -> float:
    """The largest share of the blocks' parameters on any rank; with `kinds`, as if only those splits were made."""
    cuts = TensorPlan(plan.ranks, [split for split in plan.splits if kinds is None or split.kind in kinds]).cuts()
    blocks, held, whole = set(block_names(model)), [0.0] * plan.ranks, 0
    for name, names in aliases(model).items():
        if not blocks.isdisjoint(ancestors(name)):
            size = math.prod(model.get_parameter(name).shape)
            cut = next((cuts[alias] for alias in names if alias in cuts), None)
            held = [total + (size * cut.width(rank) / cut.size if cut else size) for rank, total in enumerate(held)]
            whole += size
    return max(held) / whole if whole else 1.0


def plan_metrics(plan: Plan, model: nn.Module) -> dict[str, float]:
    if plan.tensor is None:
        return {}
    return {
        "block_share": block_share(plan.tensor, model),
        "block_share_without_gathered": block_share(plan.tensor, model, ("paired", "experts")),
    }


def summarise(plan: Plan, model: nn.Module) -> list[str]:
    """Notes for the result, where the tensor plan leaves a rank too many weights or splits layers singly."""
    if plan.tensor is None:
        return []
    notes = []
    share, even = block_share(plan.tensor, model), 1 / plan.tensor.ranks
    if share > even + 0.1:
        notes.append(f"A tensor rank holds {share:.0%} of the blocks' weights, not {even:.0%}; plan.yaml says why.")
    if unpaired := sum(map(len, plan.tensor.unpaired.values())):
        notes.append(f"{unpaired} layers are split singly, which costs more collectives; plan.yaml says why.")
    return notes
