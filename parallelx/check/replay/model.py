"""The verdict on one model's forward and backward in each step."""

import collections
import contextlib
import dataclasses
import functools
import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from parallelx.check.faults import LOSSY_HOOK, OWN_LOSS
from parallelx.check.pickled_module import Patch
from parallelx.check.record import MicroBatch, RecordedStep, Slope, WatchedCall
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.losses import COUNT, CallLoss, linear_outputs, read_inside
from parallelx.check.replay.plain import CannotRun, PlainModel, ScriptModel, inputs_of
from parallelx.check.replay.suspects import GradientDiagnosis
from parallelx.check.replay.targets import Rows, leak_between_documents
from parallelx.check.replay.weighting import BY_RANKS, BY_STEPS, Weighting
from parallelx.check.slopes import SlopeJudge
from parallelx.errors import Unsupported, cause_of
from parallelx.result import Check
from parallelx.utils.memory import is_out_of_memory
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.findings import Findings, RandomModel
from parallelx.verdict.judge import StepVerdict, run_judge_in_memory
from parallelx.verdict.record.step import Call, StepPart, StepRecord
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.replay import Replayer

T = TypeVar("T")
_NOT_REPEATED = (
    "The plain model gives another result each time it repeats a call: it draws random numbers that were not recorded, "
    "as under torch.compile, or its forward changes its own weights."
)


def step_record(step: RecordedStep, model: int, weighting: Weighting, *, has_gradients: bool) -> StepRecord:
    """One device's step on all of the micro-batches, with what the ranks got instead."""
    first, names = step.first, step.updated_names(model)
    limits = {name: clip.limit for clip in first.clips if clip.norm is None for name in clip.names}
    clip_values = {own: limits[name] for own, name in names.items() if name in limits}
    calls = [
        _call(step, batch, call, weighting.multiplier(at))
        for at, batch in enumerate(weighting.batches)
        for call in batch.calls
        if call.model == model
    ]
    return StepRecord(
        step.number,
        calls,
        first.gradients(names, clipped=False) if has_gradients else None,
        # float16 needs the script's scale, or its gradients underflow.
        loss_scale=first.loss_scale if step.dtype == torch.float16 else 1.0,
        is_models_loss=False,
        replays_backward=step.number == 1 and weighting.follows_backward and not clip_values,
        trained=names.keys(),
        clip_values=clip_values,
        clip_norm=_limit_of_own_clipping(step) if has_gradients and not first.clips else None,
    )


def _limit_of_own_clipping(step: RecordedStep) -> float | None:
    """The gradients' norm, if that is so round a number that the script's own code must have clipped them to it."""
    names = (name for name in step.updates if step.first.parameters[name].gradient)
    norm = math.hypot(*(norm_of(step.first.gradient(name, clipped=True)) for name in names))
    limit = float(f"{norm:.2g}")
    return limit if norm and math.isclose(norm, limit, rel_tol=2e-5) else None


def _call(step: RecordedStep, batch: MicroBatch, watched: WatchedCall, multiplier: float) -> Call:
    inputs, loss = inputs_of(watched), watched.loss_name
    actual = {(name,): functools.partial(watched.seed, name) for name in watched.seeds}
    traces = [
        dataclasses.replace(trace, inputs=inputs, seeds=dict(actual)) for trace in [step.traces.get(watched)] if trace
    ]
    seeds = {path: functools.partial(_times, read, multiplier) for path, read in actual.items()}
    label = f"data rank {batch.data_rank}'s micro-batch {batch.number + 1}"
    return Call(
        inputs,
        Mode(autocast=watched.autocast),
        watched.outputs,
        None if loss is None else float(watched.scalars[loss]),
        traces,
        "outputs",
        StepPart(label, seeds, None if loss is None else (loss,), watched.samples),
    )


def _times(read: functools.partial[torch.Tensor], multiplier: float) -> torch.Tensor:
    return read().double() * multiplier


