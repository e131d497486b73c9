"""Compares two models' weights, one at a time and value by value, with any adapter merged in."""

import math
from dataclasses import dataclass, field

import torch

from parallelx.diff.findings import Differences
from parallelx.diff.model import NamedModel
from parallelx.diff.models.merging import along_update, lacks_update, other_scale, scale_in_words
from parallelx.diff.models.quantised import is_quantised_copy
from parallelx.diff.rounding import Likeness, Weight, likeness, precision_of
from parallelx.jobs.reporting.text import count
from parallelx.models.contents import open_checkpoint
from parallelx.models.quantised import is_bitsandbytes
from parallelx.models.structure import aliases, ancestors, block_names
from parallelx.result import LayerError
from parallelx.utils import progress
from parallelx.verdict.compare.distance import explain, norm_of
from parallelx.verdict.reference.reference import dtype_name

# Of an adapter's update, the share that a merge in 16 bits may lose without a note, and without `partial`.
_UNREMARKABLE_LOSS, _MOST_LOST = 0.1, 0.5


@dataclass
class WeightVerdict:
    # Those of both models, in the order of A's modules.
    likenesses: dict[str, Likeness] = field(default_factory=dict)
    # Those that differ as one's quantised copy does from the other; and what was seen of all others that differ.
    quantised: list[str] = field(default_factory=list)
    seen: dict[str, str | None] = field(default_factory=dict)
    # The squared norm of the adapter's update, and the part of that which the other model has.
    update: float = 0.0
    kept_update: float = 0.0

    @property
    def excused(self) -> list[str]:
        """Those that are not equal, and that differ only by 16-bit rounding or by quantisation."""
        return [name for name, each in self.likenesses.items() if each.kind != "equal" and name not in self.seen]


def compare_weights(a: NamedModel, b: NamedModel, found: Differences) -> WeightVerdict:
    verdict = WeightVerdict()
    for name in filter(b.merged.__contains__, a.merged):
        progress.report("Comparing the weights")
        _compare(name, a, b, verdict)
    if not (a.quantisation or b.quantisation or _is_most_of(a, verdict.quantised)):
        verdict.seen |= dict.fromkeys(verdict.quantised, "it looks quantised, and most other matrices do not")
        verdict.quantised = []
    _conclude(a, b, verdict, found)
    return verdict


def _compare(name: str, a: NamedModel, b: NamedModel, verdict: WeightVerdict) -> None:
    one, other = a.merged[name](), b.merged[name]()
    if one.values.shape != other.values.shape:
        verdict.likenesses[name] = Likeness("different", math.inf)
        verdict.seen[name] = f"its shape is {tuple(one.values.shape)} in A, and {tuple(other.values.shape)} in B"
        return
    own = verdict.likenesses[name] = likeness(one, other, (_precision(one, a), _precision(other, b)))
    if own.kind in ("rounded", "last bit") and (one.base is None) != (other.base is None):
        adapted, merged, names = (one, other, "AB") if other.base is None else (other, one, "BA")
        scale = 0.0 if lacks_update(one, other, own.dtype) else other_scale(adapted, merged, own.dtype)
        if scale is not None:
            verdict.likenesses[name], verdict.seen[name] = Likeness("different", math.inf), scale_in_words(scale, names)
        elif own.kind == "rounded":
            squared, along = along_update(adapted, merged)
            verdict.update, verdict.kept_update = verdict.update + squared, verdict.kept_update + along
    if own.kind != "different":
        return
    # The other methods move each value to make up for the error in others, and may rescale the norms.
    is_opaque = any(each.quantisation and not is_bitsandbytes(each.quantisation) for each in (a, b))
    formats = [each.quantisation for each in (a, b) if each.is_packed(name)]
    may_be_quantised = (formats or not (a.quantisation or b.quantisation)) and not lacks_update(one, other)
    if is_opaque or (may_be_quantised and is_quantised_copy(one, other, formats)):
        verdict.quantised.append(name)
    else:
        # Only the first is shown.
        verdict.seen[name] = None if verdict.seen else _merged_into_tie(name, a, b) or _explain(one, other)


def _precision(weight: Weight, model: NamedModel) -> torch.dtype:
    return precision_of(weight.values if weight.base is None else weight.base, lambda: model.precision)


