"""Phase 1: resolve the config against the model, make the inputs and the plan. No weights are loaded."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from parallelx import progress
from parallelx.compiling.support import check_compilable, modules_to_preload
from parallelx.config.schema import Config
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.estimating.outline import outline
from parallelx.handoff import Prepared, Sealed, Trial
from parallelx.job import Job
from parallelx.measure.environment import describe_environment
from parallelx.measure.memory import free_bytes
from parallelx.models.inputs import Inputs, batch_rows
from parallelx.models.randomness import batch_norms
from parallelx.models.spec import ModelSpec
from parallelx.models.weights import PretrainedWeights
from parallelx.phases.common import backend_of, configure_torch, patch_of, task_of
from parallelx.phases.forecast import Forecast, process_bytes
from parallelx.planning.plan import Plan
from parallelx.planning.plan_file import to_yaml
from parallelx.planning.summary import plan_metrics, summarise

_DEFAULT_TASKS = {"generate": "parallelx.tasks.generate.Generate", "forward": "parallelx.tasks.forward.Forward"}
# Bytes per byte of weights: with gradients and Adam's moments, and with room for activations.
_TRAINING_FOOTPRINT, _INFERENCE_FOOTPRINT = 5.0, 1.4


def prepare(config: Config, folder: Path, scratch: Path, on_cluster: bool) -> Prepared:
    baseline = process_bytes()
    notes: list[str] = []
    job, skeleton = resolve_job(config, folder, scratch, notes)
    config, spec, device_type = job.config, job.model, job.device_type
    progress.report("planning")
    forecast = Forecast(job, skeleton, process_bytes=baseline, on_cluster=on_cluster)
    job.plan = forecast.plan()
    backend_of(config).check(job)
    check_compilable(job, runs_model=not task_of(config).exact)
    if job.plan.tensor or job.plan.pipeline or config.dry_run:
        (folder / "plan.yaml").write_text(to_yaml(job.plan))
    notes += summarise(job.plan, skeleton)
    prediction = forecast.predict(job.plan)
    if config.dry_run:
        notes += forecast.findings(prediction)
    else:
        forecast.refuse_if_too_large(prediction)
    if spec.pretrained and not config.dry_run and (missing := PretrainedWeights(spec, skeleton, scratch).missing):
        notes.append(f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}; they are seeded and random.")
    if job.trains and batch_norms(skeleton):
        notes.append("Batch norm uses its running statistics, in the reference too: a split batch has other ones.")
    example = job.workload.prompts or job.workload.example
    shown = config.task.model_copy(update={"batch_size": batch_rows(example)})
    if job.workload.prompts is None and "input_ids" in example:
        shown.seq_len = task_of(config).shape()[1]
    return Prepared(
        config=config.model_copy(update={"task": shown}),
        trials=[]
        if config.dry_run
        else _trials(job, sum(parameter.numel() for parameter in skeleton.parameters()), notes),
        environment=describe_environment(device_type),
        metrics={"model_parameter_bytes": sum(parameter.nbytes for parameter in skeleton.parameters())}
        | plan_metrics(job.plan, skeleton)
        | ({"predicted_peak_memory_bytes": max(group.peak_bytes for group in prediction)} if prediction else {}),
        prediction=prediction,
        outline=outline(job, skeleton) if config.dry_run else [],
        notes=notes,
        modules=backend_of(config).modules()
        + modules_to_preload(config)
        + ([] if config.model.trust_remote_code else [spec.model_class.__module__]),
    )


def resolve_job(config: Config, folder: Path, scratch: Path, notes: list[str]) -> tuple[Job, Any]:
    """The job, as yet without a plan, and its model's skeleton."""
    configure_torch(config, 1)
    patch_of(config)
    device_type = _device_type(config)
    spec = _available_model(config, notes)
    return _unplanned_job(_resolved(config, spec), spec, device_type, folder, scratch)


