"""What each micro-batch counts for: on one device that has all their rows, and in the script.

One device's loss is a mean over all targets, so it weights each micro-batch's own mean by its share of them. What the
script does can be read from the gradient that reached each loss.
"""

import collections
import copy
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.api.guards.divisibility import Divisibility, Division
from parallelx.check.folder import CheckSettings
from parallelx.check.record import RecordedMicroBatch, RecordedStep, WatchedCall
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.plain import model_inputs, shifted_labels
from parallelx.data.batch import IGNORED_LABEL, TARGETS, Batch
from parallelx.errors import Unsupported
from parallelx.models.randomness import set_training
from parallelx.models.structure import transformers_model
from parallelx.parallel.training.model_loss import router_coefficient
from parallelx.verdict.record.recorder import OutputPath
from parallelx.verdict.record.tensor_file import Reader

Weights = list[float]
_ROUTER, _LOG_PROBS, _COUNT = ("aux_loss",), ("log_probs",), "num_items_in_batch"


@dataclass
class Weighting:
    """The weights of a step's micro-batches. Each list has an entry for each of `batches`."""

    batches: list[RecordedMicroBatch]
    data_ranks: int
    # What the gradients at the outputs are multiplied by on their way into the parameters' gradients.
    factor: float
    # The rest is empty if the script's loss is taken as it is. Weights are those of each micro-batch's mean loss.
    targets: list[int] = field(default_factory=list)
    expected: Weights = field(default_factory=list)
    in_script: Weights = field(default_factory=list)
    # The returned loss divided by the micro-batch's mean loss: below 1 if the model is given `num_items_in_batch`.
    returned_share: list[float] = field(default_factory=list)
    # The coefficient of a router's loss within the model's, and the weights that the script gives that term.
    router_coefficient: float = 0.0
    router_in_script: Weights = field(default_factory=list)
    # The relative difference between two weights that rounding explains.
    precision: float = 1e-5

    @property
    def checks_loss(self) -> bool:
        return bool(self.targets)

    @property
    def accumulation(self) -> int:
        return max(collections.Counter(batch.data_rank for batch in self.batches).values())

    @property
    def follows_backward(self) -> bool:
        """Whether each call had one backward, whose weight the script had no need to correct afterwards."""
        has_one_each = all(len(seeds) == 1 for batch in self.batches for seeds in batch.call.seeds.values())
        return has_one_each and (not self.checks_loss or self.are_like(self.in_script, self.expected))

    def seeds(self, at: int) -> dict[OutputPath, Reader]:
        """The gradients at one micro-batch's outputs that lead to its part of one device's gradients."""
        call = self.batches[at].call
        if not self.checks_loss:
            return {path: functools.partial(_scaled_seed, call, path, self.factor) for path in call.seeds}
        weight = self.expected[at] / self.returned_share[at]
        seeds = {call.loss_path or (): _constant(weight)}
        if self.router_coefficient:
            seeds[_ROUTER] = _constant(self.router_coefficient * (normalised(self.router_in_script)[at] - weight))
        return seeds

    def actual_seeds(self, at: int) -> dict[OutputPath, Reader | None]:
        """The gradients that reached one micro-batch's outputs in the script."""
        call = self.batches[at].call
        if not self.checks_loss:
            return {path: functools.partial(call.seed, path) for path in call.seeds}
        return {call.loss_path or (): _constant(self.router_in_script[at] / self.factor)}

    def mean_loss(self, losses: list[float | None]) -> float:
        """One device's loss, given those that the micro-batches' calls returned."""
        terms = zip(losses, self.expected, self.returned_share, strict=True)
        return math.fsum(math.nan if loss is None else loss * weight / share for loss, weight, share in terms)

    def means_of_means(self) -> dict[str, Weights]:
        """The weights that each kind of mean of means would give, under what its inner means are of."""
        kinds = {
            "micro-batch": list(range(len(self.batches))),
            "rank": [batch.data_rank for batch in self.batches],
            "accumulation step": [batch.number for batch in self.batches],
        }
        found = {}
        for kind, keys in kinds.items():
            totals = collections.Counter[int]()
            for key, targets in zip(keys, self.targets, strict=True):
                totals[key] += targets
            found[kind] = normalised([targets / totals[key] for key, targets in zip(keys, self.targets, strict=True)])
        return found

    def mean_of_means(self) -> str | None:
        """Which of `means_of_means` the script's weights are. None if they are one device's, or none of those."""
        if self.are_like(self.in_script, self.targets):
            return None
        return next((kind for kind, each in self.means_of_means().items() if self.are_like(self.in_script, each)), None)

    def are_like(self, one: list[Any], other: list[Any]) -> bool:
        """Whether two weightings differ by no more than a factor."""
        pairs = zip(normalised(one), normalised(other), strict=True)
        return all(math.isclose(first, second, rel_tol=self.precision) for first, second in pairs)


def normalised(weights: list[Any]) -> Weights:
    return [weight / (sum(weights) or math.nan) for weight in weights]


def _scaled_seed(call: WatchedCall, path: OutputPath, factor: float) -> torch.Tensor:
    return call.seed(path).double() * factor


def _constant(number: float) -> Reader:
    return lambda: torch.tensor(number, dtype=torch.float64)


