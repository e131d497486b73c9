"""Phase 1: resolve the config against the model, make the inputs and the plan. No weights are loaded."""

import functools
from pathlib import Path
from typing import Any

from parallelx.backends.compiling.support import check_compilable, modules_to_preload
from parallelx.config.schema import Config
from parallelx.data.batch import batch_rows
from parallelx.errors import UserError
from parallelx.jobs.components import backend_of, task_of
from parallelx.jobs.handoff import Prepared
from parallelx.jobs.job import Job
from parallelx.jobs.perf.estimating.forecast import Forecast, outline, process_bytes
from parallelx.jobs.perf.estimating.totals import checkpoint_bytes, training_steps
from parallelx.jobs.phases.cost import verdict_cost
from parallelx.jobs.phases.trials import trials_of
from parallelx.jobs.resolve import resolve_job
from parallelx.models.four_bit import model_bytes
from parallelx.models.generation_settings import generation_notes
from parallelx.models.kernels import kernel_notes
from parallelx.models.lora import check_mergeable
from parallelx.models.randomness import batch_norms
from parallelx.models.structure import most_positions
from parallelx.models.weights import PretrainedWeights, weights_of
from parallelx.parallel.context.partition import Partition
from parallelx.parallel.training.optimizer import SLOW_MODULES
from parallelx.planning.plan import Plan
from parallelx.planning.plan_file import plan_metrics, summarise, to_yaml
from parallelx.result import Result
from parallelx.utils import progress
from parallelx.utils.environment import describe_environment


def prepare(
    given: Config, folder: Path, scratch: Path, on_cluster: bool, advises: bool = True, baseline: int | None = None
) -> Prepared:
    """With `advises`, a job that does not fit is told of a layout that would.

    A second pass, with the weights downloaded, gets the `baseline` of the process's memory from the first.
    """
    download = baseline is not None
    baseline = baseline or process_bytes()
    notes: list[str] = []
    job, meta_model = resolve_job(given, folder, scratch, notes, download=download)
    config, spec = job.config, job.model
    progress.report("planning")
    task_of(config).check_settings(job, meta_model)
    if config.has_adapter and config.saves_model:
        _check_adapter_can_be_saved(job, meta_model)
    forecast = Forecast(job, meta_model, process_bytes=baseline, on_cluster=on_cluster, advises=advises)
    job.plan = forecast.plan()
    backend_of(config).check(job)
    check_compilable(job, runs_model=not task_of(config).exact)
    if job.plan != Plan() or config.dry_run:
        (scratch / "plan.yaml").write_text(to_yaml(job.plan))
    notes += job.workload.notes + summarise(job.plan, meta_model) + _sequence_notes(job)
    prediction = forecast.predict(job.plan)
    if config.dry_run:
        notes += forecast.findings(prediction)
    else:
        forecast.refuse_if_too_large(prediction)
        if spec.preview:
            # Nothing refuses the job, so its weights are worth a download. They may tie the model in another way.
            return prepare(given, folder, scratch, on_cluster, advises, baseline)
        notes += _weight_notes(job, meta_model)
    if spec.pretrained and task_of(config).generates:
        notes += generation_notes(meta_model.generation_config, spec.folder(), config.task, job.workload.new_tokens)
    notes += spec.fixed_rates.notes() + kernel_notes(spec.config, spec.target)
    if job.trains and batch_norms(meta_model):
        notes.append("Batch norm uses its running statistics, in the reference too, as batch statistics vary by rank.")
    example = job.workload.prompts or job.workload.example
    # Not the first batch's own size, which is smaller if a row was skipped.
    rows = batch_rows(example) if job.workload.prompts else task_of(config).shape()[0]
    shown = config.task.model_copy(update={"batch_size": rows})
    if job.workload.prompts is None and "input_ids" in example:
        shown.seq_len = config.sequence_length(most_positions(meta_model))
    metrics: dict[str, Any] = {"model_parameter_bytes": model_bytes(meta_model)}
    metrics |= plan_metrics(job.plan, meta_model) | forecast.predicted_speed()
    if prediction:
        metrics["predicted_peak_memory_bytes"] = max(group.peak_bytes for group in prediction)
        if forecast.budget:
            metrics["predicted_to_fit"] = bool(forecast.budget.needed(prediction) <= forecast.budget.nbytes)
    config = config.model_copy(update={"task": shown})
    result = Result("error", metrics=metrics, config=config.model_dump(mode="json"), notes=notes, prediction=prediction)
    result.environment = describe_environment(job.device_type)
    if config.dry_run:
        result.verdict, result.reason = "unverified", "This was a dry run: no weights were loaded and nothing was run."
        result.output = {"plan": outline(job, meta_model)}
        _predict_whole_run(result, job, meta_model, forecast)
        return Prepared(config, result, [], _modules_needed(job))
    trials = trials_of(job, meta_model, notes, functools.partial(forecast.fits_in_dtype, prediction))
    result.work = trials[0].work
    return Prepared(config, result, trials, _modules_needed(job), job.workload.total_steps)


