"""A job's weights after each step of a training run, and the verdict on the updates that lead from one to the next."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.parallel.training.optimizer import ELEMENTWISE
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verdict.compare.tolerance import worst_of
from parallelx.verdict.compare.updates import STEP_LIMIT, compare_checksums
from parallelx.verdict.record.history import History
from parallelx.verdict.record.micro_batches import Reader
from parallelx.verdict.record.step import Update
from parallelx.verdict.record.tensor_file import sample_of
from parallelx.verdict.reference.reference import Reference, StepWeights
from parallelx.verdict.updates import ADAMS, UpdateVerdict, choose_kernel, judge_updates

# The share of the learning rate by which an update from a 16-bit job's rounded gradients may be off.
_ROUNDED_STEP_LIMIT = 2**-11


@dataclass(frozen=True)
class UpdateRule:
    """What a job's config asks for: an optimizer's class and arguments, and the norm to which gradients are clipped."""

    kind: Any
    settings: dict[str, Any]
    clip: float | None = None
    # Each step's learning rate, if that is not the settings'.
    schedule: Callable[[int], float] | None = None

    @property
    def is_adam(self) -> bool:
        return self.kind in ADAMS

    @property
    def is_elementwise(self) -> bool:
        """Whether a sample of the elements is known to be updated as it would be within the whole."""
        return self.kind in ELEMENTWISE

    def rate(self, step: int) -> float:
        return self.schedule(step) if self.schedule else self.settings["lr"]

    def clipping(self, norm: float) -> float:
        """What gradients of this norm are multiplied by."""
        return min(1.0, self.clip / (norm + 1e-6)) if self.clip else 1.0

    def mistakes(self) -> Iterator[tuple[str, "UpdateRule"]]:
        """The rules that common faults follow instead, each with its description."""
        if self.settings.get("weight_decay"):
            undecayed = self.settings | {"weight_decay": 0.0}
            yield "the weights were not decayed", dataclasses.replace(self, settings=undecayed)
        if self.schedule:
            yield "the learning rate did not follow its schedule", dataclasses.replace(self, schedule=None)
        if self.clip:
            yield "the gradients were not clipped", dataclasses.replace(self, clip=None)


class Trajectory:
    """Gives the ranks' weights after each step, and checks the updates between them.

    `norms` has the gradient norm that each step reported, and None for a step that overflowed and was skipped.
    """

    def __init__(
        self, history: History, reference: Reference, rule: UpdateRule, norms: dict[int, float | None]
    ) -> None:
        self._history, self._rule, self._norms = history, rule, norms
        self._has_room = not reference.budget.is_streamed
        # The plain model's own unless the run was resumed, which leaves no gap between the checkpoint and the ranks.
        done = history.schedule.steps[0] - 1
        self._first = history.weights(done) if done else {}
        if history.frozen or not done:
            own = reference.model(not history.has_narrow_weights).first_weights(history.dtype)
            self._first |= {name: read for name, read in own.items() if name in history.frozen or not done}
        self._gradients = functools.cache(history.gradients)
        self._rebuilt = functools.lru_cache(1)(self._rebuilders)
        # For each replayed step, the parameters to which the reference gives a gradient. torch decays one whose
        # gradient is zero and not one that has none, and an engine may report either as the other.
        self.trained: dict[int, set[str]] = {}

    def after(self, step: int) -> StepWeights | None:
        """The weights after `step`. None for step 0, whose weights are the plain model's own."""
        if not step:
            return None
        frozen = {name: self._first[name] for name in self._history.frozen}
        return StepWeights(f"after step {step}", frozen | self._rebuilt(step) | self._history.weights(step))

    def check_updates(self) -> UpdateVerdict:
        """Replay every update. If one is wrong, say which common mistake explains it, if any does."""
        first = dict(self._first)
        for name in filter(self._history.is_sampled, self._first):
            first[name] = sample_of(first[name](), self._history.schedule.sample_size).clone
        verdict = judge_updates(list(self._updates(first, self._rule)))
        weights = verdict.checks[0]
        if weights.passed:
            return verdict
        for words, mistake in self._rule.mistakes():
            with contextlib.suppress(Unsupported):
                other = judge_updates(list(self._updates(first, mistake)))
                if other.checks[0].passed or other.step > verdict.step:
                    weights.detail = f"the update of step {verdict.step} is wrong; {words}"
                    break
        return verdict

    def check_whole(self, step: int) -> list[Check]:
        """One of the first updates, on every element of the parameters that are larger than their samples."""
        actual = self._history.checksums(step)
        share = STEP_LIMIT + _ROUNDED_STEP_LIMIT if self._history.is_coarse else STEP_LIMIT
        checks = [
            compare_checksums(name, step, actual[name](), read(), share * max(map(self._rule.rate, range(1, step + 1))))
            for name, read in self._rebuilt(step).items()
        ]
        return [dataclasses.replace(worst_of(checks), step=step)] if checks else []

    def _updates(self, before: dict[str, Reader], rule: UpdateRule) -> Iterator[Update]:
        history = self._history
        names = list(before)
        state_before = history.optimizer(history.schedule.steps[0] - 1)
        for step, norm in self._norms.items():
            actual, after = history.replayed_gradients(step), history.replayed_weights(step)
            gradients: dict[str, Reader] = {}
            if norm is not None:
                for name in before.keys() & self.trained.get(step, actual):
                    gradients[name] = functools.partial(_applied, actual.get(name), before[name], rule.clipping(norm))
            build = functools.partial(self._build, rule, step)
            yield Update(step, rule.kind, build, before, gradients, after, state_before, history.optimizer(step))
            before = {name: after[name] for name in names if name in after}
            state_before = {}

    def _build(self, rule: UpdateRule, step: int, parameters: dict[str, torch.Tensor]) -> torch.optim.Optimizer:
        trained = [parameter for name, parameter in parameters.items() if name not in self._history.frozen]
        optimizer = rule.kind([{"params": trained}], **rule.settings)
        in_group, attributes = self._history.shared_numbers(step - 1)
        optimizer.param_groups[0].update(in_group, lr=rule.rate(step))
        vars(optimizer).update(attributes)
        return optimizer

    def _rebuilders(self, step: int) -> dict[str, Reader]:
        keep: Callable = functools.cache if self._has_room else lambda read: read
        names = [name for name in self._history.checksums(step) if name in self._first]
        return {name: keep(functools.partial(self._rebuild, name, step)) for name in names}

    def _rebuild(self, name: str, last: int) -> torch.Tensor:
        """A whole weight after step `last`, of which only checksums were recorded."""
        progress.report()
        weight = self._first[name]().clone()
        optimizer = self._rule.kind([weight], **self._rule.settings)
        choose_kernel(self._rule.kind, optimizer.param_groups[0])
        for step in range(1, last + 1):
            actual, norm = self._gradients(step), self._norms[step]
            if norm is not None and name in self.trained.get(step, actual):
                gradient = actual[name]() if name in actual else torch.zeros_like(weight)
                # One of another shape has failed the check of the gradients.
                weight.grad = gradient.to(weight.dtype) if gradient.shape == weight.shape else torch.zeros_like(weight)
                weight.grad.mul_(self._rule.clipping(norm))
                optimizer.param_groups[0]["lr"] = self._rule.rate(step)
                optimizer.step()
                # It would be held beside the next step's.
                weight.grad = None
                del gradient
        return weight.detach()


def _applied(gradient: Reader | None, weight: Reader, clipping: float) -> torch.Tensor:
    return gradient() * clipping if gradient else torch.zeros_like(weight())
