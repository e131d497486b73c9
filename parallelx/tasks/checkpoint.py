"""Saves the split model as a plain Hugging Face folder."""

from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Workload
from parallelx.jobs.verdict.saved import check_saved
from parallelx.models.structure import stored_buffers
from parallelx.result import Check
from parallelx.tasks.base import Run, Task
from parallelx.verify.compare import Evidence


class Checkpoint(Task):
    exact = True

    def workload(self, inputs: Inputs) -> Workload:
        """The batch is only for planning."""
        return Workload([inputs.batch(*self.shape(inputs), labels=False)])

    def observe(self, run: Run) -> None:
        run.observation.record_all("weight", run.runner.weights(), store=run.is_reference)
        if run.is_reference:
            run.observation.record_all("buffer", stored_buffers(run.runner.model).items())
        else:
            run.save_model()

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        return [check_saved(job, evidence.plain, evidence.plain, evidence.ours.values["files not rewritten"])]
