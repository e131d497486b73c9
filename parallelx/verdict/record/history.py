"""What a training run keeps for its replay: a sample of every step's weights and gradients, and some steps whole."""

import collections
import functools
import math
import random
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.checkpoint.optimizer_state import SavedOptimizer
from parallelx.utils.trees import NamedTensors
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import Reader, checksums, sample_of, scaled_to_half

_FEWEST_STEPS, _MOST_STEPS = 4, 32
# Beyond the fewest steps, as many are kept whole as fit in this, at 8 bytes a parameter.
_WHOLE_BYTES = 2**30
_MOST_REBUILT = 3
# The samples of one parameter in all steps together; and the bounds on one of them.
_SAMPLED, _SMALLEST_SAMPLE, _LARGEST_SAMPLE = 2**18, 2**8, 2**14


@dataclass(frozen=True)
class ReplaySchedule:
    """The steps of a run, counted from 1, and those among them that are replayed."""

    steps: range
    replayed: tuple[int, ...]
    # Whether the first steps' weights may be kept as checksums. The limits on those hold only for Adam.
    may_rebuild: bool = True
    # Whether updates may be replayed on samples, which takes an elementwise optimizer. If not, all steps are whole.
    may_sample: bool = True
    # Whether the last weights are run, as in an evaluation. If not, their samples will do.
    runs_last_weights: bool = True
    # Whether the weights that can be rebuilt are kept whole all the same, for judges that replay a single step.
    keeps_rebuilt: bool = False

    @classmethod
    def of(cls, steps: range, parameters: int, seed: int) -> "ReplaySchedule":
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

    @property
    def rebuilt(self) -> range:
        """The first steps. The verdict gets their weights by replaying the updates, so only checksums are kept."""
        count = next((step for step in range(_MOST_REBUILT) if step + 1 not in self.replayed), _MOST_REBUILT)
        return range(1, count + 1 if self.may_rebuild else 1)

    def has_whole(self, step: int) -> bool:
        """Whether the large weights after `step` are in the record."""
        is_rebuilt = step in self.rebuilt and not self.keeps_rebuilt
        return not self.may_sample or (step in self.with_weights and not is_rebuilt)

    @property
    def with_weights(self) -> set[int]:
        """The steps whose weights the verdict needs whole."""
        before = {step - 1 for step in self.replayed if step > 1}
        return before | {self.steps[-1]} if self.runs_last_weights else before


