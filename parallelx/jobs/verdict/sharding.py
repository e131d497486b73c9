"""Checks that a job's work was split as asked."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from parallelx.config.schema import Layout
from parallelx.data.batch import batch_rows
from parallelx.jobs.job import Job
from parallelx.models.structure import ancestors, block_names
from parallelx.parallel.placement import places_of
from parallelx.result import Check
from parallelx.verify.tolerance import verdict_on


@dataclass
class Holdings:
    """Counted on the live model, after any patch."""

    parameters: int
    optimizer_moments: int
    # The most rows in any call of the model.
    rows: int


def check_sharding(job: Job, meta_model: nn.Module, holdings: list[Holdings]) -> Check:
    """`error` and `limit` are shares of the whole model's parameters."""
    layout = job.config.parallel
    whole = sum(parameter.numel() for parameter in meta_model.parameters())
    allowed = _allowed_parameters(job, meta_model, whole)
    rank = max(
        range(len(holdings)), key=lambda rank: (holdings[rank].parameters > allowed[rank], holdings[rank].parameters)
    )
    check = verdict_on("sharding", holdings[rank].parameters / whole, allowed[rank] / whole, f"rank {rank}")
    check.detail = f"rank {rank} holds {holdings[rank].parameters / whole:.0%} of the parameters"
    if check.passed and (trouble := _data_axis_trouble(job, holdings, allowed)):
        return Check("sharding", False, None, None, f"the data axis of {layout.name}", trouble)
    return check


def _data_axis_trouble(job: Job, holdings: list[Holdings], allowed: list[float]) -> str | None:
    layout, workload = job.config.parallel, job.workload
    rows = max(map(batch_rows, filter(None, [*workload.batches, workload.prompts])))
    if (most := max(held.rows for held in holdings)) > math.ceil(rows / layout.data):
        return f"a rank ran {most} of the batch's {rows} rows"
    if job.optimizer.func is not torch.optim.AdamW or job.optimizer.keywords.get("amsgrad"):
        # How much state another optimizer needs is not known.
        return None
    once = sum(allowed) / (
        1 if layout.zero == 3 else layout.shards // layout.expert if job.plan.expert else layout.shards
    )
    if layout.zero == 1 and job.plan.expert:
        once = sum(allowed)
    moments = sum(held.optimizer_moments for held in holdings)
    if layout.zero and moments > 2 * once * 1.1:
        return "the optimizer's state is not sharded"
    if layout.zero and job.trains and not moments:
        return "the engine shows no optimizer state, so it cannot be seen to be sharded"
    return None


def _allowed_parameters(job: Job, meta_model: nn.Module, whole: int) -> list[float]:
    layout: Layout = job.config.parallel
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
            rows, *others = place.share_shape(share, tokens % layout.expert) or (1,)
            total += math.ceil(rows / (max(1, shards // layout.expert) if place.experts else shards)) * math.prod(
                others
            )
        return total

    return [allowed(rank) for rank in range(layout.world_size)]
