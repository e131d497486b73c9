"""A plan as people read it: plan.yaml, which they may also hand back, and the metrics and notes of a result."""

import math
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from torch import nn

from parallelx.errors import UserError
from parallelx.models.cut import Cut
from parallelx.models.structure import aliases, ancestors, block_names, join
from parallelx.planning.plan import BlockPlan, ContextPlan, ExpertPlan, Plan, Split, TensorPlan

_SPLITS = TypeAdapter(list[Split])


def to_yaml(plan: Plan) -> str:
    document: dict[str, Any] = {}
    if plan.tensor:
        document["tensor"] = {
            "ranks": plan.tensor.ranks,
            "splits": _SPLITS.dump_python(plan.tensor.splits, mode="json", exclude_defaults=True),
            "replicated": plan.tensor.replicated,
            "unpaired": plan.tensor.unpaired,
        }
    if plan.pipeline:
        document["pipeline"] = {
            "stages": [
                {
                    "rank": stage.rank,
                    "layers": stage.blocks,
                    "cost_share": round(stage.cost, 3),
                    "modules": list(dict.fromkeys(name for _, name, _ in stage.calls)),
                }
                for stage in plan.pipeline.stages
            ],
            "held_by_several_ranks": {name: ranks for name, ranks in plan.pipeline.owners().items() if len(ranks) > 1},
        }
    if plan.context:
        document["context"] = {
            "ranks": plan.context.ranks,
            "divided": [_block_entry(kind) for kind in plan.context.kinds],
            "whole": plan.context.whole,
            "not_run": plan.context.unused,
        }
    if plan.expert:
        document["expert"] = {"ranks": plan.expert.ranks, "experts": plan.expert.stacks, "whole": plan.expert.whole}
    header = "# A cut lists, for each rank, the [start, stop) ranges that it holds. Vectors without a cut stay whole.\n"
    return header + yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)


def _block_entry(kind: BlockPlan) -> dict[str, Any]:
    return {
        "blocks": kind.blocks,
        "divided_arguments": list(kind.signature.arguments),
        "attention_exchanges": {name: list(proved) for name, proved in kind.attention.items()},
        "queries_traced_through": list(kind.traced),
        "sequence_gathered_around": list(kind.gathered),
    }


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Any) -> yaml.SequenceNode:
        """Write a list of ranges on one line, however deeply they nest."""
        return self.represent_sequence(
            "tag:yaml.org,2002:seq", data, flow_style=not any(isinstance(item, dict) for item in data)
        )


_Dumper.add_representer(list, _Dumper.represent_list)


def read_tensor_plan(path: Path, ranks: int, shapes: dict[str, tuple[int, ...]]) -> TensorPlan:
    """Read a tensor plan from YAML and check it against `shapes`, the parameters' shapes under all their names."""
    try:
        splits = _SPLITS.validate_python(yaml.safe_load(path.read_bytes())["tensor"]["splits"])
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path}: tensor.splits.{'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (OSError, yaml.YAMLError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"{path} is not a tensor plan ({cause}). Start from the plan.yaml of an earlier run."
        ) from error
    plan = TensorPlan(ranks, splits)
    for name in [*plan.cuts(), *plan.shared()]:
        if name not in shapes:
            raise UserError(f"{path} names {name}, which the model does not have. Is it another model's plan?")
    if not splits or not all(split.scopes and split.cuts for split in splits):
        raise UserError(f"{path} needs at least one split, and `scopes` and `cuts` in each.")
    for scope, split in plan.by_scope():
        for key, cut in split.cuts.items():
            _check_cut(path, join(scope, key), cut, shapes[join(scope, key)], ranks)
    for split in splits:
        if split.kind == "experts":
            continue
        layers = [*split.columns, split.row] if split.kind == "paired" else [""]
        if uncut := [layer for layer in layers if layer is None or join(layer, "weight") not in split.cuts]:
            raise UserError(f"{path}: the split of {split.scopes[0]} needs a cut for {join(uncut[0] or '', 'weight')}.")
    return plan


def _check_cut(path: Path, name: str, cut: Cut, shape: tuple[int, ...], ranks: int) -> None:
    if len(cut.ranges) != ranks:
        raise UserError(f"{path} cuts {name} for {len(cut.ranges)} ranks. Set parallel.tensor to that.")
    if cut.dim < 0:
        raise UserError(f"{path} cuts {name} along dim {cut.dim}. Count dims from 0.")
    has_size = cut.dim < len(shape) and shape[cut.dim] == cut.size
    inside = all(0 <= start < stop <= cut.size for held in cut.ranges for start, stop in held)
    if not (has_size and inside and all(cut.ranges) and cut.holders().all()):
        raise UserError(f"{path}: the ranges of {name} must cover dim {cut.dim} of its shape {shape}.")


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
    notes = []
    if plan.tensor:
        share, even = block_share(plan.tensor, model), 1 / plan.tensor.ranks
        if share > even + 0.1:
            notes.append(f"A tensor rank holds {share:.0%} of the blocks' weights, not {even:.0%}; plan.yaml says why.")
        if unpaired := sum(map(len, plan.tensor.unpaired.values())):
            notes.append(
                f"{unpaired} layers are not in a column/row-parallel pair, so each needs its own all-gather; plan.yaml "
                "says why."
            )
    if plan.context and (kinds := [kind for kind in plan.context.kinds if not kind.is_wholly_divided]):
        names = {name for kind in kinds for name in kind.gathered}
        names |= {name for kind in kinds for name, proved in kind.attention.items() if not proved}
        blocks = sum(len(kind.blocks) for kind in kinds)
        notes.append(f"In {blocks} blocks, every context rank runs {', '.join(sorted(names))} on the whole sequence.")
    if plan.context and (whole := sum(map(len, plan.context.whole.values()))):
        notes.append(f"Every context rank runs {whole} blocks on the whole sequence; plan.yaml says why.")
    if plan.expert and (whole := sum(map(len, plan.expert.whole.values()))):
        notes.append(f"Every rank holds all experts of {whole} layers; plan.yaml says why.")
    return notes