def _device_type(config: Config) -> str:
    if config.device == "cuda" and config.dry_run:
        return "cuda"
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError([f"device=cuda, but torch {torch.__version__} finds no GPU. Set device=auto or device=cpu."])
    return "cuda" if config.device != "cpu" and torch.cuda.is_available() else "cpu"


def _available_model(config: Config, notes: list[str]) -> ModelSpec:
    spec = ModelSpec(config.model, config.seed)
    if spec.pretrained and (config.model.random_if_unavailable or (config.dry_run and config.model.dimensions)):
        try:
            spec.folder(weights=not config.dry_run)
        except UserError:
            instead = "its sizes are the preset's" if config.dry_run else "the weights are random"
            notes.append(f"{config.model.name_or_path} cannot be downloaded, so {instead}.")
            return ModelSpec(config.model.model_copy(update={"weights": "random"}), config.seed)
    return spec


def _resolved(config: Config, spec: ModelSpec) -> Config:
    task, can_generate = config.task, spec.model_class.can_generate()
    if task.target is None:
        name = "generate" if can_generate else "forward"
        task = task.model_copy(update={"name": name, "target": _DEFAULT_TASKS[name]})
    model = spec.settings.model_copy(update={"weights": "pretrained" if spec.pretrained else "random"})
    config = config.model_copy(update={"task": task, "model": model})
    if task_of(config).generates and not can_generate:
        raise Unsupported(f"{spec.model_class.__name__} does not generate; choose task=forward or task=train.")
    if config.dtype in config.model.unsupported_dtypes:
        raise Unsupported(f"{config.model.name} cannot run in {config.dtype}, even unsplit; choose dtype=float32.")
    return config


def _unplanned_job(config: Config, spec: ModelSpec, device_type: str, folder: Path, scratch: Path) -> tuple[Job, Any]:
    task = task_of(config)
    skeleton = spec.skeleton(torch.float32 if task.trains and "16" in config.dtype else getattr(torch, config.dtype))
    workload = task.workload(Inputs(spec, skeleton, config.data, config.task.prompts))
    return Job(config, spec, workload, Plan(), task.trains, device_type, folder, scratch), skeleton


def _trials(job: Job, parameters: int, notes: list[str]) -> list[Trial]:
    """The job itself, then the same in wider dtypes for as long as rounding could hide a bug."""
    config = job.config
    try:
        device, widest = _room_for_reference(job, parameters)
    except UserError:
        if config.verify:
            raise
        device, widest = "none", config.dtype
    trials = [_trial(job, widest, device)]
    trials[0].is_measured, trials[0].has_baseline = True, device == job.device_type and not task_of(config).exact
    if not config.verify:
        return trials
    if device != job.device_type:
        notes.append("The plain model does not fit on one GPU, so the reference ran on the CPU and was not timed.")
    if task_of(config).exact:
        return trials
    if widest != "float64":
        notes.append(f"The plain model does not fit in float64, so rounding is judged in {widest}.")
    for dtype in ["float32"] * job.is_coarse + ["float64"] * (job.trains and config.dtype != "float64"):
        if dtype == "float64" and not backend_of(config).has_float64:
            return trials + _trials_without_kinks(job)
        fits = getattr(torch, dtype).itemsize <= getattr(torch, widest).itemsize
        logic = _in_dtype(job, dtype) if fits else _twin(job, dtype)
        trials.append(
            _trial(logic, widest, device) if fits else _trial(logic, "float64", job.device_type, "tiny twin, ")
        )
    return trials


def _trials_without_kinks(job: Job) -> list[Trial]:
    """With this few values, hardly ever is one within rounding of a ReLU's kink. If one is, the next trial runs."""
    twins = [_twin(job, "float32", seed=(job.config.seed + number) % 2**32, seq_len=4) for number in (1, 2)]
    return [_trial(twin, "float64", job.device_type, f"small copy, seed {twin.config.seed}, ") for twin in twins]


