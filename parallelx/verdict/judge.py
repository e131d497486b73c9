"""The verdict on one training step. A job, a fine-tuning run, `model.verify` and `check` all get theirs here.

The plain model replays the step from the weights that the ranks had, twice: in a wider dtype, which gives the truth,
and in the ranks' own, whose distance from the truth is the noise. What the ranks computed may be a fixed multiple of
that noise from the truth. docs/verdict.md has the numbers.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from parallelx.errors import NoReference, Unsupported, UserError
from parallelx.result import Check, Coverage, worst_of, worst_of_each_name
from parallelx.utils import progress
from parallelx.utils.memory import is_out_of_memory
from parallelx.verdict.compare.distance import distance_between, norm_of
from parallelx.verdict.compare.gradients import GradientVerdict, judge_gradients
from parallelx.verdict.compare.modules import ModuleReplay, ModuleVerdict, judge_modules
from parallelx.verdict.compare.outputs import compare_output
from parallelx.verdict.compare.tolerance import SHARP_ENOUGH, verdict_on
from parallelx.verdict.findings import Diverged, Findings, RandomModel
from parallelx.verdict.local import LocalReplay
from parallelx.verdict.record.step import EVALUATION_LOSS, LOSS, NORM, Call, StepRecord
from parallelx.verdict.record.tensor_file import LazyTensors, Readers, Tensors, sketch_of, times
from parallelx.verdict.reference.reference import Reference, StepWeights
from parallelx.verdict.replay import ReplayedCall, ReplayedStep, Replayer, run_forward, run_forward_and_backward

# A rank's part of a batch may have larger gradients than the whole, and so overflow sooner.
_ROOM_FOR_OVERFLOW = 16
# The error of a smaller loss or norm is taken relative to this.
_LEAST_SIZE = 1e-3
# A reported norm against that of the gradients themselves. One long float32 sum is off by 1e-4.
_OWN_NORM_LIMIT = 2e-3


@dataclass
class StepVerdict:
    """What a caller needs from a step: to replay its update, or to diagnose its failure."""

    outputs: list[Check] = field(default_factory=list)
    gradients: GradientVerdict | None = None
    # The ranks' gradients as they were compared, and the plain model's step in the wider dtype and in the ranks'.
    actual: Readers = field(default_factory=dict)
    truth: ReplayedStep | None = None
    noisy: ReplayedStep | None = None
    # The ranks' 16-bit forward was the plain model's to the bit, so `noisy` has the gradients that were expected.
    shares_forward: bool = False


def run_judge(reference: Reference, work: Callable[["Judge"], object]) -> Findings:
    """Let `work` hand its records to a judge. It starts again if the plain model fails in the wider dtype."""
    judge = Judge(reference)

    def attempt(_: Reference) -> None:
        nonlocal judge
        judge = Judge(reference)
        with judge.findings.keeping_failures():
            work(judge)

    try:
        reference.run(attempt)
    except Unsupported as error:
        judge.findings.undecided = error
    findings = judge.findings
    findings.coverage.never_ran = judge.replayer.never_ran or []
    findings.note(*reference.notes)
    findings.has_relu_flips = judge.replayer.has_relu_flips
    return findings


def run_judge_in_memory(references: Iterable[Reference], work: Callable[["Judge"], object]) -> Findings:
    """`run_judge` on the first of these references that does not run out of memory."""
    tried = None
    for reference in references:
        if tried:
            reference.notes.append(f"The reference ran out of memory, so it ran again {reference.budget.describe()}.")
        try:
            return run_judge(reference, work)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        tried = reference.budget.describe()
        reference.release()
    raise UserError(f"The reference ran out of memory, even {tried}. Use fewer or shorter rows.")


class Judge:
    """Compares records with the reference, and keeps what it finds. It raises `Unsupported` where it cannot decide."""

    def __init__(self, reference: Reference) -> None:
        self.reference, self.tolerance = reference, reference.tolerance
        self.replayer, self.findings = Replayer(reference), Findings()
        # The plain model's typical error in a gradient, at its largest so far.
        self.noise = 0.0
        # The limit that the logits would have had, where the ranks recorded none.
        self._outputs_limit = math.inf

    def step(self, record: StepRecord) -> StepVerdict:
        """Judge a step's forward and backward: from end to end, and then module by module where that sees more."""
        progress.report(f"replaying step {record.number}")
        verdict = StepVerdict()
        self._refuse_divergence(record)
        self._note_samples([*record.calls, *filter(None, [record.forward])])
        with self._deciding(record.calls, record.weights, record.number) as checks:
            if record.forward:
                runs = self.replayer.outputs(record.forward, record.weights)
                checks += self._compare_outputs(record.forward, *runs)
            if record.is_skipped:
                # The loss scaler may skip only a step in which the plain model is near to overflowing too.
                if not self.replayer.overflows(record, record.loss_scale * _ROOM_FOR_OVERFLOW):
                    detail = "it overflowed, and on one device it is far from overflowing"
                    checks.append(Check(NORM, False, None, None, f"step {record.number}", detail, step=record.number))
                return verdict

            truth, noisy = verdict.truth, verdict.noisy = self.replayer.step(record)
            for call, true, plain in zip(record.calls, truth.calls, noisy.calls, strict=True):
                checks += self._compare_outputs(call, true, plain)
            verdict.outputs = worst_of_each_name(checks)
            checks[:] = verdict.outputs + self.replayer.take_routing()

            if record.gradients is not None:
                verdict.actual = self._unclipped(record, record.gradients, truth.norm)
                verdict.shares_forward = self._shares_forward(record, noisy)
                verdict.gradients = self._compare_gradients(record, verdict, truth, noisy)
                checks.append(verdict.gradients.check)
                checks += self._compare_numbers(record, noisy if verdict.shares_forward else truth, noisy, verdict)

            if any(call.has_modules for call in record.calls) and self._needs_modules(record, checks):
                self._judge_modules(record, verdict, checks)
        return verdict

    def pass_locally(self, record: StepRecord, replay: LocalReplay) -> set[str] | None:
        """Pass a step whose local replay shows nothing amiss, and return the parameters that it gave a gradient.

        Otherwise nothing is kept, and the step needs `step`.
        """
        (call,), modules = record.calls, replay.forward + replay.backward
        if not (record.gradients and record.norm and replay.forward and all(each.is_complete for each in modules)):
            return None
        actual, norms = {}, []
        for name, read in record.gradients.items():
            actual[name] = sketch_of(gradient := read()).detach
            norms.append(norm_of(gradient))
        truth, noisy = replay.truth, replay.noisy
        try:
            gradients = judge_gradients(actual, truth.gradients, noisy.gradients, self.tolerance)
            noise = self._within_outputs_limit(gradients.noise)
            loss = self._compare_loss(LOSS, call, truth.loss, noisy.loss, record.norm, noise, record.number)
        except NoReference:
            return None
        outputs = dataclasses.replace(worst_of([each.check for each in replay.forward]), name="logits")
        norm = step_check(NORM, relative_error(record.norm, math.hypot(*norms)), _OWN_NORM_LIMIT, record.number)
        checks = [outputs, *replay.routing, gradients.check, norm, loss]
        if not all(check.passed and check.decided for check in [*checks, *(each.check for each in modules)]):
            return None
        for check in checks:
            self.findings.add(check, record.number)
        for each in modules:
            self._note_modules(each)
        self._note_samples([call])
        self._note_gradients(gradients, replay.without_gradient or [], record.number)
        self.replayer.has_relu_flips |= replay.has_relu_flips
        return set(truth.gradients)

    def forward(self, call: Call, weights: StepWeights | None = None, step: int | None = None) -> list[Check]:
        """Judge a call without gradients."""
        self._note_samples([call])
        with self._deciding([call], weights, step) as checks:
            checks += self._compare_outputs(call, *self.replayer.outputs(call, weights))
            outputs = list(checks)
            if call.has_modules:
                replays = self.replayer.by_module([call], run_forward, weights)
                self.add_modules(checks[0], judge_modules(*replays, self.tolerance, self.reference.factors))
        return outputs

    def evaluation_loss(self, call: Call, weights: StepWeights | None, step: int, norm: float) -> None:
        """Judge the loss of a call without gradients, which follows a step whose gradient had this `norm`."""
        with self._deciding([call], weights, step) as checks:
            truth, noisy = self.replayer.loss(call, weights)
            noise = self._within_outputs_limit(self.noise)
            checks.append(self._compare_loss(EVALUATION_LOSS, call, truth, noisy, norm, noise, step))

    @contextlib.contextmanager
    def _deciding(self, calls: list[Call], weights: StepWeights | None, step: int | None) -> Iterator[list[Check]]:
        """Yields a list for the checks of these calls. A failure stands unless the plain model itself is random."""
        checks: list[Check] = []
        try:
            yield checks
        except Unsupported:
            if all(check.passed for check in checks):
                raise
        checks += self.replayer.take_routing()
        # Randomness also passes for noise, and then leaves a check undecided.
        is_settled = all(check.passed and check.decided for check in checks)
        if not is_settled and any(self.reference.is_random(call.inputs, call.mode, weights) for call in calls):
            self.findings.layers = []
            raise RandomModel("The model or its loss draws random numbers even without dropout, so no replay matches.")
        for check in checks:
            self.findings.add(check, step)

    # The forward

    def _compare_outputs(self, call: Call, truth: ReplayedCall, noisy: ReplayedCall) -> list[Check]:
        """A check of each output, with that of the logits first."""
        names = [name for name in truth.outputs if name in noisy.outputs]
        if call.check_name:
            names = [name for name in names if name in call.outputs]
        checks = []
        for name in sorted(names, key=lambda name: name != "logits"):
            sides = call.outputs.get(name), truth.outputs[name], noisy.outputs[name]
            check, resolution = compare_output(name, *sides, self.tolerance, self.reference.factors, mask=truth.mask)
            check.name = call.check_name or name
            if call.part and not check.passed:
                check.detail = f"in {call.part.label}, {check.detail}"
            self.findings.note_resolution("outputs", resolution)
            checks.append(check)
        if truth.some_logits is not None and noisy.some_logits is not None:
            own = distance_between(noisy.some_logits, truth.some_logits, noisy.some_logits, self.tolerance)
            self._outputs_limit = own.resolution
        return checks

    def _shares_forward(self, record: StepRecord, noisy: ReplayedStep) -> bool:
        """Whether the step's own 16-bit outputs are the plain model's to the bit, as under data parallelism."""
        pairs = [
            (call.outputs[name], read)
            for call, replayed in zip(record.calls, noisy.calls, strict=True)
            for name, read in replayed.outputs.items()
        ]
        is_equal = (actual().double().equal(plain().double()) for actual, plain in pairs)
        return self.tolerance.is_coarse and bool(pairs) and all(is_equal)

    # The backward

    def _refuse_divergence(self, record: StepRecord) -> None:
        numbers = [call.loss for call in record.calls]
        if not record.is_skipped:
            numbers.append(record.norm)
        is_finite = all(math.isfinite(number) for number in numbers if number is not None)
        if not is_finite and self.replayer.overflows(record, 1.0):
            raise Diverged(record.number)

    def _unclipped(self, record: StepRecord, gradients: Readers, true_norm: float) -> Readers:
        """The ranks' gradients at the true norm, if clipping has shortened them. Then only their direction counts."""
        if record.clip_norm is None:
            return gradients
        norm = _norm(gradients)
        if not 0 < norm < true_norm:
            return gradients
        self.findings.note(
            f"The script's own code clips the gradients to a norm of {record.clip_norm:g}, so gradients that are too "
            "large would not show."
        )
        return {name: times(read, true_norm / norm) for name, read in gradients.items()}

    def _compare_gradients(
        self, record: StepRecord, step: StepVerdict, truth: ReplayedStep, noisy: ReplayedStep
    ) -> GradientVerdict:
        """In 16 bits most of a gradient's error comes from the forward. If that is shared, it is no excuse."""
        if step.shares_forward:
            runs = itertools.chain([noisy.gradients], self.replayer.more_backward_noise(record))
        else:
            runs = itertools.chain([truth.gradients, noisy.gradients], self.replayer.more_noise(record))
        clipped = (_clip_values(gradients, record.clip_values) for gradients in runs)
        verdict = judge_gradients(
            step.actual, next(clipped), next(clipped), self.tolerance, self.reference.factors, more_noise=clipped
        )
        if not verdict.check.passed:
            self.findings.note_layers(verdict.layers)
        self._note_gradients(verdict, truth.without_gradient, record.number)
        return verdict

    def _note_gradients(self, verdict: GradientVerdict, without_gradient: list[str], step: int) -> None:
        self.noise = max(self.noise, verdict.noise)
        self.findings.note_resolution("gradients", verdict.resolution)
        self.findings.note_coverage(Coverage([], without_gradient, verdict.too_noisy, 0, [step]))

    def _compare_numbers(
        self, record: StepRecord, truth: ReplayedStep, noisy: ReplayedStep, step: StepVerdict
    ) -> Iterator[Check]:
        """A single number's error can be small by luck, so the noise of the gradients is a floor for its noise."""
        noise = step.gradients.noise if step.gradients else 0.0
        if record.norm is not None:
            limit = self.tolerance.limit(relative_error(noisy.norm, truth.norm), noise)
            self.findings.note_resolution(NORM, limit)
            yield step_check(NORM, relative_error(record.norm, truth.norm), limit, record.number)
            # Flipped ReLUs leave that limit wide.
            if limit > _OWN_NORM_LIMIT and not self.tolerance.is_coarse:
                yield from check_own_norm(record.norm, _norm(step.actual), record.number)
        for call, true, plain in zip(record.calls, truth.calls, noisy.calls, strict=True):
            if call.loss is None or true.loss is None or plain.loss is None:
                continue
            # A part whose loss is not finite has no targets, and the step does not use that loss.
            if math.isfinite(true.loss) or not call.part:
                # A user's loss may magnify the outputs' rounding by any amount.
                is_smooth = record.is_models_loss or call.part or self.replayer.has_relu_flips
                floor = self._within_outputs_limit(noise) if is_smooth else noise
                yield self._compare_loss(LOSS, call, true.loss, plain.loss, truth.norm, floor, record.number)

    def _within_outputs_limit(self, noise: float) -> float:
        """A flipped ReLU or a confident prediction makes the gradients far noisier than the model's loss."""
        return min(noise, self.findings.coverage.smallest_fault.get("outputs") or self._outputs_limit)

    def _compare_loss(
        self, name: str, call: Call, truth: float, noisy: float, norm: float, noise: float, step: int
    ) -> Check:
        assert call.loss is not None
        # A loss whose terms cancel, as a policy gradient's do, keeps their rounding. The gradient shows their size.
        size = max(abs(truth), min(norm, 1.0), _LEAST_SIZE)
        # A cross-entropy near 0 is the logarithm of a sum near 1, and keeps the rounding of that sum.
        rounding = self.tolerance.floor / max(size, 0.01)
        limit = self.tolerance.limit(abs(noisy - truth) / size, noise, rounding)
        self.findings.note_resolution(name, limit)
        detail = f"in {call.part.label}" if call.part else None
        return step_check(name, abs(call.loss - truth) / size, limit, step, detail)

    # Module by module

    def _needs_modules(self, record: StepRecord, checks: list[Check]) -> bool:
        """Noise grows from layer to layer, and can hide a fault in one of them. A failure needs its place too."""
        coverage = self.findings.coverage
        is_sharp = (coverage.smallest_fault.get("outputs") or math.inf) <= SHARP_ENOUGH and not coverage.too_noisy
        is_settled = all(check.passed and check.decided for check in checks)
        return record.number == 1 or self.tolerance.is_coarse or not is_sharp or not is_settled

    def _judge_modules(self, record: StepRecord, step: StepVerdict, checks: list[Check]) -> None:
        """Judge each module on the ranks' own input to it, and on the ranks' own gradient at its output."""
        progress.report(f"replaying step {record.number} module by module")
        traces = [trace for trace in record.traces if trace.modules]
        has_seeds = all(trace.seeds and all(trace.seeds.values()) for trace in traces)
        gradients = step.gradients if record.replays_backward and has_seeds else None
        run = run_forward_and_backward if gradients else run_forward
        truth, noisy = self.replayer.by_module(record.calls, run, record.weights)
        judge = functools.partial(judge_modules, truth, noisy, self.tolerance, self.reference.factors)

        if forward := judge():
            if not step.outputs:
                step.outputs = [dataclasses.replace(forward.check, name=record.calls[0].check_name or "logits")]
                checks[:0] = step.outputs
            self.add_modules(step.outputs[0], forward)
        if gradients is None or (forward and not forward.check.passed):
            return

        backward = judge(backward=True)
        if gradients.check.passed:
            self.add_modules(gradients.check, backward)
            if backward and not backward.check.passed:
                # Its place is a parameter, as it is where the gradients differ from end to end.
                trained = [layer.name for layer in gradients.layers]
                reached = _first_parameter_from(backward.check.where, truth, trained)
                gradients.check.where = reached or backward.check.where
        elif backward and not backward.check.passed:
            gradients.check.detail = f"{gradients.check.detail}; {backward.check.detail}"

        is_whole_step = all(call.traces and all(trace.modules for trace in call.traces) for call in record.calls)
        if gradients.check.passed and is_whole_step:
            more = self.replayer.more_noise_by_module(record, run, truth.unmatched)
            runs = itertools.chain([truth.parameters, noisy.parameters], more)
            # The plain model may overflow at the ranks' scale. The whole replay has then used a lower one.
            with contextlib.suppress(NoReference):
                self._judge_parameters(record, step.actual, gradients.check, runs)

    def _judge_parameters(self, record: StepRecord, actual: Readers, check: Check, runs: Iterator[Tensors]) -> None:
        """Judge each parameter's gradient as it follows from its own module's input and output gradient."""
        runs = (self.replayer.among_trained(gradients, record) for gradients in runs)
        truth, noisy = next(runs), next(runs)
        scale = _scale_of_traces(record, truth, actual)
        scaled = {name: times(read, scale) for name, read in actual.items()}
        local = judge_gradients(scaled, truth, noisy, self.tolerance, self.reference.factors, runs)
        coverage = self.findings.coverage
        coverage.smallest_fault["gradients"] = min(local.resolution, coverage.smallest_fault["gradients"] or math.inf)
        coverage.too_noisy = [name for name in coverage.too_noisy if name in local.too_noisy]
        if not local.check.passed:
            self.findings.note_layers(local.layers)
            _take_over(check, local.check)
            check.detail = f"with each module given the same input, {check.detail}"

    def add_modules(self, check: Check, modules: ModuleVerdict | None) -> None:
        """Sharpen an end-to-end `check` with the replay of the modules that lead to it.

        A module's failure takes its place, as it says where. Modules that pass decide where the ends are too noisy.
        """
        if modules is None:
            return
        self._note_modules(modules)
        if not modules.check.passed:
            if self.findings.passed:
                self.findings.layers = modules.layers
            _take_over(check, modules.check)
        elif check.passed and not check.decided and modules.check.decided:
            _take_over(check, modules.check)
            check.detail = f"{check.detail}; end to end, the rounding error is too large to decide"
        elif check.passed:
            check.detail = check.detail or modules.check.detail

    def _note_modules(self, modules: ModuleVerdict) -> None:
        coverage = self.findings.coverage
        coverage.replayed_modules = max(coverage.replayed_modules, len(modules.layers))
        coverage.smallest_fault["modules"] = max(modules.resolution, coverage.smallest_fault.get("modules") or 0.0)

    def _note_samples(self, calls: list[Call]) -> None:
        for call in calls:
            if call.logit_sketch:
                self.findings.note_sampled({"logits": 1 / call.logit_sketch.terms})
            for sample in (trace.sample for trace in call.traces if trace.sample):
                positions = len(sample.positions.kept) / sample.positions.length
                self.findings.note_sampled({"positions": positions, "blocks": 1 / sample.stride})
                if not sample.has_branches:
                    self.findings.note_sampled({"branches": positions})


