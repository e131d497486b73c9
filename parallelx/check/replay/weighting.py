"""What each micro-batch counts for: on one device that has all their rows, and in the script.

One device's loss is a mean over all targets, so it weights each micro-batch's own mean by its share of them. The replay
starts from the gradients that reached the ranks' outputs, each corrected to that weight.
"""

import collections
import dataclasses
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from parallelx.check.faults import OWN_LOSS
from parallelx.check.record import MicroBatch, RecordedStep
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.losses import COUNT, ROUTER_LOSS, Loss, rows_in

Weights = list[float]
BY_RANKS, BY_STEPS = "scaled by the number of ranks", "scaled by the accumulation steps"
_FIRST_LABELS = (
    "The count of target tokens is off by each row's first label, as Trainer's is before 5.10 and under prompt "
    "tuning. That scales the loss a little, on one device too."
)


@dataclass
class Weighting:
    """The weights of a step's micro-batches. Each list has an entry for each of `batches`."""

    batches: list[MicroBatch]
    data_ranks: int
    # What the gradients at the outputs are multiplied by on their way into the parameters' gradients.
    factor: float
    # These are empty if the script's loss is taken as it is. Weights are those of each micro-batch's mean loss.
    targets: list[float] = field(default_factory=list)
    expected: Weights = field(default_factory=list)
    in_script: Weights = field(default_factory=list)
    # The relative difference between two weights that rounding explains.
    precision: float = 1e-5
    # Why the loss is taken as it is; or how it differs from one device's mean, as the script means it to.
    obstacle: str | None = None
    remark: str | None = None
    # What the script is known to multiply its gradients by after the backward.
    later_scale: float = 1.0

    @property
    def checks_loss(self) -> bool:
        return bool(self.targets)

    @property
    def accumulation(self) -> int:
        return max(collections.Counter(batch.data_rank for batch in self.batches).values())

    @property
    def is_right(self) -> bool:
        pairs = zip(self.in_script, self.expected, strict=True)
        return all(math.isclose(own, right, rel_tol=self.precision) for own, right in pairs)

    @property
    def follows_backward(self) -> bool:
        """Whether each call had one backward, whose weight the script had no need to correct afterwards."""
        calls = (call for batch in self.batches for call in batch.calls)
        has_one_each = all(len(seeds) == 1 for call in calls if call.path is not None for seeds in call.seeds.values())
        return has_one_each and (not self.checks_loss or self.are_like(self.in_script, self.expected))

    def multiplier(self, at: int) -> float:
        """From the gradients at one micro-batch's outputs, to those that lead to its part of one device's gradients."""
        correction = self.expected[at] / self.in_script[at] if self.checks_loss else 1.0
        return self.factor * correction * self.later_scale

    def means_of_means(self) -> dict[str, Weights]:
        """The weights that each kind of mean of means would give, under what its inner means are of."""
        kinds = {
            "micro-batch": list(range(len(self.batches))),
            "rank": [batch.data_rank for batch in self.batches],
            "accumulation step": [batch.number for batch in self.batches],
        }
        found = {}
        for kind, keys in kinds.items():
            totals = collections.defaultdict[int, float](float)
            for key, targets in zip(keys, self.targets, strict=True):
                totals[key] += targets
            found[kind] = normalised([targets / totals[key] for key, targets in zip(keys, self.targets, strict=True)])
        return found

    def mean_of_means(self) -> str | None:
        """Which of `means_of_means` the script's weights are. None if they are one device's, or none of those."""
        if self.are_like(self.in_script, self.targets):
            return None
        return next((kind for kind, each in self.means_of_means().items() if self.are_like(self.in_script, each)), None)

    def scaled_by(self, factor: float, room: float = 0.0) -> list[str]:
        """The faults that would leave the gradients this many times too large: one, or two together."""
        size = max(factor, 1 / factor) if factor > 0 else math.nan
        sizes = [([BY_STEPS], self.accumulation), ([BY_RANKS], self.data_ranks)]
        sizes.append(([BY_RANKS, BY_STEPS], self.accumulation * self.data_ranks))
        tolerance = max(room, 0.05)
        found = (names for names, each in sizes if each > 1 and math.isclose(size, each, rel_tol=tolerance))
        return next(found, ["scaled loss"])

    def unweighted(self, framework: str | None) -> str | None:
        """The fault, if each micro-batch's mean loss goes backward with no weight for its share of the step."""
        # Trainer multiplies by the number of ranks a loss that it takes to be divided by all ranks' targets.
        for weight in [1 / self.data_ranks, 1] if framework == "Trainer" else [1 / self.data_ranks]:
            is_whole = all(math.isclose(each, weight, rel_tol=self.precision) for each in self.in_script)
            if is_whole and sum(self.in_script) > 1.5:
                return BY_STEPS if self.accumulation > 1 else BY_RANKS
        return None

    def are_like(self, one: list[Any], other: list[Any]) -> bool:
        """Whether two weightings differ by no more than a factor."""
        pairs = zip(normalised(one), normalised(other), strict=True)
        return all(math.isclose(first, second, rel_tol=self.precision) for first, second in pairs)

    def scaled(self, total: float, remark: str | None = None) -> "Weighting":
        """With expected weights that add up to `total`."""
        return dataclasses.replace(self, expected=[total * each for each in normalised(self.expected)], remark=remark)

    def only(self, kept: list[bool]) -> "Weighting":
        names = ("batches", "targets", "expected", "in_script")
        lists: dict[str, Any] = {name: list(itertools.compress(getattr(self, name), kept)) for name in names}
        return dataclasses.replace(self, **lists)

    def as_it_is(self, obstacle: str) -> "Weighting":
        return Weighting(self.batches, self.data_ranks, self.factor, obstacle=obstacle)