def _trial(job: Job, widest: str, device: str, label: str = "") -> Trial:
    return Trial(
        Sealed(job),
        _work(job),
        label + ("tf32" if job.uses_tf32 else job.config.dtype),
        widest,
        device,
        is_coarse=job.is_coarse and not task_of(job.config).exact,
    )


def _room_for_reference(job: Job, parameters: int) -> tuple[str, str]:
    footprint = parameters * (_TRAINING_FOOTPRINT if job.trains else _INFERENCE_FOOTPRINT)
    own, limit = job.weight_dtype.itemsize, job.config.reference_memory_gb
    for device in dict.fromkeys([job.device_type, "cpu"]):
        room = limit * 1e9 if limit else free_bytes(device)
        for dtype, size in (("float64", 8), ("float32", 4), (job.config.dtype, own)):
            if size >= own and footprint * size <= room:
                return device, dtype
    raise UserError(
        f"The reference needs about {footprint * own / 1e9:.1f} GB on one device, and {room / 1e9:.1f} GB are free. "
        "Check the layout with model.size=tiny or fewer layers, and measure this size with verify=false."
    )


def _in_dtype(job: Job, dtype: str) -> Job:
    """Only the first trial leaves files. A save in another dtype would not be on this one's loss curve."""
    task = job.config.task.model_copy(update={"save": False, "resume": None})
    config = job.config.model_copy(update={"dtype": dtype, "task": task, "tf32": False, "save_tensors": False})
    workload = dataclasses.replace(job.workload, batches=job.workload.batches[job.workload.steps_done :], steps_done=0)
    return dataclasses.replace(job, config=config, workload=workload)


def _twin(job: Job, dtype: str, *, seed: int | None = None, seq_len: int | None = None) -> Job:
    config = _in_dtype(job, dtype).config
    config.seed = config.seed if seed is None else seed
    depth = {"num_hidden_layers": config.parallel.stages} if config.parallel.stages > 4 else {}
    kernels = {key: value for key, value in config.model.config.items() if key == "attn_implementation"}
    changes = {"size": "tiny", "dimensions": job.model.config.to_dict(), "config": depth | kernels}
    config.model = config.model.model_copy(update=changes)
    config.parallel = config.parallel.model_copy(update={"stage_layers": None, "plan": None})
    config.task = config.task.model_copy(update={"seq_len": seq_len, "max_length": None, "max_new_tokens": 8})
    twin, skeleton = _unplanned_job(
        config, ModelSpec(config.model, config.seed), job.device_type, job.folder, job.scratch
    )
    twin.plan = backend_of(config).plan(config, skeleton, twin.workload.example)
    return twin


def _work(job: Job) -> str:
    """A digest of everything that decides what the plain model computes."""
    config, workload = job.config, job.workload
    ours_alone = {"accumulate", "activation_checkpointing", "save", "resume", "prompts", "batch_size", "seq_len"}
    files = sorted(job.model.folder(weights=True).iterdir()) if job.model.pretrained else []
    is_local = job.model.pretrained and Path(str(config.model.name_or_path)).expanduser().is_dir()
    facts = [
        [job.model.model_class.__name__, config.model.config],
        {
            key: value
            for key, value in job.model.config.to_dict().items()
            if key not in ("transformers_version", "_name_or_path")
        },
        [config.model.name_or_path, config.model.revision] if job.model.pretrained else None,
        [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if is_local and file.is_file()],
        config.task.model_dump(exclude=ours_alone),
        [config.dtype, config.tf32, config.seed, workload.new_tokens, workload.steps_done],
    ]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
    for batch in filter(None, [*workload.batches, workload.prompts]):
        for name, value in batch.items():
            digest.update(f"{name}{tuple(value.shape)}".encode() + value.numpy().tobytes())
    return digest.hexdigest()[:16]
