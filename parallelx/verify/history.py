"""What a training run keeps for its replay: a sample of every step's weights and gradients, and some steps whole."""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from parallelx.checkpoint.files import TRAINING, read_training_state
from parallelx.models.weights import StoredWeights
from parallelx.verify.distance import norm_of
from parallelx.verify.observation import Observation
from parallelx.verify.replay import Weights
from parallelx.verify.tensor_file import StoredTensor
from parallelx.verify.updates import MOMENTS, OptimizerState, sample_of

NamedTensors = Iterable[tuple[str, torch.Tensor]]

_FEWEST_STEPS, _MOST_STEPS = 4, 32
# Beyond the fewest steps, as many are kept whole as fit in this, at 8 bytes a parameter.
_WHOLE_BYTES = 2**30
# The samples of one parameter in all steps together; and the bounds on one of them.
_SAMPLED, _SMALLEST_SAMPLE, _LARGEST_SAMPLE = 2**18, 2**8, 2**14


@dataclass(frozen=True)
class Schedule:
    """The steps of a run, counted from 1, and those among them that are replayed."""

    steps: range
    replayed: tuple[int, ...]

    @classmethod
    def of(cls, steps: range, parameters: int, seed: int) -> "Schedule":
        """A long run replays its first steps, its last, and a seeded sample between."""
        count = min(max(_WHOLE_BYTES // (8 * max(1, parameters)), _FEWEST_STEPS), _MOST_STEPS)
        if len(steps) <= count:
            return cls(steps, tuple(steps))
        first = max(2, count // 4)
        between = random.Random(seed).sample(steps[first:-1], count - first - 1)
        return cls(steps, (*steps[:first], *sorted(between), steps[-1]))

    @property
    def sample_size(self) -> int:
        return min(max(_SAMPLED // len(self.steps), _SMALLEST_SAMPLE), _LARGEST_SAMPLE)

    @property
    def has_gaps(self) -> bool:
        """Whether any step from the very first goes without a replay."""
        return len(self.replayed) < self.steps[-1]

    def stored_copies(self) -> int:
        """How many tensors of each parameter's size are kept."""
        return 2 * len(self.replayed) + (self.steps[0] > 1)


class History:
    """Writes a run into an observation on the ranks, and reads it back for the verdict."""

    def __init__(self, observation: Observation, schedule: Schedule) -> None:
        self._observation, self.schedule = observation, schedule

    def record_gradients(self, step: int, gradients: NamedTensors) -> None:
        norms = self._record(
            self._gradient_prefix(step), gradients, is_whole=step in self.schedule.replayed, norms=True
        )
        self._observation.values.setdefault("norms of the gradients", {})[step] = math.hypot(*norms)

    def record_weights(self, step: int, weights: NamedTensors) -> None:
        """The weights after `step`."""
        self._record(self._weight_prefix(step), weights, is_whole=self.has_weights(step), norms=False)

    def record_optimizer(self, checkpoint: Path) -> None:
        """The state that the run starts from. It is read at once, as the run may overwrite its source."""
        if self._observation.folder:
            self._observation.values["first optimizer state"] = self.optimizer_in(checkpoint)

    def optimizer_in(self, checkpoint: Path) -> OptimizerState:
        stored, state = StoredWeights.in_folder(checkpoint / TRAINING, "optimizer"), OptimizerState()
        for name, counters in read_training_state(checkpoint)["counters"].items():
            if all(f"{key}.{name}" in stored for key in MOMENTS):
                state.entries[name] = {
                    key: sample_of(stored.read(f"{key}.{name}"), self.schedule.sample_size).clone() for key in MOMENTS
                } | {"step": torch.tensor(float(counters["step"]))}
        return state

    def first_optimizer(self) -> OptimizerState:
        return self._observation.values.get("first optimizer state") or OptimizerState()

    def has_weights(self, step: int) -> bool:
        """Whether the weights after `step` are kept whole."""
        return step + 1 in self.schedule.replayed or step == self.schedule.steps[-1]

    def weights(self, step: int) -> Weights | None:
        """Ours after `step`. Before the first they are not ours but the plain model's own, which leaves no gap."""
        return Weights(self._weight_prefix(step), self.stored_weights(step)) if step else None

    def stored_weights(self, step: int) -> dict[str, StoredTensor]:
        return self._observation.readers(self._weight_prefix(step))

    def gradients(self, step: int) -> dict[str, StoredTensor]:
        return self._observation.readers(self._gradient_prefix(step))

    def norm(self, step: int) -> float:
        """That of the gradients which were recorded, whatever the engine reported."""
        return self._observation.values["norms of the gradients"][step]

    def sampled_weights(self, step: int) -> dict[str, torch.Tensor]:
        return self._samples(self._weight_prefix(step))

    def sampled_gradients(self, step: int) -> dict[str, torch.Tensor]:
        return self._samples(self._gradient_prefix(step))

    def _gradient_prefix(self, step: int) -> str:
        return "grad" if step == self.schedule.steps[0] else f"grad in step {step}"

    def _weight_prefix(self, step: int) -> str:
        return "weight" if step == self.schedule.steps[-1] else f"weight after step {step}"

    def _record(self, prefix: str, tensors: NamedTensors, *, is_whole: bool, norms: bool) -> list[float]:
        observation, samples, found = self._observation, {}, []
        for name, tensor in tensors:
            if is_whole:
                observation.record(f"{prefix}.{name}", tensor)
            if observation.folder:
                samples[name] = sample_of(tensor, self.schedule.sample_size).clone()
                found += [norm_of(tensor)] if norms else []
        if samples:
            observation.store(f"samples of {prefix}", torch.cat(list(samples.values())))
            observation.values[f"samples of {prefix}"] = {name: len(sample) for name, sample in samples.items()}
        return found

    def _samples(self, prefix: str) -> dict[str, torch.Tensor]:
        sizes = self._observation.values.get(f"samples of {prefix}", {})
        parts = self._observation[f"samples of {prefix}"].split(list(sizes.values())) if sizes else ()
        return dict(zip(sizes, parts, strict=True))
