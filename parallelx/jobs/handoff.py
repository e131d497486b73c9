"""What the phases of a job tell the parent, which imports neither torch nor transformers."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from parallelx.config.schema import Config
from parallelx.jobs.ranks.failures import WorkerOutOfMemory
from parallelx.result import Candidate, Result
from parallelx.verdict.reference.budget import ReferenceBudget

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
    # Set when the trial runs again, to record this training step's modules.
    traced_step: int | None = None
    # More frugal budgets, for a reference that runs out of memory after all.
    fallbacks: list[ReferenceBudget] = field(default_factory=list)

    def with_fallbacks(self, phase: Callable[[], T], notes: list[str]) -> T:
        """Run `phase`, and again under the next budget whenever it runs out of memory."""
        while True:
            try:
                outcome = phase()
                # A later replay must be in the dtypes that the reference ran in.
                self.fallbacks = [budget for budget in self.fallbacks if budget.widest == self.budget.widest]
                return outcome
            except WorkerOutOfMemory:
                if not self.fallbacks:
                    raise
            self.budget = self.fallbacks.pop(0)
            notes.append(f"The reference ran out of memory, so it ran again {self.budget.describe()}.")


@dataclass
class Prepared:
    config: Config
    # So far it has the config, the environment, the prediction and what the plan shows.
    result: Result
    # A dry run has none.
    trials: list[Trial]
    # Worth importing in the fork server, for the phases and jobs to come.
    modules: list[str]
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
    has_relu_flips: bool
    notes: list[str]
    # Noise at the outputs could hide a fault in one module, so the ranks record each module for a replay.
    needs_modules: bool = False


@dataclass
class Judged:
    # The trial's part of it.
    result: Result
    # Rounding could flip a ReLU, so the next trial must run too.
    has_relu_flips: bool = False
    # The first training step that failed or is undecided, if its modules were not recorded. They could show more.
    untraced_step: int | None = None
