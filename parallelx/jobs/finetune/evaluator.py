"""The loss on the evaluation data."""

import dataclasses
from collections.abc import Callable

from parallelx.backends.base import ResumableEngine
from parallelx.data.batch import Batch
from parallelx.data.position import DataPosition
from parallelx.data.stream import Drawn
from parallelx.jobs.finetune.journal import Journal, is_due
from parallelx.jobs.job import Job
from parallelx.utils import progress


class Evaluator:
    """`next_batch` gives every evaluation batch and then the position at their end, again and again."""

    def __init__(
        self, job: Job, engine: ResumableEngine, journal: Journal, next_batch: Callable[[], Drawn | DataPosition]
    ) -> None:
        self._config, self._engine, self._journal, self._next_batch = job.config, engine, journal, next_batch

    def should_evaluate(self, step: int) -> bool:
        is_wanted = step in (0, self._journal.total_steps) or is_due(step, self._config.task.eval_every)
        return self._config.data.has_evaluation and is_wanted

    def evaluate(self) -> float:
        """The mean loss over all targets."""
        progress.report("evaluating")
        self._engine.set_training(False)
        total, count = 0.0, 0
        while isinstance(drawn := self._next_batch(), Drawn):
            targets = Batch(drawn.batch).count("labels")
            total += self._engine.loss(drawn.batch) * targets
            count += targets
            progress.report()
        self._note_position(dataclasses.asdict(drawn))
        return total / count

    def _note_position(self, position: dict[str, int]) -> None:
        earlier = self._journal.eval_position
        self._journal.eval_position = position
        if any(earlier.get(name, now) != now for name, now in position.items() if "checksum" in name):
            self._journal.note("The evaluation rows changed during the run, so its evaluation losses are of two sets.")
