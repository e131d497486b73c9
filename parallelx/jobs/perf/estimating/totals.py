"""What a job amounts to under any layout: a step's tokens and FLOP, the run's steps, and a checkpoint's bytes."""

import torch
from torch import nn

from parallelx.data.batch import batch_rows, batch_tokens
from parallelx.jobs.job import Job
from parallelx.jobs.perf.estimating.probe import Pass
from parallelx.models.structure import stored_buffers
from parallelx.utils.trees import tensors

_ADAMW_STATE = 2.0
# Quantised optimizers keep full precision for small tensors.
_TRIAL_SHAPE = (256, 256)


def step_tokens(job: Job) -> int:
    """The tokens of one step that are not padding; for generation, the new ones.

    A dry run's synthetic rows stand for full rows of the user's, so their padding counts too.
    """
    workload, tokens = job.workload, 0
    if workload.batches and "input_ids" in (batch := workload.batches[0]):
        if job.config.dry_run and job.config.data.name == "synthetic":
            tokens = batch["input_ids"].numel()
        else:
            tokens = workload.first_batch_tokens or batch_tokens(batch)
    if workload.prompts:
        tokens += batch_rows(workload.prompts) * workload.new_tokens
    return tokens


def step_flops(job: Job, passes: list[Pass]) -> float:
    """The FLOP that one step needs on all devices together. Recomputation is not the model's work, and is left out."""
    total = 0.0
    for run in passes:
        forwards = 1.0
        if run.trains:
            forwards = job.forwards_in_a_step
        elif run.new_tokens:
            forwards += (run.new_tokens - 1) / run.length
        total += forwards * run.rows * float(run.trace.flops.sum())
    return total


def training_steps(job: Job) -> int:
    workload = job.workload
    return workload.total_steps or len(workload.batches) - workload.steps_done


def optimizer_state_ratio(job: Job) -> float:
    """The bytes of optimizer state for each byte of weights that train, from one step on a small matrix."""
    if not job.config.task.traits.configures_optimizer:
        return _ADAMW_STATE
    weight = nn.Parameter(torch.ones(_TRIAL_SHAPE))
    weight.grad = torch.ones_like(weight)
    try:
        optimizer = job.optimizer([weight])
        optimizer.step()
        state = tensors(optimizer.state[weight])
    except Exception:
        # If it cannot step at all, the task refuses it and says why.
        return _ADAMW_STATE
    return sum(each.nbytes for each in state if each.ndim) / weight.nbytes


def checkpoint_bytes(job: Job, meta_model: nn.Module) -> int:
    """The size of one checkpoint: the weights, or only an adapter's, and in training the optimizer's state."""
    weights = sum(each.nbytes for name, each in meta_model.named_parameters() if name not in job.frozen)
    copies = 1.0
    if job.trains:
        copies += optimizer_state_ratio(job)
    if job.trains and job.frozen and not job.config.task.traits.keeps_checkpoints:
        # model/ has the adapter as PEFT saves it, and once more to resume from.
        copies += 1
    return round(copies * weights) + sum(buffer.nbytes for buffer in stored_buffers(meta_model).values())