def _predict_whole_run(result: Result, job: Job, meta_model: Any, forecast: Forecast) -> None:
    """Add to a dry run's result the checkpoint's size, the cost of verifying, and the time of all steps."""
    metrics, step_seconds = result.metrics, result.metrics.get("predicted_step_seconds")
    if job.trains or job.config.saves_model:
        metrics["predicted_checkpoint_bytes"] = checkpoint_bytes(job, meta_model)
    if not job.trains:
        return
    metrics["total_steps"] = steps = training_steps(job)
    verifying = 0.0
    if job.config.verify and (cost := verdict_cost(job, meta_model, forecast, result.prediction)):
        metrics |= cost.metrics()
        result.notes.append(cost.note(step_seconds))
        verifying = cost.steps_in_all(steps, job.config.task.verify_every)
    if step_seconds:
        metrics["predicted_training_seconds"] = steps * step_seconds
        metrics["predicted_run_seconds"] = (steps + verifying) * step_seconds


def _modules_needed(job: Job) -> list[str]:
    """What the later phases import, so that the fork server can do it once for all of them."""
    config = job.config
    modules = backend_of(config).modules() + task_of(config).modules() + modules_to_preload(config)
    if job.trains:
        modules += SLOW_MODULES
    if config.has_adapter:
        # peft imports the last two only when it makes an adapter. A module that is missing is skipped.
        modules += ["peft", "peft.tuners.lora.bnb", "peft.utils.transformers_weight_conversion"]
    if not config.model.trust_remote_code:
        modules.append(job.model.model_class.__module__)
    return modules


def _sequence_notes(job: Job) -> list[str]:
    """Note that generation leaves the sequence whole, and refuse rows too short for the context ranks."""
    layout, workload, notes = job.config.parallel, job.workload, []
    if workload.prompts is not None and (layout.context > 1 or layout.sequence):
        instead = f"; tp{layout.context * layout.tensor} would divide it" if layout.context > 1 else ""
        notes.append(f"Generation does not divide the sequence, so every rank has all of it{instead}.")
    is_fixed = workload.batches and not job.config.task.traits.streams_data
    ids = workload.example.get("input_ids") if is_fixed else None
    if ids is not None and layout.context > 1 and not Partition.can_divide(ids.shape[1], layout.context):
        raise UserError(
            f"{layout.context} context ranks need rows of at least {2 * layout.context} tokens, and these have "
            f"{ids.shape[1]}. Raise task.seq_len, or lower parallel.context."
        )
    return notes


def _check_adapter_can_be_saved(job: Job, meta_model: Any) -> None:
    if ((folder := job.saved_folder) / "config.json").exists():
        raise UserError(
            f"{folder} holds an earlier job's whole model, and loaders would put the adapter on top of that. "
            "Move it away, or choose another hydra.run.dir."
        )
    if job.config.adapter.merge:
        check_mergeable(meta_model)


def _weight_notes(job: Job, meta_model: Any) -> list[str]:
    """Notes on the adapter and on missing tensors. Opening the weights also refuses those that do not fit."""
    spec, notes = job.model, []
    if spec.adapter:
        weights_of(spec, meta_model, job.scratch)
        trained = sum(size for name, size in job.sizes.items() if name not in job.frozen)
        notes.append(f"The adapter has {trained:,} parameters, {trained / job.parameters:.1%} of all.")
        if not (job.trains or spec.adapter.path):
            notes.append("A new adapter changes no output, so its own layers were not checked. Set adapter.path.")
        meta_model = spec.base.meta_model(job.weight_dtype)
    missing = PretrainedWeights(spec.base, meta_model, job.scratch).missing if spec.pretrained else []
    if spec.has_added_tokens:
        # They keep their stored rows.
        missing = [name for name in missing if name not in spec.resized_embeddings(meta_model)]
    if missing:
        origin = "come from the adapter or are new" if spec.adapter_folder else "are newly initialised"
        notes.append(f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}; they {origin}.")
    return notes
