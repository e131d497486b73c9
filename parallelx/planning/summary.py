"""What a user should know about a plan without opening it."""

import math

from torch import nn

from parallelx.models.structure import aliases, ancestors, block_names
from parallelx.planning.plan import ContextPlan, ExpertPlan, Plan, TensorPlan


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


def divided_block_share(plan: ContextPlan) -> float:
    """Of the blocks that the inputs reach, the share in which nothing runs on the whole sequence."""
    divided = sum(len(kind.blocks) for kind in plan.kinds if kind.is_wholly_divided)
    return divided / (len(plan.by_block()) + sum(map(len, plan.whole.values())))


def expert_share(plan: ExpertPlan, model: nn.Module) -> float:
    """The largest share of the stacked experts' weights on any expert rank."""
    names = [*plan.stacks, *(name for names in plan.whole.values() for name in names)]
    stacks = (model.get_submodule(name).named_parameters(name, recurse=False) for name in names)
    sizes = [(parameter.numel(), plan.cut(key)) for stack in stacks for key, parameter in stack]
    held = sum(size * (max(cut.widths) / cut.size if cut else 1) for size, cut in sizes)
    return held / sum(size for size, _ in sizes)


def plan_metrics(plan: Plan, model: nn.Module) -> dict[str, float]:
    metrics = {}
    if plan.tensor:
        metrics["block_share"] = block_share(plan.tensor, model)
        metrics["block_share_without_gathered"] = block_share(plan.tensor, model, ("paired", "experts"))
    if plan.context:
        metrics["divided_block_share"] = divided_block_share(plan.context)
    if plan.expert:
        metrics["expert_share"] = expert_share(plan.expert, model)
    return metrics


def summarise(plan: Plan, model: nn.Module) -> list[str]:
    """Notes for the result, where the plan saves less than its layout promises."""
    notes = _tensor_notes(plan.tensor, model) if plan.tensor else []
    if plan.context:
        notes += _context_notes(plan.context)
    if plan.expert and (whole := sum(map(len, plan.expert.whole.values()))):
        notes.append(f"Every rank holds all experts of {whole} layers; plan.yaml says why.")
    return notes


def _tensor_notes(plan: TensorPlan, model: nn.Module) -> list[str]:
    notes = []
    share, even = block_share(plan, model), 1 / plan.ranks
    if share > even + 0.1:
        notes.append(f"A tensor rank holds {share:.0%} of the blocks' weights, not {even:.0%}; plan.yaml says why.")
    if unpaired := sum(map(len, plan.unpaired.values())):
        notes.append(f"{unpaired} layers are split singly, which costs more collectives; plan.yaml says why.")
    return notes


def _context_notes(plan: ContextPlan) -> list[str]:
    notes = []
    if kinds := [kind for kind in plan.kinds if not kind.is_wholly_divided]:
        names = {name for kind in kinds for name in kind.gathered}
        names |= {name for kind in kinds for name, proved in kind.attention.items() if not proved}
        blocks = sum(len(kind.blocks) for kind in kinds)
        notes.append(f"In {blocks} blocks, every context rank runs {', '.join(sorted(names))} on the whole sequence.")
    if whole := sum(map(len, plan.whole.values())):
        notes.append(f"Every context rank runs {whole} blocks on the whole sequence; plan.yaml says why.")
    return notes
