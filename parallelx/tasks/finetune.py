"""A real training run. `jobs/finetune/` runs it; this is the part that preparing a job needs."""

import itertools
from typing import Any

from parallelx.data.inputs import Inputs
from parallelx.data.position import DataPosition
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job, Workload
from parallelx.losses import DPO
from parallelx.models.randomness import Randomness
from parallelx.models.structure import text_config_of
from parallelx.parallel.training.optimizer import check_optimizer
from parallelx.tasks.base import Run
from parallelx.tasks.steps import update_rule
from parallelx.tasks.train import Train
from parallelx.utils import progress
from parallelx.verdict.record.history import ReplaySchedule

# These are verified before the run continues.
FIRST_STEPS = 3


class Finetune(Train):
    def workload(self, inputs: Inputs) -> Workload:
        """The first batches, to plan with, and the length of the run."""
        rows, length = self.shape(inputs)
        data, total = self.config.data, self.settings.steps
        if data.name == "synthetic":
            assert total is not None
            batches = [inputs.batch_of_step(step, rows, length) for step in range(1, FIRST_STEPS + 1)]
            return Workload(batches, total_steps=total)
        inputs.check_length(length, "task.seq_len")
        progress.report("reading the data")
        stream = inputs.stream(rows, length)
        drawn = list(itertools.islice(stream.endless(DataPosition()), FIRST_STEPS))
        if data.has_evaluation:
            next(inputs.stream(rows, length, evaluation=True).once())
        if total is None:
            progress.report("counting the rows")
            total = stream.batches_in(self.settings.epochs or 1)
        return Workload([each.batch for each in drawn], total_steps=total, first_batch_tokens=drawn[0].tokens)

    def check_settings(self, job: Job, meta_model: Any) -> None:
        check_optimizer(job.optimizer, self.config.parallel, meta_model)
        if self.config.compile.name != "none" and self.settings.dropout and Randomness(meta_model):
            why = "Steps with dropout would be compiled differently from the verified steps"
            raise ConfigError([f"{why}. Set task.dropout=false, or compile=none."])
        if isinstance(job.loss_fn, DPO) and getattr(text_config_of(meta_model), "output_router_logits", False):
            raise ConfigError(["loss=dpo leaves out the router's loss. Set model.config.output_router_logits=false."])

    def modules(self) -> list[str]:
        return ["parallelx.jobs.finetune.loop"]

    def observe(self, run: Run) -> None:
        """The reference only shows which dtypes the plain model runs in. The steps are replayed as they are taken."""
        run.runner.set_training(True)
        self._record_first_forward(run)

    def temporary_bytes(self, job: Job) -> int:
        """What the larger of the first verification and the last writes. Each one's files are removed after it."""
        windows = range(1, FIRST_STEPS + 1), range(FIRST_STEPS + 1, FIRST_STEPS + 2)
        return max(self._stored_bytes(job, window_schedule(job, each, is_new_setup=each[0] == 1)) for each in windows)


def window_schedule(job: Job, steps: range, *, is_new_setup: bool, is_evaluated: bool = True) -> ReplaySchedule:
    """A setup's first updates are checked on all elements. For Adam's very first, checksums do that."""
    rule = update_rule(job)
    may_sample = rule.is_elementwise and (not is_new_setup or (rule.is_adam and steps[0] == 1))
    # An adapter's weights take little room.
    return ReplaySchedule(steps, tuple(steps), rule.is_adam, may_sample, is_evaluated, keeps_rebuilt=bool(job.frozen))