class Weigher:
    """Finds the weighting of one model's micro-batches in each step."""

    def __init__(self, meta: Any, index: int, settings: CheckSettings, findings: ScriptFindings) -> None:
        self._meta, self._index, self._settings, self._findings = copy.deepcopy(meta), index, settings, findings
        self._divisibility: Divisibility | None = None

    def weigh(self, step: RecordedStep, batches: list[RecordedMicroBatch]) -> Weighting:
        data_ranks, model = len(step.groups(self._index)), step.first.models[self._index]
        factor = 1 / (model.setup.divisor or data_ranks) / step.first.loss_scale
        as_given = Weighting(batches, data_ranks, factor)
        weighting = None if self._settings.has_own_loss else self._of_model_loss(as_given)
        if weighting is None:
            self._findings.note(
                f"The loss is computed outside {model.name}, so the replay starts from the gradients that reached its "
                "outputs. The loss itself was not checked, nor how it weights ranks and micro-batches."
            )
            return as_given
        if self._settings.accepts_mean_of_means and (kind := weighting.mean_of_means()):
            scale = sum(weighting.expected)
            weighting.expected = [weight * scale for weight in weighting.means_of_means()[kind]]
            self._findings.note(f"A mean of each {kind}'s mean was accepted as the loss.")
        return weighting

    def _of_model_loss(self, given: Weighting) -> Weighting | None:
        """The weighting, if the script's loss is a weighted sum of those that the model returns; else None."""
        weighting = Weighting([], given.data_ranks, given.factor)
        counts, told = collections.Counter[str](), set()
        for batch in given.batches:
            call, inputs = batch.call, Batch(model_inputs(batch.call.inputs()), transformers_model(self._meta).config)
            if (seed := _seed_of_loss(call, inputs)) is None:
                return None
            reduction, total = self._reduction(call, inputs)
            counts.update({kind: inputs.count(kind) for kind in TARGETS})
            if targets := inputs.count(reduction):
                told.add(total)
                weighting.batches.append(batch)
                weighting.targets.append(targets)
                weighting.returned_share.append(targets / total if total else 1.0)
                weighting.in_script.append(seed * given.factor * weighting.returned_share[-1])
                weighting.router_in_script.append(seed * given.factor)
                loss = call.scalars[call.loss_path or ()]
                weighting.precision = max(weighting.precision, 4 * torch.finfo(loss.dtype).eps)
        if not weighting.batches:
            return None
        # Trainer may count the labels that a causal model never predicts. It does on one device too.
        divisor = told.pop() if len(told) == 1 and told <= set(counts.values()) else None
        weighting.expected = [targets / (divisor or sum(weighting.targets)) for targets in weighting.targets]
        if all(_ROUTER in batch.call.scalars for batch in weighting.batches):
            weighting.router_coefficient = router_coefficient(transformers_model(self._meta))
            self._findings.note("The router's loss is taken for each micro-batch, as the script does.")
        return None if _combines_losses(weighting) else weighting

    def _reduction(self, call: WatchedCall, inputs: Batch) -> tuple[Any, float | None]:
        """What the model's loss is a mean over; and the count that it divides by instead, if it is given one."""
        set_training(self._meta, call.is_training)
        arguments = {name: each for name, each in inputs.items() if name not in (_COUNT, "return_dict")}
        plain = Batch(arguments, inputs.config)
        division = self._divided(plain)
        if division.obstacle or division.reduction == "sum":
            why = division.obstacle or "it is a sum, which engines average over the ranks"
            raise Unsupported(
                f"One device's loss on all rows cannot be put together from the micro-batches': "
                f"{why.partition(' (pass')[0]}. With --own-loss, all but the loss is checked."
            )
        count = inputs.get(_COUNT)
        is_told = count is not None and self._divided(plain.with_options(**{_COUNT: count})).reduction == "sum"
        return division.reduction, float(inputs[_COUNT]) if is_told else None

    def _divided(self, batch: Batch) -> Division:
        if self._divisibility is None:
            example = {name: each for name, each in batch.items() if isinstance(each, torch.Tensor) and each.ndim}
            self._meta.register_forward_hook(_as_dict)
            self._divisibility = Divisibility(self._meta, example)
        return self._divisibility.of(batch)


def _as_dict(_module: Any, _inputs: Any, output: Any) -> Any:
    """A hook that names a tuple's loss and logits, since a script's own model class may return one."""
    return {"loss": output[0], "logits": output[1]} if isinstance(output, tuple) else output


def _seed_of_loss(call: WatchedCall, inputs: Batch) -> float | None:
    """The gradient at the model's own loss. None if another output got one."""
    reached = [path for path in call.seeds if path == call.loss_path or call.seed(path).any()]
    if reached == [call.loss_path]:
        return float(call.seed(reached[0]))
    if reached != [_LOG_PROBS] or call.loss_path is None or _ROUTER in call.scalars:
        return None
    # TRL sums the labels' log-probabilities by itself. With one weight for all, that is the model's loss.
    is_target = shifted_labels(inputs) != IGNORED_LABEL
    values = call.seed(_LOG_PROBS)[is_target].unique()
    return -float(values[0]) * float(inputs.get(_COUNT) or is_target.sum()) if len(values) == 1 else None


def _combines_losses(weighting: Weighting) -> bool:
    """Whether one backward ran several calls' losses with weights of its own, as a preference loss does."""
    backwards = collections.Counter((batch.data_rank, batch.call.backward) for batch in weighting.batches)
    is_known = weighting.are_like(weighting.in_script, weighting.targets) or weighting.mean_of_means()
    return max(backwards.values()) > 1 and not is_known