@dataclass
class Attempt:
    """The judge's findings on a step under one weighting, against one form of the plain model."""

    weighting: Weighting
    record: StepRecord
    found: Findings
    verdict: StepVerdict
    replayer: Replayer

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.found.comparisons if not check.passed]

    @property
    def wrong_output(self) -> Check | None:
        return next((check for check in self.failed if check.name != "gradients"), None)

    @property
    def scale(self) -> float:
        """The norm of the ranks' gradients over the true one. 0 if that is no number."""
        norm = math.hypot(*(norm_of(read()) for read in self.verdict.actual.values()))
        true = self.verdict.truth.norm if self.verdict.truth else 0.0
        return norm / true if 0 < norm < math.inf and 0 < true < math.inf else 0.0

    @property
    def misscaling(self) -> float:
        return abs(math.log(scale)) if (scale := self.scale) else math.inf

    @property
    def misses_parameters(self) -> bool:
        """Whether the ranks have a gradient for a parameter that the plain model never read."""
        unread = self.verdict.actual.keys() & self.found.coverage.never_ran
        return any(self.verdict.actual[name]().any() for name in unread)


class ModelJudge:
    """Checks one of the script's models. `steps` are those in which it trains.

    The plain model has its libraries' stock code. It gets the script's hooks, and then its other patches, only if it
    cannot do without them what the ranks did.
    """

    def __init__(self, index: int, steps: list[RecordedStep], findings: ScriptFindings, folder: Path) -> None:
        self._index, self._steps, self._findings, self._folder = index, steps, findings, folder
        self._model = steps[0].first.models[index]
        self._level = 2 if "wrong backward" in findings.accepted else 0
        self._plain: PlainModel | None = None

    def plain(self, step: RecordedStep) -> PlainModel:
        patches = self._patches(step, self._level)
        if self._plain is None or self._plain.step is not step or self._plain.patches != patches:
            self._plain = PlainModel(self._index, step, self._folder, patches)
        return self._plain

    def read_losses(self, step: RecordedStep, batches: list[MicroBatch]) -> dict[WatchedCall, CallLoss]:
        """The terms that the model computes itself."""
        calls = [call for batch in batches for call in batch.calls if call.model == self._index]
        found = {}
        for call in filter(linear_outputs, calls):
            found[call] = self._with_plain(step, functools.partial(read_inside, call=call))
        return found

    def try_forward(self, step: RecordedStep) -> None:
        """Raise Unsupported if the plain model cannot run, as when the script has cut its weights by hand."""
        call = next(call for call in step.first.calls if call.model == self._index)

        def run(plain: ScriptModel) -> None:
            plain.set_mode(Mode(autocast=call.autocast))
            plain.call(inputs_of(call))

        self._with_plain(step, run)

    def check_step(
        self, step: RecordedStep, options: list[Weighting], *, gradients_are_known: bool, ranks_agree: bool
    ) -> Weighting:
        """Have the judge compare a step with one device's, and diagnose what it finds. Returns the weighting."""
        if not any(call.model == self._index for batch in options[0].batches for call in batch.calls):
            self._findings.note(f"In step {step.number}, the loss gave {self._model.name} no gradient but zero.")
            return options[0]
        records = [step_record(step, self._index, each, has_gradients=gradients_are_known) for each in options]
        attempt = self._with_needed_patches(step, options[0], records[0])
        if attempt.failed and not attempt.wrong_output and ranks_agree:
            others = [self._attempt(step, *pair) for pair in zip(options[1:], records[1:], strict=True)]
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
        call = next(
            (each for each in step.first.calls if each.model == self._index and each.path is not None and each.seeds),
            None,
        )
        if call is None or not step.first.models[self._index].is_compiled:
            return []

        def run(plain: ScriptModel) -> list[Slope]:
            judge = SlopeJudge()
            plain.set_mode(Mode(autocast=call.autocast))
            with judge.watching():
                outputs = plain.call(inputs_of(call))
                reached = {name: outputs[name] for name in call.seeds if outputs[name].requires_grad}
                torch.autograd.backward(
                    [*reached.values()], [call.seed(name).to(each) for name, each in reached.items()]
                )
            plain.take_gradients(1.0)
            names = {module: name for name, module in plain.model.named_modules()}
            return judge.judge(names, set(map(id, plain.model.parameters())))

        return self._with_plain(step, run)

    def check_packing(self, step: RecordedStep, rows: list[Rows]) -> bool:
        """Fail if a packed document's outputs depend on another's tokens. Returns whether the step has any."""
        packed = next((each for each in rows if each.call.model == self._index and each.starts().any()), None)
        if packed is None:
            return False
        change = self._with_plain(step, functools.partial(leak_between_documents, rows=packed))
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
        if (
            weighting.accumulation == weighting.data_ranks
            and faults == [BY_STEPS]
            and BY_RANKS in self._findings.accepted
        ):
            faults = [BY_RANKS]
        if not scale or faults[-1] not in self._findings.accepted:
            return attempt
        self._findings.takes_as_intended(faults[-1], f"the gradients are {scale:.3g} times one device's.")
        total = sum(weighting.in_script)
        if weighting.checks_loss and math.isclose(total, scale, rel_tol=0.05):
            scaled = weighting.scaled(total)
        else:
            scaled = dataclasses.replace(weighting, later_scale=scale)
        return self._attempt(step, scaled, step_record(step, self._index, scaled, has_gradients=True))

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

    # Patches

    def _patches(self, step: RecordedStep, level: int) -> tuple[Patch, ...]:
        """None at level 0, the hooks at level 1, and all at level 2."""
        sent = step.first.models[self._index].module
        return tuple(each for each in (sent.patches if sent else []) if level >= (1 if each.is_hook else 2))

    def _higher_levels(self, step: RecordedStep) -> list[int]:
        counts = [len(self._patches(step, level)) for level in range(3)]
        return [level for level in range(self._level + 1, 3) if counts[level] > counts[level - 1]]

    def _with_plain(self, step: RecordedStep, work: Callable[[ScriptModel], T]) -> T:
        """Do `work` with the model that rounds as the ranks do, in the first form that can."""
        while True:
            references = self.plain(step).references
            try:
                with _running_the_script():
                    return work(references[0].model(False))
            except (CannotRun, KeyError) as error:
                if not (levels := self._higher_levels(step)):
                    lacking = Unsupported(f"The loss reads the output {error}, which the plain model lacks.")
                    raise lacking if isinstance(error, KeyError) else error from error.__cause__
                self._level = levels[0]
            except Exception as error:
                if not is_out_of_memory(error) or len(references) == 1:
                    raise
                references.pop(0).release()

    def _with_needed_patches(self, step: RecordedStep, weighting: Weighting, record: StepRecord) -> Attempt:
        first_level, stock, refusal = self._level, None, None
        for self._level in [self._level, *self._higher_levels(step)]:  # noqa: B020 (later steps start from it)
            try:
                attempt = self._attempt(step, weighting, record)
            except Unsupported as error:
                refusal = refusal or error
                continue
            if not attempt.wrong_output and not (attempt.failed and attempt.misses_parameters):
                if stock and stock.wrong_output and not stock.misses_parameters and self._level == 2:
                    self._judge_patch(step, stock.wrong_output)
                return attempt
            stock = attempt if self._level < 2 or stock is None else stock
        self._level = first_level
        if stock is None:
            assert refusal is not None
            raise refusal
        return stock

    def _judge_patch(self, step: RecordedStep, wrong: Check) -> None:
        """The ranks compute what their patches do, and that is not what the stock code does."""
        labels = [patch.label for patch in self._patches(step, 2) if not patch.is_hook]
        label = next((each for each in labels if each.endswith(f" {wrong.where}")), labels[0])
        size = "" if wrong.error is None else f" by {wrong.error:.2g}"
        seen = f"the script has replaced {label}, and {wrong.where} then differs from the stock module{size}."
        if not self._findings.takes_as_intended("changed forward", seen):
            self._findings.add(wrong, is_explained=True)
            self._findings.diagnose("changed forward", seen)

    def _attempt(self, step: RecordedStep, weighting: Weighting, record: StepRecord) -> Attempt:
        runs: list[tuple[StepVerdict, Replayer]] = []
        with _running_the_script():
            found = run_judge_in_memory(
                self.plain(step).references, lambda judge: runs.append((judge.step(record), judge.replayer))
            )
        if isinstance(found.undecided, RandomModel):
            raise Unsupported(_NOT_REPEATED)
        if found.undecided:
            raise found.undecided
        return Attempt(weighting, record, found, *runs[-1])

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


@contextlib.contextmanager
def _running_the_script() -> Iterator[None]:
    """Raise CannotRun in the place of what the script's module raises."""
    try:
        yield
    except Exception as error:
        frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if ScriptModel.call.__code__ not in frames or is_out_of_memory(error):
            raise
        raise CannotRun(f"The plain model cannot run what the script gave its own ({cause_of(error)}).") from error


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
