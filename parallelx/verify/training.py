"""The verdict on a training run: each replayed step from our weights, and every update from our gradients."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from parallelx.result import Check
from parallelx.verify.compare import Evidence
from parallelx.verify.gradients import GradientVerdict, judge_gradients
from parallelx.verify.pieces import Reader
from parallelx.verify.steps import ModuleSteps, replay_step
from parallelx.verify.tolerance import verdict_on, worst_of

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


def over_steps(checks: list[Check]) -> Check:
    """The worst of several steps' checks. Steps too noisy to decide count only if no step decided."""
    return worst_of([check for check in checks if check.decided or not check.passed] or checks)


def _relative(value: float, true: float, least: float = _LEAST_SIZE) -> float:
    return abs(value - true) / max(abs(true), least)
