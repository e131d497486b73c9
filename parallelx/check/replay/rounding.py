"""Finds updates that 16-bit weights cannot take: smaller than they can move by, or out of their range."""

import contextlib
import dataclasses
import math
from typing import Any

import torch

from parallelx.check.record import RecordedStep
from parallelx.check.replay.findings import ScriptFindings
from parallelx.errors import Unsupported
from parallelx.utils.optimizers import ELEMENTWISE, is_per_parameter
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.reference.reference import dtype_name
from parallelx.verdict.updates import Update, choose_kernel, take_step

# The share of an update, by its square, that rounding may lose.
_MOST_LOST = 0.5


def check_weights_are_finite(step: RecordedStep, findings: ScriptFindings) -> bool:
    """Fail if an update leaves NaN in a float16 weight, as Adam's does, whose epsilon is 0 in that dtype."""
    for name, update in step.updates.items():
        if update.after and update.after.dtype == torch.float16 and (lost := int((~update.after().isfinite()).sum())):
            seen = f"the update of step {step.number} leaves {lost} of the float16 values of {name} NaN or infinite."
            findings.fail("weights", name, "update overflows", seen, step.number)
            return False
    return True


def check_rounding(steps: list[RecordedStep], updates: list[Update], findings: ScriptFindings) -> None:
    """Take the first step's `updates` in float32 and at the schedule's peak, and see what rounding leaves of them."""
    parameters = steps[0].first.parameters
    narrow = [name for name in steps[0].updates if parameters[name].weight.dtype.itemsize == 2]
    rates = {name: [step.updates[name].settings.get("lr") for step in steps if name in step.updates] for name in narrow}
    lost = total = 0.0
    for update in updates:
        own = [name for name in narrow if name in update.gradients]
        if not own or (not is_per_parameter(update.kind) and _carries_over(update, parameters[own[0]].weight.dtype)):
            continue
        for names in [[name] for name in own] if is_per_parameter(update.kind) else [list(update.before)]:
            with contextlib.suppress(Unsupported):
                after = _weights_in_float32(update, names, rates[next(filter(own.__contains__, names))])
                for name in filter(own.__contains__, names):
                    before = update.before[name]()
                    wanted = after[name].float() - before.float()
                    # The weight may be a sample.
                    scale = math.prod(parameters[name].weight.shape) / max(1, before.numel())
                    lost += scale * norm_of(wanted[after[name].to(before.dtype) == before]) ** 2
                    total += scale * norm_of(wanted) ** 2
    if lost > _MOST_LOST * total:
        dtype = dtype_name(parameters[narrow[0]].weight.dtype)
        size = f"{lost / total:.0%} of an update is too small to move the {dtype} weights."
        seen = f"at the full learning rate, {size}"
        first, defaults = steps[0].updates[narrow[0]].settings, _defaults_of(updates, narrow[0])
        if _is_rising(rates[narrow[0]]) and _peak(rates[narrow[0]], first, defaults) == rates[narrow[0]][-1]:
            return findings.note(f"The peak learning rate is not known. At the last watched one, {size}")
        findings.fail("weights", narrow[0], "update lost to rounding", seen, size=lost / total)


def _weights_in_float32(update: Update, names: list[str], rates: list[Any]) -> Any:
    def build(parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        optimizer = update.build(parameters)
        if None not in rates:
            for group in optimizer.param_groups:
                group["lr"] = _peak(rates, group, optimizer.defaults)
        return optimizer

    state = {}
    for name in names:
        recorded = update.state_before.get(name)
        if recorded and recorded.tensors and update.kind in ELEMENTWISE:
            state[name] = recorded.counters | {key: read() for key, read in recorded.tensors.items()}
    before = {name: update.before[name]().float() for name in names}
    return take_step(dataclasses.replace(update, build=build), before, state).weights


def _peak(rates: list[Any], group: dict[str, Any], defaults: dict[str, Any]) -> float:
    """A scheduler keeps it in the group. A warm-up by hand mostly leads to the rate that the optimizer was given."""
    known = [*rates, group.get("initial_lr"), group.get("max_lr")]
    if _is_rising(rates):
        known.append(defaults.get("lr"))
    return max(float(each or 0) for each in known)


def _is_rising(rates: list[Any]) -> bool:
    return None not in rates and (rates[0] < rates[-1] or not rates[0])


def _defaults_of(updates: list[Update], name: str) -> dict[str, Any]:
    return next(update for update in updates if name in update.before).build({}).defaults


def _carries_over(update: Update, dtype: torch.dtype) -> bool:
    """Whether steps that are each too small to move a weight add up, as under Kahan's summation."""

    def change(dtype: torch.dtype, rate: float, steps: int) -> float:
        parameters: dict[str, Any] = {name: torch.nn.Parameter(torch.ones(8, 8, dtype=dtype)) for name in update.before}
        optimizer = update.build(parameters)
        for group in optimizer.param_groups:
            choose_kernel(update.kind, group)
            group["lr"] = rate
        for _ in range(steps):
            for parameter in parameters.values():
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
        return max(float((1 - each.detach().double()).abs().max()) for each in parameters.values())

    try:
        rate_of_a_unit_step = 1e-3 / change(torch.float32, 1e-3, 1)
        return change(dtype, rate_of_a_unit_step * torch.finfo(dtype).eps / 64, 128) > 0
    except Exception:
        # It takes only parameters of its own shapes, or no rate. Then nothing is known against it.
        return True
