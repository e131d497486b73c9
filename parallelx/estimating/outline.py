"""A job's plan in a few lines."""

import collections
from typing import Any

from parallelx.jobs.job import Job
from parallelx.planning.summary import divided_block_share

_ZERO = ("nothing is sharded", "the optimizer's state is sharded", *["weights, gradients and state are sharded"] * 2)
_SPLITS = {
    "paired": "pairs of layers",
    "experts": "stacks of experts",
    "gathered": "single layers",
    "embedding": "embeddings",
}


def outline(job: Job, meta_model: Any) -> list[str]:
    layout, plan = job.config.parallel, job.plan
    devices = f"{layout.world_size} {job.device_type} {'rank' if layout.world_size == 1 else 'ranks'}"
    rows, *length = next(iter(job.workload.example.values())).shape
    batch = " x ".join(map(str, [rows, *length]))
    lines = [f"{type(meta_model).__name__}, {meta_model.num_parameters():,} parameters, batch {batch}, on {devices}"]
    if layout.data > 1:
        lines.append(f"data {layout.data}: ZeRO {layout.zero}, {_ZERO[layout.zero]}")
    if plan.context:
        sharding = f", ZeRO {layout.zero}" * (layout.data == 1 and layout.zero > 0)
        lines.append(
            f"context {layout.context}: blocks wholly divided {divided_block_share(plan.context):.0%}{sharding}"
        )
    if plan.expert:
        lines.append(f"expert {layout.expert}: stacks of experts {len(plan.expert.stacks)}")
    if plan.tensor:
        counts = collections.Counter(split.kind for split in plan.tensor.splits for _ in split.scopes)
        kinds = ", ".join(f"{_SPLITS[kind]} {count}" for kind, count in counts.items())
        whole = sum(map(len, plan.tensor.replicated.values()))
        lines.append(
            f"tensor {layout.tensor}: {kinds}, matrices left whole {whole}" + ", sequence divided" * layout.sequence
        )
    if plan.pipeline:
        layers = ", ".join(str(stage.blocks) for stage in plan.pipeline.stages)
        lines.append(f"pipeline {layout.pipeline}: {layout.schedule}, layers in each stage {layers}")
    return lines