def step_check(name: str, error: float, limit: float, step: int, detail: str | None = None) -> Check:
    return verdict_on(name, error, limit, f"step {step}", detail, step=step)


def check_own_norm(reported: float, own: float, step: int) -> Iterator[Check]:
    """A failed check, if the norm that the ranks reported is not that of their own gradients."""
    if math.isfinite(own) and not (error := relative_error(reported, own)) <= _OWN_NORM_LIMIT:
        yield step_check(NORM, error, _OWN_NORM_LIMIT, step, "it is not the norm of the gradients")


def relative_error(value: float, true: float) -> float:
    return abs(value - true) / max(abs(true), _LEAST_SIZE)


def _norm(gradients: Readers) -> float:
    return math.hypot(*(norm_of(read()) for read in gradients.values()))


def _first_parameter_from(module: str | None, replay: ModuleReplay, trained: list[str]) -> str | None:
    """The first of `trained` that the backward reaches from this module's output. They are in the backward's order."""
    finished = list(dict.fromkeys(name for _, name, _ in replay.outputs))
    for name in reversed(finished[: finished.index(module or "") + 1]):
        if inside := [parameter for parameter in trained if parameter.startswith(f"{name}.")]:
            return inside[0]
    return None


def _take_over(check: Check, other: Check) -> None:
    """Give `check` the other's outcome, under its own name."""
    vars(check).update(vars(other), name=check.name)


def _clip_values(gradients: Tensors, limits: Mapping[str, float]) -> Tensors:
    def clipped(name: str) -> torch.Tensor:
        return gradients[name].clamp(-limits[name], limits[name]) if name in limits else gradients[name]

    return LazyTensors({name: functools.partial(clipped, name) for name in gradients})


def _scale_of_traces(record: StepRecord, replayed: Tensors, actual: Readers) -> float:
    """The factor by which the engine scaled the loss: a replay of the traces has it, and the record's gradients not."""
    seeds = [(path, read) for trace in record.traces for path, read in trace.seeds.items() if read]
    if record.is_models_loss and not any(path != ("loss",) and read().any() for path, read in seeds):
        # The micro-batches' shares of the loss add up to one.
        return sum(float(read().sum()) for path, read in seeds if path == ("loss",))
    norms = ((norm_of(replayed[name]), norm_of(read())) for name, read in actual.items() if name in replayed)
    return statistics.median([scaled / unscaled for scaled, unscaled in norms if scaled and unscaled] or [1.0])
