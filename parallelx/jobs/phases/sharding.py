"""Checks that a job's work was split as asked."""

import math

import torch
from torch import nn

from parallelx.data.batch import batch_rows
from parallelx.jobs.job import Job
from parallelx.jobs.phases.rank import RankReport
from parallelx.models.structure import ancestors, block_names
from parallelx.parallel.placement import places_of
from parallelx.result import Check
from parallelx.verdict.compare.tolerance import verdict_on


def check_sharding(job: Job, reports: list[RankReport]) -> Check:
    """No rank may hold more than its planned share. `error` and `limit` are shares of all parameters."""
    meta_model = job.model.meta_model()
    whole = sum(parameter.numel() for parameter in meta_model.parameters())
    held, allowed = [report.parameters for report in reports], _allowed_parameters(job, meta_model, whole)
    rank = max(range(len(held)), key=lambda rank: (held[rank] > allowed[rank], held[rank]))
    check = verdict_on("sharding", held[rank] / whole, allowed[rank] / whole, f"rank {rank}")
    check.detail = f"rank {rank} holds {held[rank] / whole:.0%} of the parameters"
    if check.passed and (problem := _data_axis_problem(job, reports, allowed)):
        return Check("sharding", False, None, None, f"the data axis of {job.config.parallel.name}", problem)
    return check


def _data_axis_problem(job: Job, reports: list[RankReport], allowed: list[float]) -> str | None:
    layout, workload = job.config.parallel, job.workload
    rows = max(map(batch_rows, filter(None, [*workload.batches, workload.prompts])))
    unit = job.config.data.rows_together
    if (most := max(report.rows for report in reports)) > unit * math.ceil(rows / unit / layout.data):
        return f"a rank ran {most} of the batch's {rows} rows"
    if job.optimizer.func is not torch.optim.AdamW or job.optimizer.keywords.get("amsgrad"):
        # How much state another optimizer needs is not known.
        return None
    state = sum(report.optimizer_state for report in reports)
    # AdamW keeps two numbers for each parameter. A tenth more allows for padding.
    if layout.zero and state > 2 * 1.1 * sum(allowed) / _state_shards(job):
        return "the optimizer's state is not sharded"
    if layout.zero and job.trains and not state:
        return "the engine shows no optimizer state, so its sharding cannot be checked"
    return None


def _state_shards(job: Job) -> int:
    """Over at least how many ranks ZeRO divides the optimizer state of the parameters that one rank holds."""
    layout = job.config.parallel
    # ZeRO 3 has divided the parameters already, and ZeRO 1 leaves the experts' state whole.
    if layout.zero == 3 or (layout.zero == 1 and job.plan.expert):
        return 1
    return layout.shards // layout.expert if job.plan.expert else layout.shards


def _allowed_parameters(job: Job, meta_model: nn.Module, whole: int) -> list[float]:
    """The most numbers that each rank may hold."""
    layout = job.config.parallel
    shards = layout.shards if layout.zero == 3 else 1
    if (layout.tensor > 1 and not job.plan.tensor) or (layout.pipeline > 1 and not job.plan.pipeline):
        # Another engine splits by a plan of its own. Most of the saving that the blocks offer must be there.
        blocks = set(block_names(meta_model))
        inside = sum(p.numel() for name, p in meta_model.named_parameters() if not blocks.isdisjoint(ancestors(name)))
        return [(whole - 0.5 * inside * (1 - 1 / (layout.tensor * layout.pipeline))) / shards] * layout.world_size
    places = places_of(meta_model, job.plan).values()

    def allowed(rank: int) -> float:
        stage, within = divmod(rank, layout.token_ranks * layout.tensor)
        tokens, share = divmod(within, layout.tensor)
        total = 0
        for place in (place for place in places if stage in place.owners):
            rows, *others = place.shard_shape(share, tokens % layout.expert) or (1,)
            parts = max(1, shards // layout.expert) if place.experts else shards
            total += math.ceil(rows / parts) * math.prod(others)
        return total

    return [allowed(rank) for rank in range(layout.world_size)]
