"""Decides whether a job's steps run without padding."""

from typing import Any

from parallelx.errors import Unsupported
from parallelx.jobs.components import backend_of
from parallelx.jobs.job import Job
from parallelx.parallel.padding_free.joiner import row_sizes
from parallelx.planning.packing import why_not_joinable
from parallelx.verdict.reference.routing import routing_modules


def is_padding_free(job: Job, meta_model: Any, notes: list[str]) -> bool:
    """Where the default cannot be followed, a note says why. An explicit `task.padding_free=true` is then refused."""
    task = job.config.task
    if not (job.trains and (task.padding_free or (task.padding_free is None and task.traits.streams_data))):
        return False
    if (why := _why_padded(job, meta_model)) is None:
        return True
    if task.padding_free:
        raise Unsupported(f"The rows cannot run without padding, since {why}. Drop task.padding_free.")
    if "attention_mask" in job.workload.example:
        notes.append(f"The rows keep their padding, since {why}.")
    return False


def _why_padded(job: Job, meta_model: Any) -> str | None:
    config, layout = job.config, job.config.parallel
    if not backend_of(config).joins_rows:
        return f"backend={config.backend.name} cannot concatenate them"
    if layout.context > 1 or layout.sequence:
        return f"{layout.name} divides the sequence"
    if config.compile.whole or config.compile.name == "cudagraphs":
        return "the model is compiled whole"
    if config.loss.is_custom:
        return "a custom loss expects outputs in the batch's shape"
    if config.patch and not config.task.padding_free:
        return "the patch may not keep concatenated rows apart; if it does, set task.padding_free=true"
    if routing_modules(meta_model):
        return "an MoE router's loss and capacity may depend on it"
    if not all(map(row_sizes, job.workload.batches)):
        return "they are not texts that are padded on the right, with a label for each token"
    return why_not_joinable(meta_model)