@dataclass
class History:
    """Writes a run into an observation on the ranks, and reads it back for the verdict."""

    _observation: Observation
    schedule: ReplaySchedule
    # The dtype of the trained weights on the ranks.
    dtype: torch.dtype = torch.float32
    # Whether the gradients are those of a 16-bit computation, whose last bits say nothing and are not kept.
    is_coarse: bool = False
    # Whether the first gradients are kept bit for bit, for other uses than the replay.
    keeps_first_gradients: bool = False
    # The parameters that do not train. Only samples of them are kept, since the plain model has its own.
    frozen: Set[str] = frozenset()
    # Whether the frozen parameters are in 16 bits.
    has_narrow_weights: bool = False

    def record_gradients(self, step: int, gradients: NamedTensors) -> None:
        observation, prefix = self._observation, self._gradient_prefix(step)
        norms = []
        is_whole = step in self.schedule.replayed or not self.schedule.may_sample
        may_round = self.is_coarse and not (self.keeps_first_gradients and step == self.schedule.steps[0])
        for name, gradient in self._sampling(prefix, gradients):
            half = None
            if is_whole and may_round and observation.folder and self._is_large(gradient):
                half = scaled_to_half(gradient)
            if is_whole:
                observation.record(f"{prefix}.{name}", gradient, store=not half)
            if half:
                observation.store(f"{prefix}.{name}", half[0])
                observation.values.setdefault(f"scales of {prefix}", {})[name] = half[1]
            if observation.folder:
                norms.append(norm_of(gradient))
        observation.values.setdefault("norms of the gradients", {})[step] = math.hypot(*norms)

    def record_weights(self, step: int, weights: NamedTensors) -> None:
        """Record the weights after `step`."""
        observation, prefix = self._observation, self._weight_prefix(step)
        for name, weight in self._sampling(prefix, weights):
            if name in self.frozen:
                continue
            is_rebuilt = step in self.schedule.rebuilt and self._is_large(weight)
            if is_rebuilt and observation.folder:
                observation.store(f"checksums of {prefix}.{name}", checksums(weight))
            is_needed = step in self.schedule.with_weights
            is_kept = self.schedule.has_whole(step) or (is_needed and not is_rebuilt)
            if is_kept or is_needed or step == self.schedule.steps[-1]:
                observation.record(f"{prefix}.{name}", weight, store=is_kept)

    def record_optimizer(self, step: int, optimizer: SavedOptimizer) -> None:
        """Record the optimizer's state after `step`. All ranks call this, before the first step and after each.

        An elementwise optimizer's tensors are kept only at the two ends, since the replay can derive those between.
        Another's may be quantised, and then one rounding would set the replay on a path of its own.
        """
        observation, schedule = self._observation, self.schedule
        has_tensors = not schedule.may_sample or step in (schedule.steps[0] - 1, schedule.steps[-1])
        readers: dict[str, dict[str, Reader]] = collections.defaultdict(dict)
        if has_tensors:
            for full_name, tensor in optimizer.whole_tensors():
                if observation.folder:
                    key, _, name = full_name.partition(".")
                    kept = sample_of(tensor, schedule.sample_size) if schedule.may_sample else tensor
                    observation.store(f"optimizer after step {step}.{full_name}", kept)
                    readers[name][key] = observation.stored[f"optimizer after step {step}.{full_name}"]
        if not observation.folder:
            return
        counters, miscounted = optimizer.counters(), optimizer.miscounted()
        is_on_cpu = optimizer.model.mesh.device.type == "cpu"
        observation.values[f"optimizer after step {step}"] = {
            name: ParameterState(
                counters.get(name, {}), readers[name] if has_tensors else None, name in miscounted, is_on_cpu
            )
            for group in optimizer.description["groups"]
            for name in group["parameters"]
        }
        observation.values[f"shared numbers after step {step}"] = optimizer.shared_numbers()

    def optimizer(self, step: int) -> dict[str, ParameterState]:
        """The optimizer's state after `step`, by parameter. It is empty if the engine does not show it."""
        return self._observation.values.get(f"optimizer after step {step}", {})

    def shared_numbers(self, step: int) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._observation.values.get(f"shared numbers after step {step}", ({}, {}))

    def weights(self, step: int) -> dict[str, Reader]:
        """The weights after `step` that were kept whole."""
        return self._observation.readers(self._weight_prefix(step))

    def checksums(self, step: int) -> dict[str, Reader]:
        """The checksums of the large weights after a step that is rebuilt."""
        return self._observation.readers(f"checksums of {self._weight_prefix(step)}")

    def gradients(self, step: int) -> dict[str, Reader]:
        readers = self._observation.readers(self._gradient_prefix(step))
        for name, scale in self._observation.values.get(f"scales of {self._gradient_prefix(step)}", {}).items():
            readers[name] = functools.partial(_unscaled, readers[name], scale)
        return readers

    def norm(self, step: int) -> float:
        """The norm of the gradients that were recorded, whatever norm the engine reported."""
        return self._observation.values["norms of the gradients"][step]

    def update(self, step: int) -> tuple[dict[str, Reader], dict[str, Reader]]:
        """The step's gradients and the weights after it, for a replay: samples, or whole where those would not do."""
        return self._replayed(self._gradient_prefix(step)), self._replayed(self._weight_prefix(step))

    def stored_bytes(self, sizes: Mapping[str, int]) -> int:
        """About how much is kept of parameters with so many elements, under an optimizer with Adam's state."""
        schedule, itemsize = self.schedule, self.dtype.itemsize
        steps, is_resumed = len(schedule.steps), schedule.steps[0] > 1
        total = 0
        for name, size in sizes.items():
            sample = min(size, schedule.sample_size) * itemsize
            if name in self.frozen:
                total += sample * (steps + is_resumed)
                continue
            whole, is_large = size * itemsize, schedule.may_sample and size > schedule.sample_size
            gradient = size * 2 if is_large and self.is_coarse else whole
            if schedule.may_sample:
                weights = [step for step in schedule.with_weights if schedule.has_whole(step) or not is_large]
                total += gradient * len(schedule.replayed) + whole * len(weights) + sample * (2 * steps + 2)
                total += 3 * sample * is_resumed
            else:
                total += gradient * steps + 3 * whole * (steps + is_resumed)
        return total

    def is_sampled(self, name: str) -> bool:
        return self.schedule.may_sample or name in self.frozen

    def _gradient_prefix(self, step: int) -> str:
        return "grad" if step == self.schedule.steps[0] else f"grad in step {step}"

    def _weight_prefix(self, step: int) -> str:
        return f"weight after step {step}"

    def _is_large(self, tensor: torch.Tensor) -> bool:
        return self.schedule.may_sample and tensor.numel() > self.schedule.sample_size

    def _sampling(self, prefix: str, tensors: NamedTensors) -> NamedTensors:
        """Pass the tensors on, and keep a sample of each."""
        observation = self._observation
        samples = {}
        for name, tensor in tensors:
            if observation.folder and self.is_sampled(name):
                samples[name] = sample_of(tensor, self.schedule.sample_size).to(self.dtype, copy=True)
            yield name, tensor.detach()
        if samples:
            observation.store(f"samples of {prefix}", torch.cat(list(samples.values())))
            observation.values[f"samples of {prefix}"] = {name: len(sample) for name, sample in samples.items()}

    def _replayed(self, prefix: str) -> dict[str, Reader]:
        observation = self._observation
        readers = {} if self.schedule.may_sample else observation.readers(prefix)
        start = 0
        for name, size in observation.values.get(f"samples of {prefix}", {}).items():
            samples = observation.stored[f"samples of {prefix}"]
            readers[name] = functools.partial(samples.rows, slice(start, start + size))
            start += size
        return readers


def _unscaled(read: Reader, scale: float) -> torch.Tensor:
    return read().float().div_(scale)
