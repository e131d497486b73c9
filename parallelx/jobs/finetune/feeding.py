"""What the data's sidecars do: read, tokenise and batch the rows for all ranks, a batch ahead of them."""

import dataclasses
import itertools
import pickle
import tempfile
from collections.abc import Iterator

import torch

from parallelx.data.batch import batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.data.position import DataPosition
from parallelx.data.stream import DataChanged, Drawn
from parallelx.errors import UserError
from parallelx.jobs.components import task_of
from parallelx.jobs.finetune.journal import Start
from parallelx.jobs.handoff import Sealed
from parallelx.jobs.job import Job


def training_batches(sealed: Sealed[Job], start: Start) -> Iterator[Drawn]:
    """The training batches after the start's last step, without end."""
    position = DataPosition(**start.journal.position)
    job, inputs = _open(sealed)
    rows, length = task_of(job.config).shape(inputs)
    if job.config.data.name != "synthetic":
        stream = inputs.stream(rows, length)
        try:
            yield from stream.endless(position)
        except DataChanged as error:
            step = start.journal.step
            if not (start.is_chosen and (job.config.task.steps or 0) > step):
                raise UserError(
                    f"{error} Put them back. Or, in another hydra.run.dir, continue with the new rows: set "
                    f"task.resume={start.checkpoint}, and task.steps to more than the {step} that it has taken."
                ) from None
            note = f"The rows are not those of the checkpoint, so step {step + 1} began at their start."
            yield from (dataclasses.replace(drawn, note=note) for drawn in stream.endless(DataPosition()))
    for number in itertools.count(start.journal.step + 1):
        batch = inputs.batch_of_step(number, rows, length)
        yield Drawn(batch, batch_tokens(batch), position)


def evaluation_batches(sealed: Sealed[Job]) -> Iterator[Drawn | DataPosition]:
    """Yield every evaluation batch and then the position at their end, again and again.

    They are encoded once, and kept on disk.
    """
    if not sealed.open().config.data.has_evaluation:
        return
    job, inputs = _open(sealed)
    (rows, length), data = task_of(job.config).shape(inputs), job.config.data
    # No more rows at once than a part of a training step has.
    stream = inputs.stream(-(-rows // job.config.task.accumulate), length, evaluation=True)
    batches, count = stream.once(data.eval_rows), 0
    with tempfile.TemporaryFile(dir=job.scratch) as kept:
        try:
            while True:
                yield (drawn := next(batches))
                pickle.dump(drawn, kept)
                count += 1
        except StopIteration as stop:
            end = stop.value
        while True:
            yield end
            kept.seek(0)
            yield from (pickle.load(kept) for _ in range(count))


def _open(sealed: Sealed[Job]) -> tuple[Job, Inputs]:
    torch.set_num_threads(1)
    job = sealed.open()
    return job, Inputs(job.model, job.model.base.meta_model(), job.config.data, job.config.task.prompts)
