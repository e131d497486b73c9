"""Makes the judge's record of one model's step from what the ranks recorded."""

import dataclasses
import functools
import math

import torch

from parallelx.check.record import MicroBatch, RecordedStep, WatchedCall
from parallelx.check.replay.plain import inputs_of
from parallelx.check.replay.weighting import Weighting
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.record.step import Call, StepPart, StepRecord
from parallelx.verdict.reference.model import Mode


def step_record(step: RecordedStep, model: int, weighting: Weighting, *, has_gradients: bool) -> StepRecord:
    """One device's step on all of the micro-batches, with what the ranks got instead."""
    first, names = step.first, step.updated_names(model)
    limits = {name: clip.limit for clip in first.clips if clip.norm is None for name in clip.names}
    clip_values = {own: limits[name] for own, name in names.items() if name in limits}
    calls = [
        _call(step, batch, call, weighting.multiplier(at))
        for at, batch in enumerate(weighting.batches)
        for call in batch.calls
        if call.model == model
    ]
    return StepRecord(
        step.number,
        calls,
        first.gradients(names, clipped=False) if has_gradients else None,
        loss_scale=step.replay_scale,
        is_models_loss=False,
        replays_backward=step.number == 1 and weighting.follows_backward and not clip_values,
        trained=names.keys(),
        clip_values=clip_values,
        clip_norm=_limit_of_own_clipping(step) if has_gradients and not first.clips else None,
    )


def _limit_of_own_clipping(step: RecordedStep) -> float | None:
    """The gradients' norm, if that is so round a number that the script's own code must have clipped them to it."""
    names = (name for name in step.updates if step.first.parameters[name].gradient)
    norm = math.hypot(*(norm_of(step.first.gradient(name, clipped=True)) for name in names))
    limit = float(f"{norm:.2g}")
    return limit if norm and math.isclose(norm, limit, rel_tol=2e-5) else None


def _call(step: RecordedStep, batch: MicroBatch, watched: WatchedCall, multiplier: float) -> Call:
    inputs, loss = inputs_of(watched), watched.loss_name
    actual = {(name,): functools.partial(watched.seed, name) for name in watched.seeds}
    trace = step.traces.get(watched)
    traces = [dataclasses.replace(trace, inputs=inputs, seeds=dict(actual))] if trace else []
    seeds = {path: functools.partial(_times, read, multiplier) for path, read in actual.items()}
    return Call(
        inputs,
        Mode(),
        watched.outputs,
        None if loss is None else float(watched.scalars[loss]),
        traces,
        "outputs",
        StepPart(batch.label, seeds, None if loss is None else (loss,), watched.samples),
    )


def _times(read: functools.partial[torch.Tensor], multiplier: float) -> torch.Tensor:
    return read().double() * multiplier
