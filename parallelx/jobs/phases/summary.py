"""What a job's measured trial adds to the result beside its checks: speed, memory, outputs and files."""

from typing import Any

import torch
from safetensors.torch import save_file

from parallelx.compiling.record import compile_metrics
from parallelx.data.batch import batch_tokens, place
from parallelx.jobs.components import task_of
from parallelx.jobs.job import Job
from parallelx.jobs.phases.measurement import Measurement, speed_metrics
from parallelx.jobs.phases.rank import RankReport
from parallelx.measure.timing import slowest
from parallelx.parallel.expert import imbalance
from parallelx.profiling.breakdown import profile_of
from parallelx.profiling.timeline import write_timeline
from parallelx.result import DISTURBED, TIMELINE_NAME, Result, TrainStep
from parallelx.verdict.record.step import LOSS, NORM
from parallelx.verify.observation import Observation


def add_ranks(result: Result, reports: list[RankReport]) -> None:
    """Add what each rank used, and whether their times can be trusted."""
    first = reports[0]
    result.ranks, result.kernels = [report.usage for report in reports], first.kernels
    is_timed = "step" in first.measurement.timings and all(report.has_own_hardware for report in reports)
    was_disturbed = any(report.measurement.was_disturbed for report in reports)
    result.metrics |= {"timing_valid": is_timed and not was_disturbed, "speedup": None}
    result.metrics["peak_memory_bytes"] = max(usage.peak_memory_bytes for usage in result.ranks)
    if is_timed and was_disturbed:
        result.notes.append(f"{DISTURBED}, so the timing is not valid.")
    if load := first.expert_load:
        result.output["expert_load"], result.metrics["expert_imbalance"] = load, imbalance(load)


def add_measurements(result: Result, job: Job, reports: list[RankReport], baseline: Measurement | None) -> None:
    """Add the metrics and each rank's usage. A profiled job also gets its timeline written."""
    add_ranks(result, reports)
    is_valid = result.metrics["timing_valid"]
    result.metrics |= speed_metrics([report.measurement for report in reports], baseline, is_valid=is_valid)
    if is_valid and baseline and baseline.was_disturbed:
        result.notes.append("Other programs took the cores from the plain model, so no speed-up is claimed.")
    if traces := [report.trace for report in reports if report.trace]:
        result.profile = profile_of(traces)
        write_timeline(traces, job.folder / TIMELINE_NAME)
    if compilations := [report.compilation for report in reports if report.compilation]:
        result.metrics |= compile_metrics(compilations)
        result.notes += compilations[0].notes


def add_outputs(result: Result, job: Job, reports: list[RankReport], reference_values: dict[str, Any] | None) -> None:
    """Add what the task produced, and its training steps beside the plain model's. `save_tensors` writes its file."""
    actual = reports[0].observation
    result.output |= task_of(job.config).output(job, actual)
    result.steps = _training_steps(job, reports, reference_values)
    if job.config.save_tensors:
        _save_tensors(job, actual)


def _training_steps(job: Job, reports: list[RankReport], plain: dict[str, Any] | None) -> list[TrainStep]:
    values, workload = reports[0].observation.values, job.workload
    if LOSS not in values:
        return []
    seconds = slowest([report.observation.values["seconds"] for report in reports])
    steps = []
    for offset, index in enumerate(range(workload.steps_done, len(workload.batches))):
        tokens = batch_tokens(workload.batches[index])
        step = TrainStep(index + 1, values[LOSS][offset], values[NORM][offset], tokens / seconds[offset] or None)
        if plain and LOSS in plain:
            step.reference_loss, step.reference_grad_norm = plain[LOSS][index], plain[NORM][index]
            step.reference_tokens_per_second = tokens / plain["seconds"][index] or None
        steps.append(step)
    return steps


def _save_tensors(job: Job, actual: Observation) -> None:
    workload = job.workload
    batch = workload.batches[workload.steps_done] if workload.batches else workload.example
    saved = {
        f"input.{name}": value.clone() for name, value in place(batch, torch.device("cpu"), job.weight_dtype).items()
    }
    saved |= {name: actual[name] for name in actual.stored if name == "logits" or name.startswith("grad.")}
    save_file({name: value.contiguous() for name, value in saved.items()}, job.folder / "tensors.safetensors")
