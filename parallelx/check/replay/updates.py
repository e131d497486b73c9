"""Replays each parameter's updates from the ranks' weights and gradients, with the script's optimizer and settings."""

import inspect
import itertools
import pickle
from typing import Any

import torch

from parallelx.check.record import Update, Value
from parallelx.check.replay.clipping import gradient
from parallelx.check.replay.findings import Findings
from parallelx.check.replay.recorded import RecordedStep
from parallelx.errors import Unsupported, first_line
from parallelx.reporting.text import count
from parallelx.result import Check
from parallelx.training.elementwise import ELEMENTWISE
from parallelx.verify.distance import norm_of
from parallelx.verify.tolerance import verdict_on
from parallelx.verify.updates import STEP_LIMIT, compare_update, sample_of

# Of a larger parameter, an elementwise optimizer is replayed on this many values.
_SAMPLED = 2**18
# How far a 16-bit weight's change may be from the replay's, of the same dtype, as a share of it.
_NARROW_LIMIT = 0.05
_KERNEL_CHOICES = ("fused", "foreach", "capturable")


def check_updates(steps: list[RecordedStep], findings: Findings) -> None:
    """Replay every update, and compare the weights that it leaves.

    The optimizers of torch and transformers are replayed one parameter at a time; any other on all at once.
    """
    by_kind: dict[bytes, dict[str, None]] = {}
    for step in steps:
        for name, each in step.first.parameters.items():
            if each.update:
                by_kind.setdefault(each.update.kind, {})[name] = None
    has_moved = False
    for pickled, names in by_kind.items():
        kind = pickle.loads(pickled)
        is_separable = kind.__module__.startswith(("torch.optim.", "transformers."))
        for unit in [[name] for name in names] if is_separable else [list(names)]:
            replay = _Replay(kind)
            for step in steps:
                checks = replay.step(step, [name for name in unit if _is_updated(step, name, pickled)])
                for check in checks:
                    findings.add(check, step.number)
                if not all(check.passed for check in checks):
                    break
            has_moved |= replay.has_moved
    findings.note_resolution("updates", STEP_LIMIT)
    if not has_moved:
        findings.note("No weight moved in these steps, as at the start of a warm-up. Raise --steps to check an update.")


def check_stale_parameters(step: RecordedStep, findings: Findings) -> None:
    """Fail if the optimizer or the clipping has parameters from before sharding, which get no gradient."""
    parameters = step.first.parameters
    holders = {
        "the optimizer": {name for name, each in parameters.items() if each.update},
        "the clipping": {name for clip in step.first.clips for name in clip.names},
    }
    for holder, held in holders.items():
        idle = {each.weight.shape for name in held if not (each := parameters[name]).aliases and not each.gradient}
        missed = [name for name, each in parameters.items() if each.gradient and name not in held]
        if missed := [name for name in missed if parameters[name].weight.shape in idle]:
            seen = f"{holder} lacks {count(len(missed), 'parameter')}, such as {missed[0]}, and has old copies of them."
            findings.fail("weights", missed[0], "stale parameters", seen, step.number)


def check_updates_persist(steps: list[RecordedStep], findings: Findings) -> None:
    """Fail if a weight is back at its old value when the next step starts. Any other change between steps is noted."""
    changed = []
    for earlier, step in itertools.pairwise(steps):
        for name in (each for each in earlier.first.parameters if each in step.first.parameters):
            before, now = earlier.first.parameters[name], step.first.parameters[name].weight
            if before.update and before.update.after and not now.equals(before.update.after):
                if now.equals(before.weight):
                    findings.add(Check("weights", False, None, None, name, "the update was undone"), earlier.number)
                    return
                changed.append(name)
    if changed:
        findings.note(f"The script changes {changed[0]} between steps. That change was not checked.")


def _is_updated(step: RecordedStep, name: str, kind: bytes) -> bool:
    update = step.first.parameters[name].update if name in step.first.parameters else None
    return update is not None and update.kind == kind


