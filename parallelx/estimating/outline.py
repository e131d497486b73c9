"""A job's plan in a few lines."""

import collections
from typing import Any

from parallelx.jobs.job import Job
from parallelx.planning.summary import divided_block_share

_SHARDED = ("nothing is", "the optimizer's state is", "weights, gradients and state are")
_SPLITS = {
    "paired": "pairs of layers",
    "experts": "stacks of experts",
    "gathered": "single layers",
    "embedding": "embeddings",
}


def outline(job: Job, meta_model: Any) -> list[str]:
    layout, plan = job.config.parallel, job.plan
    devices = f"{layout.world_size} {job.device_type} {'rank' if layout.world_size == 1 else 'ranks'}"
    batch = " x ".join(map(str, next(iter(job.workload.example.values())).shape))
    lines = [f"{type(meta_model).__name__}, {meta_model.num_parameters():,} parameters, batch {batch}, on {devices}"]
    if layout.data > 1:
        lines.append(f"data {layout.data}: ZeRO {layout.zero}, {_SHARDED[min(layout.zero, 2)]} sharded")
    if plan.context:
        lines.append(f"context {layout.context}: blocks wholly divided {divided_block_share(plan.context):.0%}")
        if layout.data == 1 and layout.zero:
            lines[-1] += f", ZeRO {layout.zero}"
    if plan.expert:
        lines.append(f"expert {layout.expert}: stacks of experts {len(plan.expert.stacks)}")
    if plan.tensor:
        counts = collections.Counter(split.kind for split in plan.tensor.splits for _ in split.scopes)
        kinds = ", ".join(f"{_SPLITS[kind]} {count}" for kind, count in counts.items())
        whole = sum(map(len, plan.tensor.replicated.values()))
        lines.append(f"tensor {layout.tensor}: {kinds}, matrices left whole {whole}")
        if layout.sequence:
            lines[-1] += ", sequence divided"
    if plan.pipeline:
        layers = ", ".join(str(stage.blocks) for stage in plan.pipeline.stages)
        lines.append(f"pipeline {layout.pipeline}: {layout.schedule}, layers in each stage {layers}")
    return lines
