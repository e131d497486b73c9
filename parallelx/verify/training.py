"""The verdict on a training run: each replayed step from our weights, and every update from our gradients."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verify.compare import Evidence
from parallelx.verify.gradients import GradientVerdict, judge_gradients
from parallelx.verify.history import History
from parallelx.verify.pieces import Reader
from parallelx.verify.steps import ModuleSteps, overflows, replay_step, replay_step_by_module
from parallelx.verify.tolerance import verdict_on, worst_of
from parallelx.verify.trajectory import Trajectory
from parallelx.verify.updates import STEP_LIMIT, UpdateRule

LOSS, NORM = "loss", "gradient norm"
# A reported norm against that of the gradients themselves. One long float32 sum is off by 1e-4.
_OWN_NORM_LIMIT = 2e-3
# Two honest runs drift apart at a rate that varies widely, so a free run is given this much more room.
_ROOM_FOR_DRIFT = 100
# A rank's part of a batch may have larger gradients than the whole, and so overflow sooner.
_ROOM_FOR_OVERFLOW = 16
_LEAST_SIZE = 1e-3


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
    """Replay one step, and compare its gradients and `numbers`, which are the loss and the norm.

    Returns the checks, the parameters to which the reference gives a gradient, and the gradients' typical noise.
    """
    replayer, coverage = evidence.replayer, evidence.coverage
    truth, noisy, more = replay_step(replayer, stretch_of(step), batch, weights, loss_scale)
    gradients = judge_gradients(ours, truth.gradients, noisy.gradients, evidence.tolerance, replayer.ranks, more)
    if not gradients.check.passed:
        evidence.layers[:] = evidence.layers or gradients.layers
    is_first = not coverage.replayed_steps
    coverage.no_gradient = [name for name in truth.without_gradient if is_first or name in coverage.no_gradient]
    coverage.too_noisy = [name for name in gradients.too_noisy if is_first or name in coverage.too_noisy]
    coverage.replayed_steps.append(step)
    coverage.smallest_fault.setdefault("gradients", gradients.resolution)
    # A loss whose terms cancel, as a policy gradient's do, keeps their rounding. The gradient's norm shows their size.
    checks, least = [gradients.check], max(min(truth.norm, 1.0), _LEAST_SIZE)
    for name, true, plain in ((NORM, truth.norm, noisy.norm), (LOSS, truth.loss, noisy.loss)):
        if name in numbers:
            # A single number's error can be small by luck, so the noise of the gradients is a floor for it.
            limit = evidence.tolerance.limit(_relative(plain, true, least), gradients.noise)
            checks.append(verdict_on(name, _relative(numbers[name], true, least), limit, f"step {step}"))
            coverage.smallest_fault.setdefault(name, limit)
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
    """Judges a training run from its history.

    `batches` go by their step. `loss_scale` is where a float16 run's scale starts, and 1 for any other.
    """

    def __init__(
        self, evidence: Evidence, history: History, batches: Mapping[int, Any], settings: UpdateRule, loss_scale: float
    ) -> None:
        self._evidence, self._history, self._batches = evidence, history, batches
        self._steps, self._loss_scale = history.schedule.steps, loss_scale
        self._numbers = {
            step: {name: evidence.ours.values[name][at] for name in (NORM, LOSS)} for at, step in enumerate(self._steps)
        }
        norms = {step: None if self._is_skipped(step) else self._numbers[step][NORM] for step in self._steps}
        self.trajectory = Trajectory(history, evidence.replayer, settings, norms)
        self._noise = 0.0
        self.modules = ModuleSteps()
        # If not, the recorded modules are replayed only for a step that fails or is undecided without them.
        self.needs_modules = True

    def checks(self) -> list[Check]:
        """`gradients`, `gradient norm`, `loss` and `weights`. The replays stop at the first step that is wrong."""
        stepwise, trouble = [], None
        try:
            for step in self._history.schedule.replayed:
                stepwise += [(step, check) for check in self._step_checks(step)]
                if step in self._history.schedule.rebuilt and all(check.passed for _, check in stepwise):
                    stepwise += [(step, check) for check in self.trajectory.check_whole(step)]
                if not all(check.passed for _, check in stepwise):
                    break
        except Unsupported as error:
            trouble = error
        self._evidence.note_resolution("updates", STEP_LIMIT)
        sampled, last = self.trajectory.check_samples()
        # After a wrong update, weights that were rebuilt are not ours.
        kept = [check for step, check in stepwise if step <= last or step - 1 not in self._history.schedule.rebuilt]
        found: dict[str, list[Check]] = {"gradients": [], NORM: [], LOSS: [], "weights": [sampled]}
        for check in [*kept, *self._own_norms(), *self._free_run()]:
            found[check.name].append(check)
        checks = [over_steps(each) for each in found.values() if each]
        # Our own NaN makes the replays that follow it overflow, and must not pass for the plain model's.
        if trouble and all(check.passed for check in checks):
            raise trouble
        if not found["gradients"] and all(check.passed for check in checks):
            raise Unsupported("Every step overflowed in float16, in the plain model too; try dtype=bfloat16.")
        return checks

    def _step_checks(self, step: int) -> list[Check]:
        progress.report()
        evidence, batch, weights = self._evidence, self._batches[step], self.trajectory.after(step - 1)
        scale = self._loss_scale / 2 ** sum(map(self._is_skipped, range(self._steps[0], step)))
        if self._is_skipped(step):
            is_due = overflows(evidence.replayer, batch, weights, scale * _ROOM_FOR_OVERFLOW)
            detail = None if is_due else "it overflowed, and the plain model's is far from doing so"
            return [Check(NORM, is_due, None, None, None if is_due else f"step {step}", detail)]
        ours = self._history.gradients(step)
        checks, self.trajectory.trained[step], noise = judge_step(
            evidence, step, batch, ours, self._numbers[step], weights, scale
        )
        self._noise = max(self._noise, noise)
        is_settled = all(check.passed and check.decided for check in checks) and not evidence.coverage.too_noisy
        if step == self._steps[0] and (self.needs_modules or not is_settled):
            self.modules = replay_step_by_module(evidence.replayer, stretch_of(step), ours, weights)
            checks[0] = with_backward(evidence, checks[0], self.modules)
        if not checks[0].passed:
            checks[0].detail = f"in step {step}, {checks[0].detail}"
        return checks

    def _is_skipped(self, step: int) -> bool:
        return self._loss_scale > 1 and not math.isfinite(self._numbers[step][NORM])

    def _own_norms(self) -> list[Check]:
        """Failed checks where a reported norm is not that of our gradients. The updates are replayed with it."""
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
        replayer = evidence.replayer
        # One token that changes its expert, or one ReLU that flips, parts two honest runs at once.
        is_smooth = not replayer.has_choices(stretch_of(self._steps[0])) and not replayer.has_relu_flips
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


def over_steps(checks: list[Check]) -> Check:
    """The worst of several steps' checks. Steps too noisy to decide count only if no step decided."""
    return worst_of([check for check in checks if check.decided or not check.passed] or checks)


def _relative(value: float, true: float, least: float = _LEAST_SIZE) -> float:
    return abs(value - true) / max(abs(true), least)


def _ranges(numbers: tuple[int, ...]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
