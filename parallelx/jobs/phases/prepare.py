"""Phase 1: resolve the config against the model, make the inputs and the plan. No weights are loaded."""

import functools
from pathlib import Path

from parallelx.compiling.support import check_compilable, modules_to_preload
from parallelx.config.schema import Config
from parallelx.data.batch import batch_rows
from parallelx.estimating.forecast import Forecast, process_bytes
from parallelx.estimating.outline import outline
from parallelx.jobs.components import backend_of, task_of
from parallelx.jobs.handoff import Prepared
from parallelx.jobs.phases.trials import trials_of
from parallelx.jobs.resolve import resolve_job
from parallelx.measure.environment import describe_environment
from parallelx.models.generation_settings import generation_notes
from parallelx.models.kernels import kernel_notes
from parallelx.models.randomness import batch_norms
from parallelx.models.weights import PretrainedWeights
from parallelx.planning.plan_file import to_yaml
from parallelx.planning.summary import plan_metrics, summarise
from parallelx.utils import progress


def prepare(config: Config, folder: Path, scratch: Path, on_cluster: bool) -> Prepared:
    return _prepare(config, folder, scratch, on_cluster, process_bytes())


def _prepare(
    given: Config, folder: Path, scratch: Path, on_cluster: bool, baseline: int, *, download: bool = False
) -> Prepared:
    notes: list[str] = []
    job, meta_model = resolve_job(given, folder, scratch, notes, download=download)
    config, spec, device_type = job.config, job.model, job.device_type
    progress.report("planning")
    forecast = Forecast(job, meta_model, process_bytes=baseline, on_cluster=on_cluster)
    job.plan = forecast.plan()
    backend_of(config).check(job)
    check_compilable(job, runs_model=not task_of(config).exact)
    if job.plan.tensor or job.plan.pipeline or config.dry_run:
        (folder / "plan.yaml").write_text(to_yaml(job.plan))
    notes += summarise(job.plan, meta_model)
    prediction = forecast.predict(job.plan)
    if config.dry_run:
        notes += forecast.findings(prediction)
    else:
        forecast.refuse_if_too_large(prediction)
    if spec.preview and not config.dry_run:
        # Nothing refuses the job, so its weights are worth a download. They may tie the model in another way.
        return _prepare(given, folder, scratch, on_cluster, baseline, download=True)
    if spec.pretrained and not config.dry_run and (missing := PretrainedWeights(spec, meta_model, scratch).missing):
        notes.append(f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}; they are newly initialised.")
    if spec.pretrained and task_of(config).generates:
        notes += generation_notes(meta_model.generation_config, spec.folder(), config.task, job.workload.new_tokens)
    notes += spec.fixed_rates.notes() + kernel_notes(spec.config, spec.target)
    if job.trains and batch_norms(meta_model):
        notes.append("Batch norm uses its running statistics, in the reference too: a split batch has other ones.")
    example = job.workload.prompts or job.workload.example
    shown = config.task.model_copy(update={"batch_size": batch_rows(example)})
    if job.workload.prompts is None and "input_ids" in example:
        shown.seq_len = task_of(config).shape()[1]
    ranks_fit = functools.partial(forecast.fits_in_dtype, prediction)
    return Prepared(
        config=config.model_copy(update={"task": shown}),
        trials=[] if config.dry_run else trials_of(job, meta_model, notes, ranks_fit),
        environment=describe_environment(device_type),
        metrics={"model_parameter_bytes": sum(parameter.nbytes for parameter in meta_model.parameters())}
        | plan_metrics(job.plan, meta_model)
        | ({"predicted_peak_memory_bytes": max(group.peak_bytes for group in prediction)} if prediction else {}),
        prediction=prediction,
        outline=outline(job, meta_model) if config.dry_run else [],
        notes=notes,
        modules=backend_of(config).modules()
        + modules_to_preload(config)
        + ([] if config.model.trust_remote_code else [spec.model_class.__module__]),
    )
