"""What the judge has found, and the verdict that follows from it."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from parallelx.errors import Unsupported
from parallelx.result import Check, Coverage, LayerError, Result, worst_of_each_name
from parallelx.verdict.reference.relu_flips import LOOSE_GRADIENTS


class RandomModel(Unsupported):
    """The plain model's own outputs are random, so a difference from them shows no fault."""


class Diverged(Unsupported):
    """A step's loss or gradient is not finite, on the ranks and in the plain model alike."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"From the weights of step {self.step}, the unsplit model overflows too. "
            "Try a lower learning rate, a warm-up, or a wider dtype."
        )


@dataclass
class Findings:
    # Every comparison that was made, with as many of one name as there were steps.
    comparisons: list[Check] = field(default_factory=list)
    # The error of each module or parameter, in the first comparison that failed.
    layers: list[LayerError] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    notes: list[str] = field(default_factory=list)
    # Rounding could switch a ReLU on or off, which makes the limits on gradients loose.
    has_relu_flips: bool = False
    # The loss and the gradient norm of each step that the plain model replayed in the ranks' dtype.
    plain_steps: dict[int, tuple[float | None, float]] = field(default_factory=dict)
    # Why the judge could not finish. The exception's class tells the causes apart.
    undecided: Unsupported | None = None

    @property
    def checks(self) -> list[Check]:
        return worst_of_each_name(self.comparisons)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.comparisons)

    def has_passed(self, name: str) -> bool:
        return all(check.passed for check in self.comparisons if check.name == name)

    def add(self, check: Check, step: int | None = None) -> None:
        """Add a comparison. A failure says in which `step` it is, unless it has its step already."""
        if step and check.step is None:
            check.step = step
            if not check.passed:
                check.detail = f"in step {step}, {check.detail}" if check.detail else f"in step {step}"
        self.comparisons.append(check)

    def note(self, *notes: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def note_layers(self, layers: list[LayerError]) -> None:
        self.layers = self.layers or layers

    def note_resolution(self, kind: str, limit: float | None) -> None:
        """Say how small a fault of this kind would have shown. The first comparison of each kind speaks for it."""
        self.coverage.smallest_fault.setdefault(kind, limit)

    def note_sampled(self, shares: Mapping[str, float]) -> None:
        """Say which share of the values of each kind was compared. The smallest speaks for all."""
        sampled = self.coverage.sampled
        sampled |= {kind: share for kind, share in shares.items() if share < sampled.get(kind, 1.0)}

    def note_coverage(self, other: Coverage) -> None:
        """Add what further steps reached. A parameter goes unchecked only if it did in every step."""
        own = self.coverage
        for kind in ("never_ran", "no_gradient", "too_noisy"):
            if not own.replayed_steps:
                setattr(own, kind, getattr(own, kind) or getattr(other, kind))
            elif other.replayed_steps:
                setattr(own, kind, [name for name in getattr(own, kind) if name in getattr(other, kind)])
        own.replayed_steps = sorted({*own.replayed_steps, *other.replayed_steps})
        own.replayed_modules = max(own.replayed_modules, other.replayed_modules)
        for kind, limit in other.smallest_fault.items():
            self.note_resolution(kind, limit)
        self.note_sampled(other.sampled)

    def merge(self, other: "Findings") -> None:
        self.comparisons += other.comparisons
        self.note_layers(other.layers)
        self.note_coverage(other.coverage)
        self.note(*other.notes)
        self.has_relu_flips |= other.has_relu_flips
        self.undecided = self.undecided or other.undecided

    @contextlib.contextmanager
    def keeping_failures(self) -> Iterator[None]:
        """Suppress `Unsupported` once a check has failed: the ranks' NaN also spoils the replays that follow it."""
        try:
            yield
        except Unsupported:
            if self.passed:
                raise

    def conclude(self, result: Result) -> None:
        """Give `result` these findings and its verdict. A failure stands, whatever else could not be decided."""
        result.checks, result.layers, result.coverage = self.checks, self.layers, self.coverage
        result.notes += self.notes + self.coverage.notes()
        if self.has_relu_flips:
            result.notes.append(LOOSE_GRADIENTS)
        if self.undecided:
            result.verdict, result.reason = "unsupported", str(self.undecided)
        elif result.verdict == "pass":
            result.refuse_undecided(result.checks)
        result.conclude()