def _merged_into_tie(name: str, a: NamedModel, b: NamedModel) -> str | None:
    for adapted, merged in ((a, b), (b, a)):
        tied = next((names for names in aliases(merged.base.meta).values() if name in names), [])
        changed = [each for each in tied if each in adapted.merged and adapted.merged[each]().base is not None]
        if changed and name not in changed and not merged.has_adapter:
            return f"it is tied to {changed[0]} in {merged.label}, so the merge into that has changed it too"
    return None


def _explain(one: Weight, other: Weight) -> str | None:
    first, second = one.values.float(), other.values.float()
    if not first.isfinite().all():
        return "it has NaN or infinity in A"
    for adapted, merged, names in ((one, other, "AB"), (other, one, "BA")):
        if adapted.base is None or (update := adapted.update) is None or not update.any():
            continue
        squared, along = along_update(adapted, merged)
        left = merged.values.float() - adapted.base.to(merged.values.dtype) - along / squared * update
        if norm_of(left) < 0.5 * norm_of(first - second):
            return scale_in_words(along / squared, names)
    if first.ndim == 2 and first.shape == second.T.shape and norm_of(first - second.T) < 0.1 * norm_of(first - second):
        return "it is transposed"
    changed = int((first != second).sum())
    return explain(second, first, reference="A") or f"{changed} of its {first.numel()} values differ"


def _is_most_of(model: NamedModel, names: list[str]) -> bool:
    """Whether these hold most values of the matrices in the model's blocks."""
    blocks, parameters = set(block_names(model.base.meta)), model.base.meta.named_parameters()
    sizes = {name: each.numel() for name, each in parameters if each.ndim > 1 and blocks.intersection(ancestors(name))}
    return 2 * sum(sizes.get(name, 0) for name in names) > sum(sizes.values())


def _conclude(a: NamedModel, b: NamedModel, verdict: WeightVerdict, found: Differences) -> None:
    likenesses, total = verdict.likenesses, len(verdict.likenesses)
    for model in (a, b):
        if missing := model.missing:
            return found.differ("weights", missing[0], _lacking(model, missing))
    alone = [name for name in a.merged | b.merged if name not in likenesses]
    if wrong := [name for name in likenesses if name in verdict.seen]:
        first = likenesses[wrong[0]]
        others = f"{len(wrong)} of {count(total, 'weight')} differ{'s' if len(wrong) == 1 else ''}"
        seen = "; ".join(filter(None, [verdict.seen[wrong[0]], others]))
        found.differ("weights", wrong[0], seen, first.error if math.isfinite(first.error) else None, first.limit)
        found.note_layers([LayerError(name, each.error, each.limit) for name, each in likenesses.items()])
        return
    if alone and a.spec.config.model_type == b.spec.config.model_type:
        seen = f"only {'A' if alone[0] in a.merged else 'B'} has it; {len(alone)} of the weights are in one model only"
        return found.differ("weights", alone[0], seen)
    if alone:
        found.gaps.append(f"The two model types name {len(alone)} weights differently, so those were not compared.")
    judged = [each for name, each in likenesses.items() if name not in verdict.quantised]
    worst = max(judged, key=lambda each: (each.kind != "equal", each.error), default=Likeness("equal"))
    detail = count(len(judged), "weight")
    if worst.kind != "equal":
        detail += f", within the rounding of {dtype_name(worst.dtype)}"
    found.same("weights", detail, worst.error, worst.limit)
    _remark_on_rounding(verdict, dtype_name(worst.dtype), found)


def _lacking(model: NamedModel, missing: list[str]) -> str:
    seen = f"{model.label}'s files lack {count(len(missing), 'weight')}, which transformers would draw at random"
    keys, _ = open_checkpoint(model.spec.folder(weights=True), pickles=model.spec.settings.allow_pickle)
    used = set(model.spec.contents(model.base.meta).keys.values())
    unused = [key for key in keys if key not in used]
    return f"{seen}; their key {unused[0]} is unused" if unused else seen


def _remark_on_rounding(verdict: WeightVerdict, dtype: str, found: Differences) -> None:
    if near := [name for name, each in verdict.likenesses.items() if each.kind == "last bit"]:
        found.gaps.append(
            f"The last bits of {count(len(near), 'weight')} differ, first of {near[0]}. One cast to {dtype} does not "
            "do that. Merging an adapter in another dtype does, and so does very light training."
        )
    if verdict.update and (lost := 1 - verdict.kept_update / verdict.update) > _UNREMARKABLE_LOSS:
        remark = f"Rounding to {dtype} has lost {lost:.0%} of what the adapter adds. Merge and save in float32."
        (found.gaps if lost > _MOST_LOST else found.notes).append(remark)
