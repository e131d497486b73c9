"""Where and how wide the plain model can run, and whether the temporary folder has room for the checks."""

import itertools
import shutil
from typing import Any

import torch

from parallelx.data.batch import batch_rows
from parallelx.errors import UserError
from parallelx.jobs.components import task_of
from parallelx.jobs.job import Job
from parallelx.jobs.verdict.budget import ReferenceBudget
from parallelx.measure.memory import free_bytes
from parallelx.verdict.reference.memory import ReferenceSize
from parallelx.verdict.reference.reference import dtype_name, wider_than


class ReferenceMemory:
    """Chooses the budgets of a job's reference."""

    def __init__(self, job: Job, meta_model: Any) -> None:
        self._job = job
        self._size = ReferenceSize(meta_model, job.workload.example, trains=job.trains)

    def budgets(self) -> list[ReferenceBudget]:
        """The best way to run the job's reference, then those to fall back on; empty if none fits.

        The sizes are estimates, so after the best way on a device comes the most frugal one.
        """
        job, task = self._job, task_of(self._job.config)
        streams = (False, True) if task.can_stream() else (False,)
        found = []
        for device in dict.fromkeys([job.device_type, "cpu"]):
            widths = list(dict.fromkeys([wider_than(job.dtype), job.trained_dtype]))
            if job.uses_tf32 and device == "cpu":
                # The CPU has no TF32. Without a wider run, the noise comes from weights nudged by TF32's rounding.
                widths = [job.trained_dtype]
            ways = list(itertools.product(widths, streams, self._row_counts()))
            if task.generates:
                # Every token would read all the weights again.
                ways.sort(key=lambda way: way[1])
            for widest, streamed, rows in ways:
                if self._size.needed(widest, streamed=streamed, rows=rows) <= self.available(device):
                    found.append(ReferenceBudget(device, dtype_name(widest), streamed, rows))
                    found.append(ReferenceBudget(device, dtype_name(widest), streams[-1], self._row_counts()[-1]))
                    break
        return list(dict.fromkeys(found))

    def _row_counts(self) -> list[int | None]:
        """How many rows the reference could take at once, from the whole batch down to one."""
        task, example = task_of(self._job.config), self._job.workload.example
        rows = batch_rows(example)
        if task.generates or not task.can_stream() or any(len(value) != rows for value in example.values()):
            return [None]
        return [None, *(rows >> halvings for halvings in range(1, rows.bit_length()))]

    def available(self, device: str) -> float:
        limit = self._job.config.reference_memory_gb
        return limit * 1e9 if limit else free_bytes(device)

    def fits_whole(self, device: str) -> bool:
        return self._size.needed(self._job.weight_dtype) <= self.available(device)

    def refusal(self) -> UserError:
        job = self._job
        can_stream = task_of(job.config).can_stream()
        least = self._size.needed(job.weight_dtype, streamed=can_stream, rows=self._row_counts()[-1])
        return UserError(
            f"The reference needs about {least / 1e9:.2g} GB on one device, and {self.available('cpu') / 1e9:.2g} GB "
            "are free. Check the layout with model.size=tiny or a smaller batch, "
            "and measure this size with verify=false."
        )


def refuse_if_disk_is_short(job: Job, budget: ReferenceBudget) -> None:
    needed, free = task_of(job.config).temporary_bytes(job), shutil.disk_usage(job.scratch).free
    if budget.is_streamed and job.trains:
        # A streamed backward keeps the weights that it needs on disk, and then the gradients of both runs.
        needed += 3 * job.parameters * getattr(torch, budget.widest).itemsize
    if needed > free:
        raise UserError(
            f"The checks need about {needed / 1e9:.2g} GB in {job.scratch.parent}, which has {free / 1e9:.2g} GB free. "
            "Set TMPDIR to a folder with more room, or set verify=false."
        )
