"""All that a run has done so far. It travels in each checkpoint, and the result is written from it."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from parallelx.result import Check, Coverage, Result, Stepped, TrainStep, Verification
from parallelx.tasks.identity import RunIdentity


@dataclass
class Journal:
    # This and `inputs` are the run's identity.
    settings: dict[str, Any]
    total_steps: int
    inputs: dict[str, str] = field(default_factory=dict)
    steps: list[TrainStep] = field(default_factory=list)
    first_eval_loss: float | None = None
    # From a few evaluation prompts to what the model wrote for them before it was trained.
    first_samples: dict[str, str] = field(default_factory=dict)
    # Of the last evaluation's rows and targets. Two runs' evaluation losses can be compared only if it is equal.
    eval_checksum: int | None = None
    # Earlier steps cannot be the best: they are another run's, or were evaluated on other rows.
    best_from: int = 0
    verifications: list[Verification] = field(default_factory=list)
    # The layout, patch and device of the last verification that decided. It says nothing of any other.
    proved_setup: dict[str, Any] = field(default_factory=dict)
    # The checks of the last wider trials that passed, and the `Start.logic` for which they hold.
    wider_checks: list[Check] = field(default_factory=list)
    proved_logic: str | None = None
    # Those of the last step's weights and buffers as they were verified, if they were. An export must have them.
    checksums: dict[str, int] = field(default_factory=dict)
    # The fields of a `DataPosition`.
    position: dict[str, int] = field(default_factory=dict)
    eval_position: dict[str, int] = field(default_factory=dict)
    # The time that the reference, the wider trials and the last check took, summed over all starts of the run.
    reference_seconds: float = 0.0
    # The time of each step that was not verified, as recording slows a step down. `tokens` and `rows` are theirs.
    seconds: list[float] = field(default_factory=list)
    # For how long this rank waited for a core during those steps. A checkpoint has rank 0's.
    starved_seconds: float = 0.0
    tokens: int = 0
    rows: int = 0
    coverage: Coverage = field(default_factory=Coverage)
    notes: list[str] = field(default_factory=list)

    @property
    def identity(self) -> RunIdentity:
        return RunIdentity(self.settings, self.inputs)

    @property
    def step(self) -> int:
        return len(self.steps)

    @property
    def last_verified(self) -> int:
        """The last step that passed. The checkpoints up to it are good."""
        return max((each.steps[-1] for each in self.verifications if each.passed and each.decided), default=0)

    @property
    def best_step(self) -> int | None:
        """The first step with the lowest evaluation loss."""
        steps = (each for each in self.steps if each.step >= self.best_from)
        losses = {each.step: each.eval_loss for each in steps if each.eval_loss is not None}
        return min(filter(lambda step: math.isfinite(losses[step]), losses), key=losses.__getitem__, default=None)

    def add(self, news: Stepped) -> None:
        if not news.step.step:
            self.first_eval_loss = news.step.eval_loss
            return
        self.steps.append(news.step)
        if news.verification:
            self.verifications.append(news.verification)
        if news.seconds:
            self.seconds.append(news.seconds)
            self.tokens += news.tokens
            self.rows += news.rows

    def note(self, *notes: str) -> None:
        self.notes += [note for note in dict.fromkeys(notes) if note not in self.notes]

    def to_json(self) -> dict[str, Any]:
        return {"steps": [], "verifications": [], "position": {}} | _JOURNAL.dump_python(self, exclude_defaults=True)

    @classmethod
    def from_json(cls, values: Any) -> "Journal":
        """Read a journal. Raises KeyError if it lacks an entry whose default would restart the run or its data."""
        if missing := {"steps", "verifications", "position"} - set(values):
            raise KeyError(min(missing))
        return _JOURNAL.validate_python(values)

    def write_into(self, result: Result) -> None:
        """Fill in the result's steps, outputs and metrics. Its verdict, checks and notes are left alone."""
        result.steps, result.verifications, result.coverage = self.steps, self.verifications, self.coverage
        self.coverage.replayed_steps = sorted({step for each in self.verifications for step in each.steps})
        evaluated = {0: self.first_eval_loss} | {step.step: step.eval_loss for step in self.steps}
        evaluated = {step: loss for step, loss in evaluated.items() if loss is not None}
        result.output |= {"losses": [step.loss for step in self.steps]}
        metrics: dict[str, Any] = {"steps": self.step, "total_steps": self.total_steps, "speedup": None}
        if evaluated:
            result.output |= {"eval_steps": list(evaluated), "eval_losses": list(evaluated.values())}
            metrics["eval_loss"] = evaluated[max(evaluated)]
            metrics["eval_checksum"] = self.eval_checksum
        if best := self.best_step:
            metrics |= {"best_step": best, "best_eval_loss": evaluated[best]}
        for name in ("reward_margin", "reward_accuracy", "eval_reward_margin", "eval_reward_accuracy"):
            if known := [value for step in self.steps if (value := getattr(step, name)) is not None]:
                metrics[name] = known[-1]
        if self.seconds:
            metrics["step_seconds"] = statistics.median(self.seconds)
            metrics["tokens_per_second"] = self.tokens / sum(self.seconds) or None
            metrics["examples_per_second"] = self.rows / sum(self.seconds)
        metrics["verification_seconds"] = self.reference_seconds + sum(each.seconds for each in self.verifications)
        if later := [each.seconds for each in self.verifications[1:] if each.steps[-1] < self.total_steps]:
            metrics["later_verification_seconds"] = statistics.median(later)
        result.metrics |= metrics | {name: n for name, n in self.position.items() if name.startswith("rows_")}


@dataclass
class Start:
    """Where a run begins: at a checkpoint with its journal, or with an empty journal."""

    journal: Journal
    checkpoint: Path | None = None
    # The user named the checkpoint, and so may have changed the data.
    is_chosen: bool = False
    # The run's own later checkpoints, which were passed over.
    damaged: list[Path] = field(default_factory=list)
    # A digest of all that a wider trial depends on, if that can be known.
    logic: str | None = None
    # DPO without a new adapter needs all rows' scores from the first weights.
    scores_in_advance: bool = False


@dataclass
class Outcome:
    """How the ranks' loop ended. `result` has the verdict, and all that belongs to no step."""

    journal: Journal
    result: Result
    was_interrupted: bool = False


def is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)


_JOURNAL = TypeAdapter(Journal)
