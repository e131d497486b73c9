"""The verdict on a training run: each replayed step from our weights, and every update from our gradients."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verify.compare import Evidence
from parallelx.verify.gradients import GradientVerdict, judge_gradients
from parallelx.verify.history import History
from parallelx.verify.pieces import Reader
from parallelx.verify.steps import ModuleSteps, overflows, replay_step, replay_step_by_module
from parallelx.verify.tensor_file import StoredTensor
from parallelx.verify.tolerance import verdict_on, worst_of
from parallelx.verify.updates import STEP_LIMIT, AdamW, OptimizerState, Update, judge_updates, sample_of

LOSS, NORM = "loss", "gradient norm"
# A reported norm against that of the gradients themselves. One long float32 sum is off by 1e-4.
_OWN_NORM_LIMIT = 2e-3
# Two honest runs drift apart at a rate that varies widely, so a free run is given this much more room.
_ROOM_FOR_DRIFT = 100
# A rank's part of a batch may have larger gradients than the whole, and so overflow sooner.
_ROOM_FOR_OVERFLOW = 16
_ELEMENTS_AT_ONCE = 2**18


def stretch_of(step: int) -> str:
    return f"training step {step}"


def judge_step(
    evidence: Evidence,
    step: int,
    batch: dict[str, Any],
    ours: Mapping[str, Reader],
    numbers: dict[str, float],
    weights: Any = None,
    loss_scale: float = 1.0,
) -> tuple[list[Check], set[str], float]:
    """The checks of one step's gradients and `numbers`; the parameters that it trains; and the noise."""
    replayer, coverage = evidence.replayer, evidence.coverage
    truth, noisy = replay_step(replayer, stretch_of(step), batch, weights, loss_scale)
    gradients = judge_gradients(ours, truth.gradients, noisy.gradients, evidence.tolerance, replayer.ranks)
    if not gradients.check.passed:
        evidence.layers[:] = evidence.layers or gradients.layers
    is_first = not coverage.replayed_steps
    coverage.no_gradient = [name for name in truth.without_gradient if is_first or name in coverage.no_gradient]
    coverage.too_noisy = [name for name in gradients.too_noisy if is_first or name in coverage.too_noisy]
    coverage.replayed_steps.append(step)
    coverage.smallest_fault.setdefault("gradients", gradients.resolution)
    checks = [gradients.check]
    for name, true, plain in ((NORM, truth.norm, noisy.norm), (LOSS, truth.loss, noisy.loss)):
        if name in numbers:
            # A single number's error can be small by luck, so the noise of the gradients is a floor for it.
            limit = evidence.tolerance.limit(_relative(plain, true), gradients.noise)
            checks.append(verdict_on(name, _relative(numbers[name], true), limit, f"step {step}"))
    return checks, set(truth.gradients), gradients.noise


def with_backward(evidence: Evidence, check: Check, modules: ModuleSteps) -> Check:
    """The check of a step's gradients together with the replay of its backward by module."""
    local: GradientVerdict | None = modules.parameters
    if not check.passed:
        if modules.backward and not modules.backward.check.passed:
            check.detail = f"{check.detail}; the backward first differs at the output of {modules.backward.check.where}"
        return check
    check = evidence.with_modules(check, modules.backward)
    if local is None or not check.passed:
        return check
    smallest = evidence.coverage.smallest_fault
    smallest["gradients"] = min(local.resolution, smallest.get("gradients") or math.inf)
    evidence.coverage.too_noisy = [name for name in evidence.coverage.too_noisy if name in local.too_noisy]
    if local.check.passed:
        return check
    evidence.layers[:] = evidence.layers or local.layers
    return dataclasses.replace(local.check, detail=f"judged on its module's own input, {local.check.detail}")


