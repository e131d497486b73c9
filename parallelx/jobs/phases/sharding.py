"""Checks that a job's work was split as asked."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from parallelx.config.schema import Layout
from parallelx.data.batch import batch_rows
from parallelx.jobs.job import Job
from parallelx.models.structure import ancestors, block_names
from parallelx.parallel.placement import places_of
from parallelx.result import Check
from parallelx.utils.trees import tensors
from parallelx.verdict.compare.tolerance import verdict_on


@dataclass
class Holdings:
    """How many numbers one rank holds, counted on the live model after any patch."""

    parameters: int
    optimizer_state: int
    # The most rows in any call of the model.
    rows: int


@contextlib.contextmanager
def counting_rows(model: nn.Module, rows: list[int]) -> Iterator[None]:
    """Append the number of rows in each call of the model to `rows`."""

    def count(_module: nn.Module, args: tuple, kwargs: dict) -> None:
        rows.extend(len(value) for value in tensors((args, kwargs))[:1])

    with model.register_forward_pre_hook(count, with_kwargs=True):
        yield


def check_sharding(job: Job, meta_model: nn.Module, holdings: list[Holdings]) -> Check:
    """No rank may hold more than its planned share. `error` and `limit` are shares of all parameters."""
    layout = job.config.parallel
    whole = sum(parameter.numel() for parameter in meta_model.parameters())
    allowed = _allowed_parameters(job, meta_model, whole)
    rank = max(
        range(len(holdings)), key=lambda rank: (holdings[rank].parameters > allowed[rank], holdings[rank].parameters)
    )
    check = verdict_on("sharding", holdings[rank].parameters / whole, allowed[rank] / whole, f"rank {rank}")
    check.detail = f"rank {rank} holds {holdings[rank].parameters / whole:.0%} of the parameters"
    if check.passed and (problem := _data_axis_problem(job, holdings, allowed)):
        return Check("sharding", False, None, None, f"the data axis of {layout.name}", problem)
    return check


def _data_axis_problem(job: Job, holdings: list[Holdings], allowed: list[float]) -> str | None:
    layout, workload = job.config.parallel, job.workload
    rows = max(map(batch_rows, filter(None, [*workload.batches, workload.prompts])))
    if (most := max(held.rows for held in holdings)) > math.ceil(rows / layout.data):
        return f"a rank ran {most} of the batch's {rows} rows"
    if job.optimizer.func is not torch.optim.AdamW or job.optimizer.keywords.get("amsgrad"):
        # How much state another optimizer needs is not known.
        return None
    moments = sum(held.optimizer_state for held in holdings)
    # AdamW has two moments for each parameter. A tenth more allows for padding.
    if layout.zero and moments > 2 * 1.1 * sum(allowed) / _state_shards(job):
        return "the optimizer's state is not sharded"
    if layout.zero and job.trains and not moments:
        return "the engine shows no optimizer state, so it cannot be seen to be sharded"
    return None


def _state_shards(job: Job) -> int:
    """Over at least how many ranks ZeRO divides the moments of the parameters that one rank holds."""
    layout = job.config.parallel
    # ZeRO 3 has divided the parameters already, and ZeRO 1 leaves the experts' moments whole.
    if layout.zero == 3 or (layout.zero == 1 and job.plan.expert):
        return 1
    return layout.shards // layout.expert if job.plan.expert else layout.shards


def _allowed_parameters(job: Job, meta_model: nn.Module, whole: int) -> list[float]:
    """The most numbers that each rank may hold."""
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
            rows, *others = place.shard_shape(share, tokens % layout.expert) or (1,)
            parts = max(1, shards // layout.expert) if place.experts else shards
            total += math.ceil(rows / parts) * math.prod(others)
        return total

    return [allowed(rank) for rank in range(layout.world_size)]
