"""The two runs of the plain model that every result is judged by: the truth, and the one whose error is the noise."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from parallelx.errors import NoReference, Unsupported, UserError
from parallelx.utils.generators import generator_of
from parallelx.utils.memory import is_out_of_memory
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.record.tensor_file import Readers
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, Precision, ReferenceModel, nudged

T = TypeVar("T")
Model = TypeVar("Model", bound=ReferenceModel)

_MOST_REDRAWS = 6
# A random choice between two is the same in this many further runs once in 16 times.
_SEEDS = 4
# Two copies of a model with fewer parameters than this take no room worth counting.
_SMALL_MODEL = 2**24


@dataclass(frozen=True)
class StepWeights:
    """The ranks' weights at one moment, under a label that tells it from other moments. Frozen ones are left out."""

    label: str
    readers: Readers


@dataclass
class Reference(Generic[Model]):
    """Builds and keeps the two models. A caller says only how to `build` one, and how the ranks round."""

    build: Callable[[Precision], Model]
    # The dtype of the ranks' matmuls, and the one whose rounding errors they have: TF32 has float16's digits.
    dtype: torch.dtype
    rounding: torch.dtype
    budget: ReferenceBudget
    # For the files of replays.
    folder: Path
    # The sizes of the axes that split the model, the tensor axis first, by which a wrong result is often scaled.
    factors: tuple[int, ...] = ()
    trains: bool = True
    # The model has failed or overflowed in the other dtype, so both runs are in the ranks' own.
    is_narrowed: bool = False
    # Whether a whole model's budget has room for both, as that of one which trains always has.
    keeps_both: bool = False
    notes: list[str] = field(default_factory=list)
    # By `is_truth`, each with the weights that it has been given.
    _models: dict[bool, tuple[Model, StepWeights | None]] = field(default_factory=dict)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance.of(self.rounding)

    def precision(self, is_truth: bool) -> Precision:
        other = self._other_dtype()
        if other is None:
            return Precision(jitter=0.0 if is_truth else torch.finfo(self.rounding).eps, is_truth=is_truth)
        # A float64 model is its own truth, and float32 shows its noise.
        takes_other = not is_truth if self.dtype == torch.float64 else is_truth
        return Precision(other if takes_other else None, is_truth=is_truth)

    def model(self, is_truth: bool, weights: StepWeights | None = None) -> Model:
        """One of the two models, with `weights` or else with the first ones."""
        if (not is_truth) in self._models and not self._has_room_for_two(self._models[not is_truth][0]):
            del self._models[not is_truth]
            gc.collect()
        if is_truth not in self._models or not _replaces(weights, self._models[is_truth][1]):
            self._models.pop(is_truth, None)
            self._models[is_truth] = self.build(self.precision(is_truth)), None
        model, loaded = self._models[is_truth]
        if weights and not (loaded and loaded.label == weights.label):
            model.load(weights.readers)
            self._models[is_truth] = model, weights
        return model

    def run(self, work: Callable[["Reference[Model]"], T]) -> T:
        """Do `work`. If the plain model fails or overflows, do it again, and all later work, in the ranks' dtype.

        Some models do not survive float64: a mask of its least value overflows in a float32 softmax, which may show
        only in the backward.
        """
        other = self._other_dtype()
        try:
            return work(self)
        except Exception as error:
            if other is None or not _may_depend_on_dtype(error):
                raise
        self._set_narrowed(True)
        try:
            outcome = work(self)
        except Exception:
            self._set_narrowed(False)
            raise
        self.notes.append(
            f"The unsplit model fails or overflows in {dtype_name(other)}, so its rounding error was estimated in "
            f"{dtype_name(self.dtype)}."
        )
        return outcome

    def redrawn(self, weights: StepWeights | None) -> Iterator[StepWeights]:
        """Weights that hardly differ from these, each of which gives a run other rounding errors."""
        given = dict(weights.readers) if weights else {}
        readers = self.model(False, weights).first_weights(torch.float32, but=given) | given

        def moved(label: str, name: str) -> torch.Tensor:
            return nudged(label + name, readers[name](), 2 * self.tolerance.floor, one_in=128)

        for number in range(_MOST_REDRAWS):
            label = f"{weights.label if weights else 'first'}, draw {number}"
            yield StepWeights(label, {name: functools.partial(moved, label, name) for name in readers})

    def is_random(self, inputs: Mapping[str, Any], mode: Mode, weights: StepWeights | None = None) -> bool:
        """Whether the plain model's output depends on random numbers, at these weights or within rounding of them.

        Drawing numbers is not enough: a layer drop at a rate of 0 draws them too. And a model that only breaks ties
        at random may have a tie on the ranks, and none in a run that rounds otherwise.
        """

        def run(at: StepWeights | None, seed: int) -> tuple[list[torch.Tensor], bool]:
            plain = self.model(False, at)
            plain.set_mode(mode)
            return _seeded_outputs(plain, inputs, seed)

        (first, has_drawn), (again, _) = run(weights, 0), run(weights, 0)
        # A GPU's atomic sums differ from run to run, but only by rounding.
        slack = 0.0 if _are_close(first, again, 0.0) else self.tolerance.limit(0.0)
        if not _are_close(first, again, slack):
            return True
        if not has_drawn:
            return False
        for nearby in itertools.chain([weights], self.redrawn(weights)):
            first = run(nearby, 0)[0]
            if any(not _are_close(first, run(nearby, 1 + seed)[0], slack) for seed in range(_SEEDS)):
                return True
        return False

    def release(self) -> None:
        self._models.clear()
        gc.collect()

    def _other_dtype(self) -> torch.dtype | None:
        """The dtype that the ranks' is compared with, if there is one that the model runs in and has room for."""
        if self.is_narrowed:
            return None
        if self.dtype == torch.float64:
            return torch.float32
        return None if self.budget.widest == dtype_name(self.dtype) else wider_than(self.dtype)

    def _set_narrowed(self, is_narrowed: bool) -> None:
        self.is_narrowed = is_narrowed
        self._models.clear()

    def _has_room_for_two(self, plain: Model) -> bool:
        is_small = sum(parameter.numel() for parameter in plain.model.parameters()) < _SMALL_MODEL
        return not self.budget.is_streamed and (self.trains or self.keeps_both or is_small)


