"""The verdict on one model's forward and backward in each step."""

import collections
import dataclasses
import functools
import math

import torch

from parallelx.check.faults import LOSSY_HOOK, OWN_LOSS
from parallelx.check.record import MicroBatch, RecordedStep, Slope, WatchedCall
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.forms import Attempt, PlainForms
from parallelx.check.replay.losses import COUNT, CallLoss, linear_outputs, read_inside
from parallelx.check.replay.plain import ScriptModel, inputs_of
from parallelx.check.replay.step import step_record
from parallelx.check.replay.suspects import GradientDiagnosis
from parallelx.check.replay.targets import Rows, leak_between_documents
from parallelx.check.replay.weighting import BY_RANKS, BY_STEPS, Weighting
from parallelx.check.slopes import SlopeJudge
from parallelx.errors import Unsupported
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import Tolerance


class ModelJudge:
    """Checks one of the script's models. `steps` are those in which it trains."""

    def __init__(self, index: int, steps: list[RecordedStep], findings: ScriptFindings, forms: PlainForms) -> None:
        self._index, self._steps, self._findings = index, steps, findings
        self._model = steps[0].first.models[index]
        self.forms = forms

    def read_losses(self, step: RecordedStep, batches: list[MicroBatch]) -> dict[WatchedCall, CallLoss]:
        """The terms that the model computes itself."""
        calls = [call for batch in batches for call in batch.calls if call.model == self._index]
        found = {}
        for call in filter(linear_outputs, calls):
            found[call] = self.forms.run(step, functools.partial(read_inside, call=call))
        return found

    def try_forward(self, step: RecordedStep) -> None:
        """Raise Unsupported if the plain model cannot run, as when the script has cut its weights by hand."""
        call = next(call for call in step.first.calls if call.model == self._index)
        self.forms.run(step, lambda plain: plain.call(inputs_of(call)))

    def check_step(
        self, step: RecordedStep, options: list[Weighting], *, gradients_are_known: bool, ranks_agree: bool
    ) -> Weighting:
        """Have the judge compare a step with one device's, and diagnose what it finds. Returns the weighting."""
        if not any(call.model == self._index for batch in options[0].batches for call in batch.calls):
            self._findings.note(f"In step {step.number}, the loss gave {self._model.name} no gradient but zero.")
            return options[0]
        records = [step_record(step, self._index, each, has_gradients=gradients_are_known) for each in options]
        attempt = self.forms.first_attempt(step, options[0], records[0])
        if attempt.failed and not attempt.wrong_output and ranks_agree:
            others = [self.forms.attempt(step, *pair) for pair in zip(options[1:], records[1:], strict=True)]
            attempt = min([attempt, *others], key=lambda each: (bool(each.failed), each.misscaling))
            attempt = self._with_accepted_scale(step, attempt) if attempt.failed else attempt
        self._note_numbers(step, attempt)
        coverage, read = attempt.found.coverage, step.first.read_directly.get(self._index, ())
        coverage.never_ran = [name for name in coverage.never_ran if name not in read]
        try:
            self._explain(step, attempt, ranks_agree=ranks_agree)
        except Unsupported:
            attempt.found.comparisons = [check for check in attempt.found.comparisons if check.passed]
            raise
        finally:
            self._findings.merge(attempt.found)
        return attempt.weighting

    def slopes_when_compiled(self, step: RecordedStep) -> list[Slope]:
        """Try the plain model's hand-written backwards, since a compiled graph hides them from the ranks' hook."""
        calls = (each for each in step.first.calls if each.model == self._index and each.path is not None)
        call = next((each for each in calls if each.seeds), None)
        if call is None or not step.first.models[self._index].is_compiled:
            return []

        def run(plain: ScriptModel) -> list[Slope]:
            judge = SlopeJudge()
            with judge.watching():
                outputs = plain.call(inputs_of(call))
                names = [name for name in call.seeds if outputs[name].requires_grad]
                seeds = [call.seed(name).to(outputs[name]) for name in names]
                torch.autograd.backward([outputs[name] for name in names], seeds)
            plain.take_gradients(1.0)
            paths = {module: name for name, module in plain.model.named_modules()}
            return judge.judge(paths, set(map(id, plain.model.parameters())))

        return self.forms.run(step, run)

    def check_packing(self, step: RecordedStep, rows: list[Rows]) -> bool:
        """Fail if a packed document's outputs depend on another's tokens. Returns whether the step has any."""
        packed = next((each for each in rows if each.call.model == self._index and each.starts().any()), None)
        if packed is None:
            return False
        change = self.forms.run(step, functools.partial(leak_between_documents, rows=packed))
        # Experts that get other tokens beside a document's own round otherwise.
        if change > Tolerance.of(step.dtype).limit(0.0) * (1 if step.dtype.itemsize == 2 else 10):
            seen = f"a packed document sees another: its outputs change by {change:.2%} with the tokens before it."
            self._findings.fail("targets", "the packing", "packed documents leak", seen, size=change)
        return True

    def check_calls_without_backward(self) -> None:
        """Fail if every step has a forward with gradients that no backward follows.

        If only some steps have one, it is taken for an evaluation without `no_grad`.
        """
        own = [
            [call for rank in step.ranks for call in rank.calls if call.model == self._index] for step in self._steps
        ]
        if all(counts := [_without_backward(calls) for calls in own]) and OWN_LOSS not in self._findings.accepted:
            seen = (
                f"{counts[0]} of a step's {len(own[0])} micro-batches run forward with gradients, and never backward."
            )
            self._findings.fail("gradients", "the backward", "micro-batches lost", seen)

    def _with_accepted_scale(self, step: RecordedStep, attempt: Attempt) -> Attempt:
        """Judge the step again at the scale that its gradients have, if the user has accepted such a factor."""
        weighting, scale = attempt.weighting, attempt.scale
        faults = weighting.scaled_by(scale)
        # Where there are as many ranks as accumulation steps, either may have been named.
        is_either = weighting.accumulation == weighting.data_ranks and faults == [BY_STEPS]
        if is_either and BY_RANKS in self._findings.accepted:
            faults = [BY_RANKS]
        if not scale or faults[-1] not in self._findings.accepted:
            return attempt
        self._findings.takes_as_intended(faults[-1], f"the gradients are {scale:.3g} times one device's.")
        total = sum(weighting.in_script)
        if weighting.checks_loss and math.isclose(total, scale, rel_tol=0.05):
            scaled = weighting.scaled(total)
        else:
            scaled = dataclasses.replace(weighting, later_scale=scale)
        return self.forms.attempt(step, scaled, step_record(step, self._index, scaled, has_gradients=True))

    def _explain(self, step: RecordedStep, attempt: Attempt, *, ranks_agree: bool) -> None:
        findings, gradients = self._findings, attempt.verdict.gradients
        calls = [call for batch in attempt.weighting.batches for call in batch.calls if call.model == self._index]
        if attempt.wrong_output and (missing := next((call.missing for call in calls if call.missing), None)):
            raise Unsupported(f"The model is given {missing}, which cannot be recorded, and differs without it.")
        if attempt.wrong_output and attempt.wrong_output.name != "loss":
            # Wrong outputs account for all that follows.
            if "changed forward" in findings.diagnoses:
                findings.explained += attempt.failed
        elif gradients and not ranks_agree:
            # Rank 0's gradients show where the ranks part. Why they do has been diagnosed, if it is known.
            if "gradients not synchronised" in findings.diagnoses:
                findings.explained.append(gradients.check)
        elif gradients and not gradients.check.passed and "wrong backward" in findings.diagnoses:
            findings.explained.append(gradients.check)
        elif gradients and not gradients.check.passed and (hook := self._model.setup.lossy_hook):
            what = f"{hook} approximates the gradients, by up to {gradients.check.error:.2g}, so they were not checked."
            findings.leave_unchecked(LOSSY_HOOK, what)
            attempt.found.comparisons.remove(gradients.check)
        elif gradients:
            earlier = next((each for each in reversed(self._steps) if each.number < step.number), None)
            parts = attempt.weighting, attempt.record, attempt.verdict, attempt.replayer
            GradientDiagnosis(self._index, step, earlier, *parts, findings).run(gradients)

    def _note_numbers(self, step: RecordedStep, attempt: Attempt) -> None:
        """Record the step's norm and loss on both sides. The loss is a mean over all targets, whatever is logged."""
        row, record, verdict = self._findings.step(step.number), attempt.record, attempt.verdict
        if record.gradients is not None and verdict.truth and row.reference_grad_norm is None:
            row.grad_norm = row.grad_norm or math.hypot(*(norm_of(read()) for read in record.gradients.values()))
            row.reference_grad_norm = verdict.truth.norm
        weights = _weights_of_own_losses(attempt.weighting)
        if weights and verdict.noisy and len(weights) == len(record.calls) and row.loss is None:
            row.loss = _weighted_sum(weights, [call.loss for call in record.calls])
            row.reference_loss = _weighted_sum(weights, [call.loss for call in verdict.noisy.calls])


