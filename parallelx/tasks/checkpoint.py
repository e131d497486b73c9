"""Saves the split model as a plain Hugging Face folder."""

import itertools

from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Workload
from parallelx.models.structure import stored_buffers
from parallelx.result import Check
from parallelx.tasks.base import Run, Task
from parallelx.tasks.saved import check_saved, checksums_of
from parallelx.verdict.evidence import Evidence


class Checkpoint(Task):
    exact = True

    def workload(self, inputs: Inputs) -> Workload:
        """The batch is only for planning."""
        return Workload([inputs.batch(*self.shape(inputs), labels=False)])

    def observe(self, run: Run) -> None:
        if run.is_reference:
            tensors = itertools.chain(run.runner.weights(), stored_buffers(run.runner.model).items())
            run.observation.values["checksums"] = checksums_of(tensors)
        else:
            run.observation.record_all("weight", run.runner.weights(), store=False)
            run.save_model()

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        return [check_saved(job, evidence.plain.values["checksums"], evidence.actual.values["files not rewritten"])]