def _replaces(weights: StepWeights | None, loaded: StepWeights | None) -> bool:
    """Whether loading `weights` leaves nothing of those that were loaded before."""
    return loaded is None or (weights is not None and loaded.readers.keys() <= weights.readers.keys())


def wider_than(dtype: torch.dtype) -> torch.dtype:
    """The truth's dtype. Beside 16-bit rounding, float32's is nothing."""
    return torch.float32 if dtype.itemsize == 2 else torch.float64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _may_depend_on_dtype(error: Exception) -> bool:
    if isinstance(error, NoReference):
        return True
    return not isinstance(error, Unsupported | UserError | OSError) and not is_out_of_memory(error)


def _seeded_outputs(plain: ReferenceModel, inputs: Mapping[str, Any], seed: int) -> tuple[list[torch.Tensor], bool]:
    """The model's outputs under a seed, and whether it drew from torch's generators. They are left as they were."""
    with contextlib.ExitStack() as undo, torch.no_grad():
        seeded = {}
        for generator in {torch.default_generator, generator_of(plain.device)}:
            undo.callback(generator.set_state, generator.get_state())
            seeded[generator] = generator.manual_seed(seed).get_state()
        outputs = plain.results(dict(inputs))
        return outputs, any(not generator.get_state().equal(state) for generator, state in seeded.items())


def _are_close(first: list[torch.Tensor], second: list[torch.Tensor], slack: float) -> bool:
    """Whether two runs' outputs differ by at most `slack` times their size."""
    for one, other in zip(first, second, strict=True):
        if one.shape != other.shape:
            return False
        one, other = one.float().nan_to_num(0, 0, 0), other.float().nan_to_num(0, 0, 0)
        if (one - other).norm() > slack * one.norm():
            return False
    return True