class _Replay:
    """One optimizer, with a group for each parameter. Its moments follow from the recorded gradients."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._optimizer: Any = None
        self._parameters: dict[str, torch.Tensor] = {}
        self._is_adam = kind in (torch.optim.Adam, torch.optim.AdamW)
        self.has_moved = False

    def step(self, step: RecordedStep, names: list[str]) -> list[Check]:
        if not names:
            return []
        before = {name: self._part(step.first.parameters[name].weight()) for name in names}
        try:
            for parameter in self._parameters.values():
                parameter.grad = None
            for name in names:
                self._prepare(step, name, before[name])
            self._optimizer.step()
        except Exception as error:
            raise Unsupported(f"{self._kind.__name__} cannot be replayed on the CPU ({first_line(error)}).") from error
        return [self._compare(name, before[name], _update(step, name)) for name in names]

    def _prepare(self, step: RecordedStep, name: str, weight: torch.Tensor) -> None:
        update, is_wide = _update(step, name), self._is_adam and weight.itemsize > 2
        # Adam is replayed in float64. Others may compute something else there, and 16 bits must round alike.
        settings = {key: each for key, each in update.settings.items() if not (is_wide and key in _KERNEL_CHOICES)}
        settings |= {"capturable": False} if "capturable" in settings else {}
        if name not in self._parameters:
            self._add(name, torch.empty_like(weight, dtype=torch.float64 if is_wide else None), settings, update)
        parameter, applied = self._parameters[name], gradient(step.first, name, clipped=True)
        parameter.copy_(weight)
        if applied is None and weight.dtype != step.first.parameters[name].dtype and _is_deepspeed(step):
            # Beside master weights, DeepSpeed takes a missing gradient for zero.
            applied = torch.zeros(step.first.parameters[name].weight.shape)
        parameter.grad = None if applied is None else self._part(applied).to(parameter)
        self._optimizer.param_groups[list(self._parameters).index(name)].update(settings)

    def _add(self, name: str, parameter: torch.Tensor, settings: dict[str, Any], update: Update) -> None:
        group = {"params": [parameter], **settings}
        if self._optimizer is None:
            accepted = inspect.signature(self._kind).parameters
            self._optimizer = self._kind([group], **{key: settings[key] for key in settings.keys() & accepted.keys()})
        else:
            self._optimizer.add_param_group(group)
        self._parameters[name] = parameter
        for key, each in (update.state or {}).items():
            if isinstance(each, Value):
                each = self._part(each()).to(parameter)
            elif key == "step" and self._kind in ELEMENTWISE:
                each = torch.tensor(float(each))
            self._optimizer.state[parameter][key] = each

    def _part(self, tensor: torch.Tensor) -> torch.Tensor:
        return sample_of(tensor, _SAMPLED) if self._kind in ELEMENTWISE else tensor

    def _compare(self, name: str, before: torch.Tensor, update: Update) -> Check:
        assert update.after is not None
        after, expected = self._part(update.after()), self._parameters[name]
        self.has_moved |= not after.equal(before)
        if before.itemsize == 2:
            check = _compare_narrow(name, before, after, expected)
        else:
            before, after, expected = (each.reshape(-1).double() for each in (before, after, expected))
            rate = update.settings["lr"] if self._is_adam else None
            check = compare_update(before, after, expected, [name], torch.tensor([before.numel()]), rate)
        if not check.passed:
            wrong = f"the update is not the one that {self._kind.__name__} makes from the recorded gradients"
            check.detail = wrong + (f"; {check.detail}" if check.detail else "")
        return check


def _compare_narrow(name: str, before: torch.Tensor, after: torch.Tensor, expected: torch.Tensor) -> Check:
    """Compare an update of 16-bit weights. A few values may be one rounding step off, as another kernel leaves them."""
    before, after, expected = (each.reshape(-1).double() for each in (before, after, expected))
    error = (after - expected).abs().nan_to_num(torch.inf)
    near = (error > 0) & (error <= 2**-7 * expected.abs())
    if near.sum() <= max(2, 0.02 * len(error)):
        error[near] = 0
    return verdict_on("weights", norm_of(error) / max(norm_of(expected - before), 1e-30), _NARROW_LIMIT, name)


def _update(step: RecordedStep, name: str) -> Update:
    update = step.first.parameters[name].update
    assert update is not None
    return update


def _is_deepspeed(step: RecordedStep) -> bool:
    return any(model.setup.engine == "deepspeed" for model in step.first.models.values())
