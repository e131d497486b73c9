"""The metric that a job returns to Hydra's sweeper, and by which a report ranks it."""

import math
from dataclasses import dataclass

from omegaconf import ListConfig

from parallelx.config.validate import suggest
from parallelx.errors import ConfigError
from parallelx.jobs.reporting.labels import finite, metric, setting, timing_is_valid
from parallelx.result import Result

_SPEEDS, _SKILLS = ("per_second", "speedup", "mfu"), ("accuracy", "margin")
_MORE_IS_BETTER, _LESS_IS_BETTER = (*_SPEEDS, *_SKILLS), ("seconds", "bytes", "loss")
_TIMED = (*_SPEEDS, "seconds", "collective_share")


@dataclass(frozen=True)
class Objective:
    """A metric, and whether more of it is better."""

    name: str
    maximizes: bool

    @classmethod
    def of(cls, name: str, direction: object, *, evaluates: bool = False) -> "Objective":
        """Pair a metric with the sweeper's `direction`, if any. Raises ConfigError if it would seek the worst job."""
        if isinstance(direction, ListConfig):
            if len(direction) != 1:
                raise ConfigError(["A job returns one objective. Give hydra.sweeper.direction one value."])
            direction = direction[0]
        maximizes = name.endswith(_MORE_IS_BETTER) if direction is None else str(direction).endswith("maximize")
        if name == "auto":
            if maximizes:
                return cls("tokens_per_second", maximizes)
            return cls("eval_loss" if evaluates else "step_seconds", maximizes)
        if name.endswith(_LESS_IS_BETTER if maximizes else _MORE_IS_BETTER):
            right = "minimize" if maximizes else "maximize"
            raise ConfigError([f"The sweeper would look for the worst {name}. Set hydra.sweeper.direction={right}."])
        return cls(name, maximizes)

    @classmethod
    def of_result(cls, result: Result) -> "Objective":
        """The objective that the job was run for."""
        has_data = setting(result, "data.eval_path") or setting(result, "data.eval_split")
        evaluates = bool(has_data) and setting(result, "task.name") == "finetune"
        return cls.of(str(setting(result, "objective") or "auto"), result.direction, evaluates=evaluates)

    @property
    def is_timed(self) -> bool:
        return self.name.endswith(_TIMED)

    @property
    def is_loss(self) -> bool:
        return self.name.endswith("loss")

    @property
    def is_about_data(self) -> bool:
        """Whether it says how well the model has learned, and not what that cost."""
        return self.is_loss or self.name.endswith(_SKILLS)

    def measured(self, result: Result) -> float | None:
        """The metric of a job that ran to its end, verified or not. None if it is not finite or not validly timed."""
        if not result.succeeded or (self.is_timed and not timing_is_valid(result)):
            return None
        return self._values(result).get(self.name)

    def score(self, result: Result) -> float | None:
        """The metric of a job that may be ranked by it."""
        return self.measured(result) if result.verdict == "pass" else None

    def value(self, result: Result) -> float:
        """The score for the sweeper, which gets the worst possible value for a job that has none."""
        if (score := self.score(result)) is not None:
            return float(score)
        return -math.inf if self.maximizes else math.inf

    def why_missing(self, result: Result) -> str | None:
        """A message if the job passed but lacks the metric, in which case the whole search would find nothing."""
        values = self._values(result)
        is_disturbed = self.is_timed and "step_seconds" in values and not timing_is_valid(result)
        has_diverged = self.is_loss and self.name in result.metrics
        if result.verdict != "pass" or self.name in values or is_disturbed or has_diverged:
            return None
        if self.name == "eval_loss":
            return "The job has no evaluation loss. Set task=finetune, and data.eval_path or data.eval_split."
        if self.is_timed and "step_seconds" not in values:
            return f"The job was not timed, so it has no {self.name}. Raise measure.repeats, or choose an objective."
        return f"The job has no metric {self.name}. {suggest(self.name, values, 'objective={}')}"

    @staticmethod
    def _values(result: Result) -> dict[str, float]:
        values = {name: metric(result, name) for name in result.metrics}
        values["loss"] = finite(result.steps[-1].loss) if result.steps else None
        return {name: value for name, value in values.items() if value is not None}
