"""Turns one model's part of a recorded step into the record that the judge takes."""

import dataclasses

import torch

from parallelx.check.replay import clipping
from parallelx.check.replay.recorded import RecordedStep
from parallelx.check.replay.weighting import Weighting
from parallelx.verdict.record.step import Call, StepPart, StepRecord
from parallelx.verdict.reference.model import Mode

OUTPUTS = "outputs"


def step_record(step: RecordedStep, model: int, weighting: Weighting, *, has_gradients: bool) -> StepRecord:
    """One device's step on all of the micro-batches, with what the ranks got instead."""
    first, names = step.first, step.updated_names(model)
    clip_values = clipping.value_limits(first, names)
    return StepRecord(
        step.number,
        [_call(weighting, at) for at in range(len(weighting.batches))],
        clipping.readers(first, names, clipped=False) if has_gradients else None,
        # float16 needs the script's scale, or its gradients underflow.
        loss_scale=first.loss_scale if step.dtype == torch.float16 else 1.0,
        is_models_loss=False,
        replays_backward=step.number == 1 and weighting.follows_backward and not clip_values,
        trained=names.keys(),
        clip_values=clip_values,
        clip_norm=clipping.limit_of_own_clipping(first) if has_gradients else None,
    )


def _call(weighting: Weighting, at: int) -> Call:
    batch = weighting.batches[at]
    watched, inputs = batch.call, batch.call.inputs()
    traces = []
    if batch.trace:
        traces.append(dataclasses.replace(batch.trace, inputs=inputs, seeds=weighting.actual_seeds(at)))
    label = f"data rank {batch.data_rank}'s micro-batch {batch.number + 1}"
    return Call(
        inputs,
        Mode(watched.is_training, watched.autocast, watched.adapter_state),
        watched.outputs,
        None if watched.loss_path is None else float(watched.scalars[watched.loss_path]),
        traces,
        OUTPUTS,
        StepPart(label, weighting.seeds(at), watched.loss_path, watched.samples),
    )
