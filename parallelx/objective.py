"""The number that a job returns to Hydra's sweeper."""

import math
from dataclasses import dataclass

from omegaconf import ListConfig

from parallelx.config.validate import suggest
from parallelx.errors import ConfigError
from parallelx.reporting.labels import finite, metric, timing_is_valid
from parallelx.result import Result

_MORE_IS_BETTER, _LESS_IS_BETTER = ("per_second", "speedup", "mfu"), ("seconds", "bytes", "loss")
_TIMED = (*_MORE_IS_BETTER, "seconds", "collective_share")


@dataclass(frozen=True)
class Objective:
    """A metric, and which way the sweeper wants it."""

    name: str
    maximizes: bool

    @classmethod
    def of(cls, name: str, direction: object) -> "Objective":
        """Pair a metric with the sweeper's `direction`, if any. Raises ConfigError if it would seek the worst job."""
        if isinstance(direction, ListConfig):
            if len(direction) != 1:
                raise ConfigError(["A job returns one objective. Give hydra.sweeper.direction one value."])
            direction = direction[0]
        maximizes = name.endswith(_MORE_IS_BETTER) if direction is None else str(direction).endswith("maximize")
        if name == "auto":
            return cls("tokens_per_second" if maximizes else "step_seconds", maximizes)
        if name.endswith(_LESS_IS_BETTER if maximizes else _MORE_IS_BETTER):
            right = "minimize" if maximizes else "maximize"
            raise ConfigError([f"The sweeper would look for the worst {name}. Set hydra.sweeper.direction={right}."])
        return cls(name, maximizes)

    def value(self, result: Result) -> float:
        """The job's metric, or the worst possible value if the job did not pass or its timing is not valid."""
        is_trusted = result.verdict == "pass" and (timing_is_valid(result) or not self.name.endswith(_TIMED))
        value = self._values(result).get(self.name) if is_trusted else None
        worst = -math.inf if self.maximizes else math.inf
        return worst if value is None else float(value)

    def why_missing(self, result: Result) -> str | None:
        """A message if the job passed but lacks the metric, in which case the whole search would find nothing."""
        values = self._values(result)
        is_disturbed = self.name.endswith(_TIMED) and "step_seconds" in values and not timing_is_valid(result)
        if result.verdict != "pass" or self.name in values or is_disturbed:
            return None
        if self.name == "eval_loss":
            return "The job has no evaluation loss. Set task=finetune, and data.eval_path or data.eval_split."
        if self.name.endswith(_TIMED) and "step_seconds" not in values:
            return f"The job was not timed, so it has no {self.name}. Raise measure.repeats, or choose an objective."
        return f"The job has no metric {self.name}. {suggest(self.name, values, 'objective={}')}"

    @staticmethod
    def _values(result: Result) -> dict[str, float]:
        values = {name: metric(result, name) for name in result.metrics}
        values["loss"] = finite(result.steps[-1].loss) if result.steps else None
        return {name: value for name, value in values.items() if value is not None}