def normalised(weights: list[Any]) -> Weights:
    return [weight / (sum(weights) or math.nan) for weight in weights]


@dataclass
class Weigher:
    """Finds the weightings that a step's gradients may be right under."""

    step: RecordedStep
    findings: ScriptFindings
    # Whether other steps train other models, as a GAN's do.
    takes_turns: bool = False

    def weigh(self, losses: list[Loss], apart: list[Loss]) -> list[Weighting]:
        """`apart` are the losses with a micro-batch for each call, where one backward has several."""
        setups = [model.setup for model in self.step.first.models.values()]
        ranks, factor = len(self.step.groups), self.step.factor
        given = Weighting([loss.batch for loss in losses], ranks, factor)
        if apart and not self._obstacle(apart):
            # Calls that are not weighted as parts of one mean are taken for the terms of one loss.
            each = self._nearest_to_right(apart, dataclasses.replace(given, batches=[loss.batch for loss in apart]))
            if each.is_right or (each.mean_of_means() and math.isclose(sum(each.in_script), 1, rel_tol=each.precision)):
                return self._with_what_is_meant(each, apart)
        if obstacle := self._obstacle(losses):
            options = [given.as_it_is(obstacle)]
            # Only the loss would say whether a script that joins the ranks' gradients by hand should sum them.
            if ranks > 1 and all(each.is_manual for each in setups):
                options.append(dataclasses.replace(options[0], factor=factor * ranks))
            return options
        return self._with_what_is_meant(self._nearest_to_right(losses, given), losses)

    def _obstacle(self, losses: list[Loss]) -> str | None:
        if obstacle := next((loss.obstacle for loss in losses if loss.obstacle), None):
            return obstacle
        if OWN_LOSS in self.findings.accepted:
            return "--own-loss was given"
        if len(losses) > 1 and all(loss.is_contrastive for loss in losses):
            own_rows = sum(rows_in(call) for call in losses[0].batch.calls if not call.is_fed)
            if len(self.step.groups) > 1 and losses[0].main[0].classes > own_rows:
                return "it contrasts a rank's rows with others, whose gradients may not get back to them"
            self.findings.note("Each micro-batch's rows are contrasted only with each other, as the script does.")
        return None

    def _nearest_to_right(self, losses: list[Loss], given: Weighting) -> Weighting:
        """Of the ways to read the script's weights, the first that is right; or else even; or else a mean of means."""
        targets, ways = [loss.targets for loss in losses], [loss.weights() for loss in losses]
        precision = max(term.precision for loss in losses for term in loss.main)
        base = dataclasses.replace(given, targets=targets, expected=normalised(targets), precision=precision)
        names = [name for name in ways[0] if all(each.get(name, 0) > 0 for each in ways)]
        readings = [dataclasses.replace(base, in_script=[each[name] * given.factor for each in ways]) for name in names]

        def faults(each: Weighting) -> tuple[bool, bool, bool]:
            is_even = each.are_like(each.in_script, targets)
            is_scaled = not math.isclose(sum(each.in_script), 1, rel_tol=precision)
            return not is_even and not each.mean_of_means(), is_scaled, not is_even

        return min(readings, key=faults)

    def _with_what_is_meant(self, mean: Weighting, losses: list[Loss]) -> list[Weighting]:
        """A script may correct its weights after the backward, so one device's mean is always among the options."""
        accepts = self.findings.takes_as_intended
        unweighted = mean.unweighted(self.step.first.framework)
        if unweighted and accepts(unweighted, "each micro-batch's mean loss counts in full, whatever its size."):
            return [dataclasses.replace(mean, expected=mean.in_script)]
        if not mean.are_like(mean.in_script, mean.targets):
            kind = mean.mean_of_means()
            if kind:
                is_meant = accepts("mean of means", f"the loss is a mean of each {kind}'s mean.")
            else:
                is_meant = accepts("wrong weights on micro-batches", "the losses are not weighted by target tokens.")
            mean = dataclasses.replace(mean, expected=normalised(mean.in_script)) if is_meant else mean
        total = sum(mean.in_script)
        if math.isclose(total, 1, rel_tol=mean.precision):
            return [mean]
        meant = self._meant_total(mean, losses, total)
        return [meant, mean] if meant else [mean]

    def _meant_total(self, mean: Weighting, losses: list[Loss], total: float) -> Weighting | None:
        """The weighting, if the script may mean its weights to add up to this and not to one."""
        targets, rows = sum(mean.targets), sum(loss.rows for loss in losses)
        count, faults = targets / total, mean.scaled_by(total)

        def is_count(number: float) -> bool:
            return math.isclose(count, number, rel_tol=mean.precision)

        is_told = self.step.first.framework == "Trainer" or COUNT in losses[0].batch.calls[0].inputs()
        first_labels = sum(loss.first_labels for loss in losses)
        if is_told and (is_count(targets + first_labels) or is_count(targets - first_labels)):
            return mean.scaled(total, _FIRST_LABELS)
        sites = [(loss.batch.data_rank, loss.batch.calls[0].site) for loss in losses]
        if self.takes_turns and len(set(sites)) == len(sites) > mean.data_ranks:
            return mean.as_it_is("it is a sum of losses from several places in the script")
        if faults != ["scaled loss"] and not is_count(1):
            return None
        if not mean.are_like(mean.in_script, mean.expected):
            return None
        if is_count(1) or is_count(rows):
            what = "the target tokens" if is_count(1) else "each row's target tokens"
            return mean.scaled(total, f"The loss is a sum over {what}, as it would be on one device.")
        if is_count(mean.data_ranks):
            return mean.as_it_is("it is a sum, which the engine averages over the ranks")
        if all(loss.is_alone and loss.main[0].kind == "labels" for loss in losses):
            return None
        if len(losses) == 1:
            return mean.scaled(total, f"The script multiplies its mean loss by {total:.4g}.")
        return mean.as_it_is(f"it is {total:.4g} times the mean over its target tokens, which may be a coefficient")


def check_router_loss(step: RecordedStep, weighting: Weighting, losses: list[Loss], findings: ScriptFindings) -> None:
    """Fail if the router's loss, which is a part of the model's, counts once for each micro-batch or is added again.

    A model that is given `num_items_in_batch` divides its main loss by that, but not the router's.
    """
    if not all(loss.holds_router_loss for loss in losses) or not math.isclose(sum(weighting.in_script), 1, rel_tol=0.1):
        return
    calls = [call for loss in losses for call in loss.batch.calls if "loss" in call.seeds]
    total = sum(float(call.seed("loss")) for call in calls) * weighting.factor / sum(weighting.in_script)
    if any(ROUTER_LOSS in call.seeds for call in calls):
        seen = "the model's loss already includes the router's, and the script adds that a second time."
        findings.fail("loss", "the router's loss", "router loss scaled", seen, step.number)
    elif total > 1.25:
        seen = f"the router's loss is added for each micro-batch, and so counts {total:.3g} times, not once."
        findings.fail("loss", "the router's loss", "router loss scaled", seen, step.number, total - 1)
