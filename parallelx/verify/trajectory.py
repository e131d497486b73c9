"""Our weights after each step of a training run, and the verdict on the updates that lead from one to the next."""

import functools
from collections.abc import Callable, Iterator

import torch

from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verify.history import History
from parallelx.verify.pieces import Reader
from parallelx.verify.replay import Replayer, Weights
from parallelx.verify.tolerance import worst_of
from parallelx.verify.updates import (
    STEP_LIMIT,
    OptimizerState,
    Update,
    UpdateRule,
    judge_checksums,
    judge_updates,
    sample_of,
)

# The share of the learning rate by which an update from a 16-bit job's packed gradients may be off.
_PACKED_STEP_LIMIT = 2**-11


class Trajectory:
    """Gives our weights after each step, and checks the updates between them.

    `norms` has the gradient norm that each step reported, and None for a step that overflowed and was skipped.
    """

    def __init__(
        self, history: History, replayer: Replayer, settings: UpdateRule, norms: dict[int, float | None]
    ) -> None:
        self._history, self._settings, self._norms = history, settings, norms
        self._has_room = replayer.keeps_models
        # The plain model's own unless the run was resumed, which leaves no gap between the checkpoint and us.
        done = history.schedule.steps[0] - 1
        self._first = history.weights(done) if done else {}
        if history.frozen or not done:
            own = replayer.plain(not history.has_narrow_weights).first_weights(history.dtype)
            self._first |= {name: read for name, read in own.items() if name in history.frozen or not done}
        self._gradients = functools.cache(history.gradients)
        self._rebuilt = functools.lru_cache(1)(self._rebuilders)
        # For each replayed step, the parameters to which the reference gives a gradient. torch decays one whose
        # gradient is zero and not one that has none, and an engine may report either as the other.
        self.trained: dict[int, set[str]] = {}
        self.final_state = OptimizerState()

    def after(self, step: int) -> Weights | None:
        """Our weights after `step`. None for step 0, whose weights are the plain model's own."""
        if not step:
            return None
        frozen = {name: self._first[name] for name in self._history.frozen}
        return Weights(f"after step {step}", frozen | self._rebuilt(step) | self._history.weights(step))

    def check_samples(self) -> tuple[Check, int]:
        """Every update, on a sample of each parameter. Also returns the first step that is wrong, or else the last."""
        history = self._history
        first = {name: sample_of(read(), history.schedule.sample_size) for name, read in self._first.items()}

        def updates() -> Iterator[Update]:
            for step, norm in self._norms.items():
                ours = history.sampled_gradients(step)
                stepped = first.keys() & self.trained.get(step, ours)
                gradients = {name: ours[name] if name in ours else torch.zeros_like(first[name]) for name in stepped}
                yield Update(step, gradients, norm or 0.0, history.sampled_weights(step), is_skipped=norm is None)

        check, step, self.final_state = judge_updates(first, updates, self._settings, history.first_optimizer())
        return check, step

    def check_whole(self, step: int) -> list[Check]:
        """One of the first updates, on every element of the parameters that are larger than their samples."""
        ours = self._history.checksums(step)
        share = STEP_LIMIT + _PACKED_STEP_LIMIT * self._history.is_coarse
        rate = max(map(self._settings.rate, range(1, step + 1)))
        checks = [
            judge_checksums(name, step, ours[name](), read(), share * rate)
            for name, read in self._rebuilt(step).items()
        ]
        return [worst_of(checks)] if checks else []

    def _rebuilders(self, step: int) -> dict[str, Reader]:
        keep: Callable = functools.cache if self._has_room else lambda read: read
        names = [name for name in self._history.checksums(step) if name in self._first]
        return {name: keep(functools.partial(self._rebuild, name, step)) for name in names}

    def _rebuild(self, name: str, last: int) -> torch.Tensor:
        progress.report()
        weight = self._first[name]().clone()
        optimizer = self._settings.optimizer([weight])
        for step in range(1, last + 1):
            ours, norm = self._gradients(step), self._norms[step]
            if norm is not None and name in self.trained.get(step, ours):
                gradient = ours[name]() if name in ours else torch.zeros_like(weight)
                # One of another shape has failed the check of the gradients.
                weight.grad = gradient.to(weight.dtype) if gradient.shape == weight.shape else torch.zeros_like(weight)
                weight.grad.mul_(self._settings.clipping(norm))
                self._settings.step(optimizer, step)
                # It would be held beside the next step's.
                weight.grad = None
                del gradient
        return weight.detach()