class TrainingJudge:
    """`loss_scale` is where a float16 run's scale starts, and 1 for any other."""

    def __init__(
        self, evidence: Evidence, history: History, batches: list[dict[str, Any]], settings: AdamW, loss_scale: float
    ) -> None:
        self._evidence, self._history, self._batches, self._settings = evidence, history, batches, settings
        self._steps, self._loss_scale = history.schedule.steps, loss_scale
        self._numbers = {
            step: {name: evidence.ours.values[name][at] for name in (NORM, LOSS)} for at, step in enumerate(self._steps)
        }
        # For each replayed step, the parameters to which the reference gives a gradient.
        self._trained: dict[int, set[str]] = {}
        self._noise = 0.0
        self.modules = ModuleSteps()
        self.final_state = OptimizerState()

    def checks(self) -> list[Check]:
        """`gradients`, `gradient norm`, `loss` and `weights`. The replays stop at the first step that is wrong."""
        found: dict[str, list[Check]] = {"gradients": [], NORM: [], LOSS: []}
        trouble = None
        try:
            for check in self._step_checks():
                found[check.name].append(check)
        except Unsupported as error:
            trouble = error
        found[NORM] += self._own_norms()
        for check in self._free_run():
            found[check.name].append(check)
        checks = [*(_over_steps(each) for each in found.values() if each), self._updates()]
        # Our own NaN makes the replays that follow it overflow, and must not pass for the plain model's.
        if trouble and all(check.passed for check in checks):
            raise trouble
        if not found["gradients"] and all(check.passed for check in checks):
            raise Unsupported("Every step overflowed in float16, in the plain model too; try dtype=bfloat16.")
        return checks

    def _step_checks(self) -> Iterator[Check]:
        evidence, history = self._evidence, self._history
        for step in history.schedule.replayed:
            progress.report()
            batch, weights = self._batches[step - 1], history.weights(step - 1)
            scale = self._loss_scale / 2 ** sum(map(self._is_skipped, range(self._steps[0], step)))
            if self._is_skipped(step):
                is_due = overflows(evidence.replayer, batch, weights, scale * _ROOM_FOR_OVERFLOW)
                detail = None if is_due else "it overflowed, and the plain model's is far from doing so"
                yield Check(NORM, is_due, None, None, None if is_due else f"step {step}", detail)
                continue
            ours = history.gradients(step)
            checks, self._trained[step], noise = judge_step(
                evidence, step, batch, ours, self._numbers[step], weights, scale
            )
            self._noise = max(self._noise, noise)
            if step == self._steps[0]:
                self.modules = replay_step_by_module(evidence.replayer, stretch_of(step), ours, weights)
                checks[0] = with_backward(evidence, checks[0], self.modules)
            if not checks[0].passed:
                checks[0].detail = f"in step {step}, {checks[0].detail}"
            yield from checks
            if not all(check.passed for check in checks):
                return

    def _is_skipped(self, step: int) -> bool:
        return self._loss_scale > 1 and not math.isfinite(self._numbers[step][NORM])

    def _own_norms(self) -> list[Check]:
        """The updates are replayed with the norm that was reported, so it must be that of our gradients."""
        checks = [
            verdict_on(NORM, _relative(numbers[NORM], self._history.norm(step)), _OWN_NORM_LIMIT, f"step {step}")
            for step, numbers in self._numbers.items()
            if math.isfinite(self._history.norm(step)) and not self._is_skipped(step)
        ]
        detail = "it is not the norm of the gradients"
        return [dataclasses.replace(check, detail=detail) for check in checks if not check.passed]

    def _free_run(self) -> Iterator[Check]:
        """Steps without a replay are compared with a run of the plain model, for as long as that is decisive."""
        evidence, schedule = self._evidence, self._history.schedule
        skipped = [step for step in self._steps if step not in schedule.replayed]
        truth, noisy, noise, decided = evidence.truth.values, evidence.noise_run.values, self._noise, 0
        # One token that changes its expert parts two honest runs at once.
        is_smooth = not evidence.replayer.has_choices(stretch_of(self._steps[0]))
        for step in range(1, self._steps[-1] + 1) if schedule.has_gaps and is_smooth and LOSS in truth else ():
            noise = max(noise, *(_relative(noisy[name][step - 1], truth[name][step - 1]) for name in (NORM, LOSS)))
            limit = _ROOM_FOR_DRIFT * evidence.tolerance.multiple * max(noise, evidence.tolerance.floor)
            if not limit <= 1e-2:
                break
            decided = step
            for name, number in self._numbers.get(step, {}).items():
                check = verdict_on(name, _relative(number, truth[name][step - 1]), limit, f"step {step}")
                if not check.passed:
                    yield dataclasses.replace(check, detail="against a run of the plain model from the first step")
        if skipped:
            rest = f"the loss and the norm were compared up to step {decided}" if decided >= skipped[0] else None
            evidence.notes.append(
                f"Of {len(self._steps)} steps, these were replayed: {_ranges(schedule.replayed)}. Every update was. "
                f"In the other steps {rest or 'two honest runs differ too much for the loss to decide anything'}."
            )

    def _first_weights(self) -> dict[str, Reader]:
        """The plain model's own, unless the run was resumed."""
        if ours := self._history.weights(self._steps[0] - 1):
            return dict(ours.readers)
        return self._evidence.replayer.plain(True).weight_readers()

    def _updates(self) -> Check:
        """Every step on a sample of each parameter; then the first steps on all of the larger ones."""
        history, size = self._history, self._history.schedule.sample_size
        first = self._first_weights()
        self._evidence.note_resolution("updates", STEP_LIMIT)
        samples = {name: sample_of(read(), size) for name, read in first.items()}

        def sampled() -> Iterator[Update]:
            for step in self._steps:
                yield self._update(step, history.sampled_gradients(step), history.sampled_weights(step), samples)

        check, self.final_state = judge_updates(samples, sampled, self._settings, history.first_optimizer())
        whole = list(itertools.takewhile(lambda step: history.has_weights(step) and step <= 3, self._steps))
        large = [name for name in first if len(samples[name]) == size] if self._steps[0] == 1 else []
        for name in large if check.passed else ():
            progress.report()
            check = worst_of([check, *self._whole_updates(name, first[name]().reshape(-1), whole)])
            if not check.passed:
                break
        return check

    def _whole_updates(self, name: str, first: torch.Tensor, steps: list[int]) -> Iterator[Check]:
        stored = [(step, self._history.gradients(step), self._history.stored_weights(step)) for step in steps]
        for start in range(0, len(first), _ELEMENTS_AT_ONCE):
            before = {name: first[start : start + _ELEMENTS_AT_ONCE]}
            updates = [
                self._update(step, _part(gradients, name, start), _part(weights, name, start), before)
                for step, gradients, weights in stored
            ]
            yield judge_updates(before, updates.__iter__, self._settings, OptimizerState())[0]

    def _update(
        self,
        step: int,
        gradients: dict[str, torch.Tensor],
        after: dict[str, torch.Tensor],
        like: dict[str, torch.Tensor],
    ) -> Update:
        """torch decays a parameter whose gradient is zero, and not one that has none. The reference decides which."""
        if (trained := self._trained.get(step)) is not None:
            gradients = {
                name: gradients[name] if name in gradients else torch.zeros_like(like[name])
                for name in trained & like.keys()
            }
        return Update(step, gradients, self._numbers[step][NORM], after, self._is_skipped(step))


def _part(stored: Mapping[str, StoredTensor], name: str, start: int) -> dict[str, torch.Tensor]:
    return {name: stored[name].part(start, start + _ELEMENTS_AT_ONCE)} if name in stored else {}


def _over_steps(checks: list[Check]) -> Check:
    """One step that was too noisy to decide does not discard those that decided."""
    return worst_of([check for check in checks if check.decided or not check.passed] or checks)


def _relative(value: float, true: float) -> float:
    return abs(value - true) / max(abs(true), 1e-3)


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
