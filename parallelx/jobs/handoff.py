"""What the phases of a job tell the parent, which imports neither torch nor transformers."""

import pickle
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from parallelx.config.schema import Config
from parallelx.jobs.verdict.budget import ReferenceBudget
from parallelx.result import Candidate, Check, Coverage, LayerError, PredictedMemory, Profile, RankUsage, TrainStep

T = TypeVar("T")


class Sealed(Generic[T]):
    """A value that the parent carries from one phase to the next without opening it."""

    def __init__(self, value: T) -> None:
        self._bytes = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def open(self) -> T:
        return pickle.loads(self._bytes)


@dataclass
class Trial:
    """One comparison of the split model with the reference. A job's first is measured; any others check its logic."""

    job: Sealed
    # Equal for trials that can share a reference.
    work: str
    label: str
    budget: ReferenceBudget
    is_measured: bool = False
    # The plain model is to be timed, and fits on one device of the job's kind.
    has_baseline: bool = False
    # Its rounding could hide a bug, so the next trial must run too.
    is_coarse: bool = False
    # The model does not fit in this trial's dtype, so its tiny twin stands in for it.
    replaces_model: bool = False
    # More frugal budgets, for a reference that runs out of memory after all.
    fallbacks: list[ReferenceBudget] = field(default_factory=list)

    def keep_dtype(self) -> None:
        """Drop the fallbacks in other dtypes. A replay must be in those that the reference ran in."""
        self.fallbacks = [budget for budget in self.fallbacks if budget.widest == self.budget.widest]


@dataclass
class Prepared:
    config: Config
    trials: list[Trial]
    environment: dict[str, Any]
    metrics: dict[str, Any]
    notes: list[str]
    # Worth importing in the fork server, for the phases and jobs to come.
    modules: list[str]
    prediction: list[PredictedMemory] = field(default_factory=list)
    # The plan in a few lines, for a dry run, which has no trials.
    outline: list[str] = field(default_factory=list)
    # The length of a fine-tuning run.
    total_steps: int = 0


@dataclass
class Surveyed:
    config: Config
    # Those that fit, by the cost model; then those that are too large, smallest first; then the invalid.
    candidates: list[Candidate]
    environment: dict[str, Any]
    notes: list[str]
    # Why the job is refused, if no layout fits.
    shortage: str | None
    modules: list[str]


@dataclass
class Referenced:
    reference: Sealed
    # What the plain model observed, which the ranks follow where they must see the same prefix.
    reference_values: dict[str, Any]
    is_coarse: bool
    notes: list[str]
    # Noise at the outputs could hide a fault in one module, so the ranks record each module for a replay.
    needs_modules: bool = False


@dataclass
class Judged:
    checks: list[Check] = field(default_factory=list)
    layers: list[LayerError] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    ranks: list[RankUsage] = field(default_factory=list)
    output: dict[str, Any] = field(default_factory=dict)
    steps: list[TrainStep] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    coverage: Coverage = field(default_factory=Coverage)
    # A replay found a ReLU that rounding could flip, so the next trial must run too.
    is_coarse: bool = False
    profile: Profile | None = None
    kernels: dict[str, str] = field(default_factory=dict)
    # What the checks cost: the largest of their processes, and what they wrote to the temporary folder.
    peak_bytes: int = 0
    temporary_bytes: int = 0


@dataclass
class Located:
    """The error of each module; the first that is past its limit; and what its output looks like."""

    layers: list[LayerError]
    first: LayerError | None
    likeness: str | None
