"""Runs the plain model again from what the ranks recorded: their weights, their routing, their modules' outputs."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch

from parallelx.result import Check
from parallelx.verify.models import redrawn
from parallelx.verify.modules import ModuleReplay
from parallelx.verify.pieces import MicroBatchTrace, Reader, spans_of
from parallelx.verify.relu_flips import NearZero, ReluFlips
from parallelx.verify.routing import Choices, Follower, check_routing
from parallelx.verify.row_parts import RowParts, count_rows
from parallelx.verify.tensor_file import TensorFile
from parallelx.verify.tolerance import Tolerance

T = TypeVar("T")
_MOST_REDRAWS = 6


class Replayable(Protocol):
    """The plain model at one dtype."""

    model: Any
    parts: RowParts

    def set_training(self, training: bool) -> None: ...

    def load(self, weights: Mapping[str, Reader]) -> None:
        """Take these values for its parameters."""

    def first_weights(self, dtype: torch.dtype) -> dict[str, Reader]:
        """Its parameters as it was built with them. `load` does not change what the readers give."""

    def take_gradients(self, scale: float) -> Mapping[str, torch.Tensor]:
        """The parameters' gradients over `scale`. The model is left without any."""

    def call(self, inputs: dict[str, Any]) -> Any:
        """The model's output, with gradients if they are enabled."""

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        """The loss of these rows."""


Plain = TypeVar("Plain", bound=Replayable)


@dataclass(frozen=True)
class Weights:
    """Our weights at one moment, under a label that tells it from other moments."""

    label: str
    readers: Mapping[str, Reader]


