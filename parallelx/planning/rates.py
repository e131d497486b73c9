"""Proves, on a sketch, that switching a model's randomness off changes nothing deterministic.

The switch goes by name and acts on the reference too, so the verdict could not see it change the model.
"""

import contextlib
from collections.abc import Collection

import torch
from torch import nn

from parallelx.data.batch import ModelInputs
from parallelx.models.calls import without_cache
from parallelx.models.randomness import FixedRates, Randomness, RateKind, set_training
from parallelx.planning.sketch import Sketch
from parallelx.utils.trees import tensors

# Rates are tried at this value. A small one, used as a threshold, might not show on a few tokens.
_LARGE = 0.4


def find_fixed_rates(model: nn.Module, example: ModelInputs, *, trains: bool) -> FixedRates:
    """Fill in the model's `FixedRates`, which `Randomness` then leaves on. The model's weights are not read."""
    fixed = FixedRates.of(model)
    kinds = {rate.kind for rate in Randomness(model).rates}
    if not kinds:
        return fixed
    # Until something is proved, evaluation stays as it is configured. If that is random, the verdict fails.
    fixed.in_eval = kinds
    changing: set[RateKind] = set()
    # A model can fail on a sketch in any way at all.
    with contextlib.suppress(Exception):
        sketch = Sketch(model, example, torch.float32)
        randomness = Randomness(sketch.model)
        runs = _Runs(sketch, randomness, training=False)
        if runs.changes(kinds):
            changing = {kind for kind in kinds if runs.changes({kind})}
            random = {kind for kind in changing if runs.is_random(kind)}
            fixed.in_eval = kinds - random
            fixed.lost |= {name: "it is random even in evaluation" for _, name in sorted(random)}
        else:
            fixed.in_eval = set()
        if trains:
            runs = _Runs(sketch, randomness, training=True)
            active = {kind for kind in kinds if runs.changes({kind})}
            fixed.in_training = {kind for kind in active if not runs.is_random(kind)}
            for _, name in sorted((active - fixed.in_training) & changing & fixed.in_eval):
                fixed.lost[name] = "in training it is random, though it also shapes what the model computes"
    return fixed


class _Runs:
    """Runs a sketch in one mode with some kinds of rate on, and compares that with a run in which all are off."""

    def __init__(self, sketch: Sketch, randomness: Randomness, *, training: bool) -> None:
        self._sketch, self._rates = sketch, randomness.rates
        self._done: dict[tuple[frozenset[RateKind], int], tuple[torch.Tensor, torch.Tensor]] = {}
        set_training(sketch.model, training)

    def changes(self, kinds: Collection[RateKind]) -> bool:
        return not torch.equal(self._run(kinds)[0], self._run(())[0])

    def is_random(self, kind: RateKind) -> bool:
        """Whether the rate makes the model draw more numbers, or makes its output depend on those it draws anyway."""
        output, generator = self._run({kind})
        if not torch.equal(generator, self._run(())[1]):
            return True
        return any(not torch.equal(self._run({kind}, seed)[0], output) for seed in range(1, 8))

    def _run(self, kinds: Collection[RateKind], seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's output, and the state in which it leaves the generator."""
        key, model = (frozenset(kinds), seed), self._sketch.model
        if key not in self._done:
            for rate in self._rates:
                setattr(rate.holder, rate.name, _LARGE if rate.kind in kinds else 0.0)
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                output = tensors(model(**self._sketch.inputs | without_cache(model)))[0]
                if not kinds and output.isnan().any():
                    raise FloatingPointError("An output with NaNs in it proves nothing.")
                self._done[key] = output, torch.default_generator.get_state()
        return self._done[key]
