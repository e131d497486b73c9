"""Where and how wide the plain model can run, and whether the temporary folder has room for the checks."""

import itertools
import shutil
from typing import Any

from parallelx.data.batch import batch_rows
from parallelx.errors import UserError
from parallelx.jobs.components import task_of
from parallelx.jobs.job import Job
from parallelx.jobs.verdict.budget import ReferenceBudget
from parallelx.measure.memory import free_bytes
from parallelx.verify.streaming import block_members

# Copies of the weights: in training two models with their gradients, the first weights and the rebuilt ones.
_WHOLE_TRAINING, _WHOLE_INFERENCE = 6.0, 1.2
# A weight is read in float32 before it is cast; in training, a tied one has two gradients and their sum, and
# the weights of a later step are rebuilt beside it.
_STREAMED_TRAINING, _STREAMED_INFERENCE = 5.5, 1.6
# Values for each token and unit of width that a block holds at once, or keeps for the backward.
_BLOCK_INFERENCE, _BLOCK_TRAINING = 12, 30
_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class ReferenceMemory:
    def __init__(self, job: Job, meta_model: Any) -> None:
        self._job, config = job, meta_model.config.get_text_config()
        members = block_members(meta_model)
        sizes = {home: sum(meta_model.get_parameter(name).numel() for name in names) for home, names in members.items()}
        self._held_at_once = sizes.pop("") + max(sizes.values(), default=0)
        self._blocks = max(1, len(sizes))
        self._width, self._vocabulary = getattr(config, "hidden_size", 0), getattr(config, "vocab_size", 0)

    def needed(self, dtype: str, *, streamed: bool = False, rows: int | None = None) -> float:
        """Bytes for the weights and for the activations of `rows` rows, or of the whole batch."""
        job, example = self._job, self._job.workload.example
        length = example["input_ids"].shape[-1] if "input_ids" in example else 1
        if job.trains:
            copies = _STREAMED_TRAINING if streamed else _WHOLE_TRAINING
            per_token = _BLOCK_TRAINING * self._width * (1 if streamed else self._blocks) + 4 * self._vocabulary
        else:
            copies = _STREAMED_INFERENCE if streamed else _WHOLE_INFERENCE
            per_token = _BLOCK_INFERENCE * self._width + self._vocabulary
        weights = copies * (self._held_at_once if streamed else job.parameters)
        return _BYTES[dtype] * (weights + (rows or batch_rows(example)) * length * per_token)

    def budgets(self) -> list[ReferenceBudget]:
        """The best way to run the job's reference, then those to fall back on; empty if none fits.

        The sizes are estimates, so after the best way on a device comes the most frugal one.
        """
        job, task, dtype = self._job, task_of(self._job.config), self._job.config.dtype
        own = "float32" if job.trains and _BYTES[dtype] == 2 else dtype
        streams = (False, True) if task.can_stream() else (False,)
        found = []
        for device in dict.fromkeys([job.device_type, "cpu"]):
            widths = list(dict.fromkeys(["float32" if _BYTES[dtype] == 2 else "float64", own]))
            if job.uses_tf32 and device == "cpu":
                # The CPU has no TF32. Without a wider run, the noise comes from weights nudged by TF32's rounding.
                widths = [own]
            ways = list(itertools.product(widths, streams, self._row_counts()))
            if task.generates:
                # Every token would read all the weights again.
                ways.sort(key=lambda way: way[1])
            for widest, streamed, rows in ways:
                if self.needed(widest, streamed=streamed, rows=rows) <= self.available(device):
                    found.append(ReferenceBudget(device, widest, streamed, rows))
                    found.append(ReferenceBudget(device, widest, streams[-1], self._row_counts()[-1]))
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
        return self.needed(str(self._job.weight_dtype).removeprefix("torch.")) <= self.available(device)

    def refusal(self) -> UserError:
        job = self._job
        dtype = str(job.weight_dtype).removeprefix("torch.")
        least = self.needed(dtype, streamed=task_of(job.config).can_stream(), rows=self._row_counts()[-1])
        return UserError(
            f"The reference needs about {least / 1e9:.2g} GB on one device, and {self.available('cpu') / 1e9:.2g} GB "
            "are free. Check the layout with model.size=tiny or a smaller batch, "
            "and measure this size with verify=false."
        )


def refuse_if_disk_is_short(job: Job, budget: ReferenceBudget) -> None:
    # A streamed backward keeps the weights that it needs on disk, and then the gradients of both runs.
    spooled = 3 * job.parameters * _BYTES[budget.widest] if budget.is_streamed and job.trains else 0
    needed, free = task_of(job.config).temporary_bytes(job) + spooled, shutil.disk_usage(job.scratch).free
    if needed > free:
        raise UserError(
            f"The checks need about {needed / 1e9:.2g} GB in {job.scratch.parent}, which has {free / 1e9:.2g} GB free. "
            "Set TMPDIR to a folder with more room, or set verify=false."
        )