def _weighted_sum(weights: list[float], losses: list[float | None]) -> float:
    return math.fsum(
        weight * (math.nan if loss is None else loss) for weight, loss in zip(weights, losses, strict=True)
    )


def _weights_of_own_losses(weighting: Weighting) -> list[float] | None:
    """What the loss that each call returned counts for on one device. None unless there is one for each micro-batch."""
    weights = []
    for at, batch in enumerate(weighting.batches if weighting.checks_loss else []):
        call = batch.calls[0]
        if len(batch.calls) > 1 or call.loss_name is None:
            return None
        if call.loss_name in call.seeds:
            weights.append(float(call.seed(call.loss_name)) * weighting.multiplier(at))
        else:
            # TRL sums the labels' log-probabilities by itself.
            targets = weighting.targets[at]
            weights.append(weighting.expected[at] * float(call.inputs().get(COUNT) or targets) / targets)
    return weights


def _without_backward(calls: list[WatchedCall]) -> int:
    """How many calls come from the same place in the script as those that trained, and had no backward.

    A NaN loss may be skipped.
    """
    trained = collections.defaultdict(set)
    for call in (call for call in calls if call.backward is not None):
        trained[call.site].add(call.section)
    ended = (call for call in calls if call.outputs or call.scalars)
    others = [call for call in ended if call.site in trained and call.section not in trained[call.site]]
    return sum(call.loss_name is None or bool(call.scalars[call.loss_name].isfinite()) for call in others)