@dataclass
class Replayer(Generic[Plain]):
    """Does each replay twice: in the dtype that is taken for the truth, and in the one whose error is the noise."""

    # Makes the truth's model if given True, and else the other.
    build: Callable[[bool], Plain]
    tolerance: Tolerance
    pieces: dict[str, list[MicroBatchTrace]]
    folder: Path
    # The sizes of the axes that split the model, the tensor axis first, by which a wrong result is often scaled.
    ranks: tuple[int, ...] = ()
    # Whether there is room for both models at once.
    keeps_models: bool = True
    # For a run with gradients, the dtype whose rounding may flip a ReLU.
    rounding: torch.dtype | None = None
    has_relu_flips: bool = False
    routing: list[Check] = field(default_factory=list)
    _models: dict[bool, tuple[Plain, str | None]] = field(default_factory=dict)

    @classmethod
    def of_nothing(cls) -> "Replayer":
        """For evidence that has only the ends to compare."""

        def build(_: bool) -> Any:
            raise RuntimeError("This evidence has no plain model to replay with.")

        return cls(build, Tolerance.of(torch.float32), {}, Path())

    def has_choices(self, stretch: str) -> bool:
        return any(piece.choices for piece in self.pieces.get(stretch, ()))

    def whole(
        self, work: Callable[[Plain], T], stretch: str, batch: dict[str, Any], weights: Weights | None = None
    ) -> tuple[T, T]:
        """What `work` returns for the truth and for the noise, when it runs `batch` with the routing of `stretch`."""
        choices = self._choices(stretch, batch)
        followers, results = (Follower(), Follower()), []
        # In bfloat16, flips are mostly so many that the plain model shows their effect unaided.
        flippings = self._flippings(torch.float32, torch.float16)
        for is_truth, follower, flipping in zip((True, False), followers, flippings, strict=True):
            plain = self.plain(is_truth, weights)
            with follower.following(plain.model, choices, count_rows(batch), plain.parts), flipping:
                results.append(work(plain))
            del plain
        self._note_routing(followers, stretch)
        return results[0], results[1]

    def more_noise(
        self, work: Callable[[Plain], T], stretch: str, batch: dict[str, Any], weights: Weights | None
    ) -> Iterator[T]:
        """Further runs like the noise's of `whole`, each with other rounding errors.

        One run's error is a single draw wherever a result hangs on a single number, and may be small by luck.
        """
        choices = self._choices(stretch, batch)
        for nudged in self._redrawn(weights):
            plain = self.plain(False, nudged)
            flipping = self._flippings(torch.float16, torch.bfloat16)[1]
            with Follower().following(plain.model, choices, count_rows(batch), plain.parts), flipping:
                result = work(plain)
            del plain
            yield result

    def more_noise_by_module(
        self,
        work: Callable[[Plain, list[tuple[MicroBatchTrace, Any]]], T],
        stretch: str,
        weights: Weights | None,
        unmatched: set[str],
    ) -> Iterator[T]:
        """Further runs like the noise's of `by_module`, each with other rounding errors."""
        for nudged in self._redrawn(weights):
            replay = ModuleReplay(TensorFile(self.folder / "modules-redrawn"), unmatched)
            yield self._substituted(work, self.plain(False, nudged), self.pieces[stretch], replay, Follower(), False)

    def by_module(
        self,
        work: Callable[[Plain, list[tuple[MicroBatchTrace, Any]]], T],
        stretch: str,
        weights: Weights | None = None,
        *,
        may_run_on: bool = False,
    ) -> list[tuple[ModuleReplay, T]] | None:
        """The truth's replay and the noise's. `work` must run each piece inside the context that comes with it.

        None if no module was recorded.
        """
        pieces = self.pieces.get(stretch, [])
        if not any(piece.modules for piece in pieces):
            return None
        unmatched: set[str] = set()
        while True:
            known, followers, runs = len(unmatched), (Follower(), Follower()), []
            # In 16 bits, a module's own input leaves too little rounding for many flips.
            flippings = self._flippings(torch.float32)
            for is_truth, follower, flipping in zip((True, False), followers, flippings, strict=True):
                plain = self.plain(is_truth, weights)
                replay = ModuleReplay(TensorFile(self.folder / f"modules-{int(is_truth)}"), unmatched)
                with flipping:
                    runs.append((replay, self._substituted(work, plain, pieces, replay, follower, may_run_on)))
                del plain
            # Outputs that were substituted at the wrong calls have spoilt what followed them.
            if len(unmatched) == known:
                self._note_routing(followers, stretch)
                return runs

    def plain(self, is_truth: bool, weights: Weights | None = None) -> Plain:
        """One of the two models, with `weights` or else with the first ones."""
        label = weights.label if weights else None
        if not self.keeps_models and (not is_truth) in self._models:
            del self._models[not is_truth]
            gc.collect()
        if is_truth not in self._models or (weights is None and self._models[is_truth][1] is not None):
            self._models.pop(is_truth, None)
            self._models[is_truth] = self.build(is_truth), None
        model, loaded = self._models[is_truth]
        if weights and label != loaded:
            model.load(weights.readers)
            self._models[is_truth] = model, label
        return model

    def _choices(self, stretch: str, batch: dict[str, Any]) -> list[tuple[slice, Choices]]:
        """The experts that we chose in `stretch`, for each span of the batch's rows."""
        routed = [piece for piece in self.pieces.get(stretch, ()) if piece.choices]
        return [(span, piece.choices) for span, piece in spans_of(routed, batch)]

    def _substituted(
        self,
        work: Callable[[Plain, list[tuple[MicroBatchTrace, Any]]], T],
        plain: Plain,
        pieces: list[MicroBatchTrace],
        replay: ModuleReplay,
        follower: Follower,
        may_run_on: bool,
    ) -> T:
        replay.may_run_on = may_run_on
        parts = enumerate(part for piece in pieces for part in piece.divided(plain.parts))
        return work(
            plain, [(part, _substituting(replay, follower, plain.model, at, part, may_run_on)) for at, part in parts]
        )

    def _redrawn(self, weights: Weights | None) -> Iterator[Weights]:
        readers = weights.readers if weights else self.plain(False).first_weights(torch.float32)
        share = 2 * self.tolerance.floor
        for number in range(_MOST_REDRAWS):
            label = f"{weights.label if weights else 'first'}, draw {number}"
            nudged = {name: functools.partial(redrawn, read, label + name, share) for name, read in readers.items()}
            yield Weights(label, nudged)

    def _flippings(self, *dtypes: torch.dtype) -> tuple[Any, Any]:
        """Contexts for the truth's run and then the noise's, which flip the ReLUs of a run in one of `dtypes`."""
        if self.rounding is None or self.rounding not in dtypes:
            return contextlib.nullcontext(), contextlib.nullcontext()
        truth = NearZero(self.rounding)
        return truth, self._flipping(ReluFlips(self.rounding, truth))

    @contextlib.contextmanager
    def _flipping(self, flips: ReluFlips) -> Iterator[None]:
        with flips:
            yield
        self.has_relu_flips |= flips.found

    def _note_routing(self, followers: tuple[Follower, Follower], stretch: str) -> None:
        if check := check_routing(*followers, self.tolerance):
            if not check.passed:
                check.detail = f"in the {stretch}, {check.detail}"
            self.routing.append(check)


@contextlib.contextmanager
def _substituting(
    replay: ModuleReplay, follower: Follower, model: Any, number: int, piece: MicroBatchTrace, may_run_on: bool
) -> Iterator[None]:
    with (
        follower.following(model, [(slice(0, 1), piece.choices)], 1, RowParts()),
        replay.substituting(model, number, piece),
    ):
        yield
