"""What the phases of a job tell the parent, which imports neither torch nor transformers."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from parallelx.config.schema import Config
from parallelx.errors import UserError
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
    # The model does not fit in this trial's dtype, so a tiny model stands in for it.
    replaces_model: bool = False
    # Set when the trial runs again, to record this training step's modules.
    traced_step: int | None = None
    # Where each rank records its modules: in memory, unless the ranks are on several machines.
    recordings: list[Path] = field(default_factory=list)
    # All the ways in which the reference could run, `budget` among them. On each device the most frugal comes last.
    budgets: list[ReferenceBudget] = field(default_factory=list)

    def with_fallbacks(self, phase: Callable[[], T], notes: list[str]) -> T:
        """Run `phase`, and again under a more frugal budget whenever it runs out of memory."""
        while True:
            try:
                outcome = phase()
                # A later replay must be in the dtypes that the reference ran in.
                self.budgets = [budget for budget in self.budgets if budget.widest == self.budget.widest]
                return outcome
            except WorkerOutOfMemory:
                here = [budget for budget in self.budgets if budget.device == self.budget.device]
                elsewhere = [budget for budget in self.budgets if budget not in here]
                self.budgets = [budget for budget in here[-1:] if budget != self.budget] + elsewhere
                if not self.budgets:
                    raise
            self.budget = self.budgets[0]
            notes.append(f"The reference ran out of memory, so it ran again {self.budget.describe()}.")

    def keep_batch_whole(self) -> None:
        """Leave only the budgets for a loss that cannot be taken in parts."""
        self.budgets = [each for each in self.budgets if not each.rows_at_once and each.widest == self.budget.widest]
        if self.budget.rows_at_once:
            if not self.budgets:
                raise UserError(
                    "The reference has no room for the whole batch, and cannot run it in micro-batches, as this "
                    "model's loss is not a mean over its labels. Lower task.batch_size, or raise reference_memory_gb."
                )
            self.budget = self.budgets[0]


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
    # If no layout fits: that, and what would.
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
    # False for a training loss that has not proved to be a mean over the labels.
    is_divisible: bool = True


@dataclass
class Judged:
    # The trial's part of it.
    result: Result
    # Rounding could flip a ReLU, so the next trial must run too.
    has_relu_flips: bool = False
    # The first training step that failed or is undecided, if its modules were not recorded. They could show more.
    untraced_step: int | None = None
