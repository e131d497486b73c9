"""Turns a config into a job: its model, its task and its inputs."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from parallelx.config.schema import Config, HardwareConfig
from parallelx.data.added_tokens import fitted_to_added_tokens
from parallelx.data.classes import fitted_to_classes
from parallelx.data.inputs import Inputs
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.jobs.components import backend_of, configure_torch, patch_of, task_of
from parallelx.jobs.job import Job, Workload
from parallelx.jobs.padding import is_padding_free
from parallelx.jobs.quantisation import check_quantised_layers, check_quantised_settings
from parallelx.models import hub
from parallelx.models.kernels import Target
from parallelx.models.lora import as_base_and_adapter, described_base
from parallelx.models.overrides import check_dimensions
from parallelx.models.saved_adapter import fitted_to_adapter
from parallelx.models.spec import ModelSpec
from parallelx.planning.packing import refuse_unless_packable
from parallelx.planning.plan import Plan
from parallelx.planning.rates import find_fixed_rates
from parallelx.utils import gpu

_DEFAULT_TASKS = {"generate": "parallelx.tasks.generate.Generate", "forward": "parallelx.tasks.forward.Forward"}


def resolve_job(
    config: Config, folder: Path, scratch: Path, notes: list[str], *, download: bool = False
) -> tuple[Job, Any]:
    """The job, as yet without a plan, and its model on the meta device.

    The model is a preview in a dry run, and where its weights are not at hand, unless `download` is set.
    """
    configure_torch(config, 1)
    patch_of(config)
    device_type = _device_type(config, notes)
    given = config.model
    if given.revision and given.name_or_path and hub.as_path(given.name_or_path).is_dir():
        raise ConfigError([f"model.revision is for the hub, and {given.name_or_path} is a folder. Drop it."])
    config = as_base_and_adapter(config)
    if (config.has_adapter or config.task.traits.keeps_checkpoints) and not backend_of(config).can_resume:
        what = f"task={config.task.name}" if config.task.traits.keeps_checkpoints else "An adapter"
        raise Unsupported(f"{what} needs backend=torch, the only one that parallelx can save and resume it with.")
    spec = _available_model(config, notes)
    if given.dimensions:
        check_dimensions(spec.settings, spec.stored_config, pretrained=spec.pretrained)
    spec = fitted_to_added_tokens(fitted_to_adapter(spec), config.data, notes)
    if (settings := fitted_to_classes(spec, config.data, notes)) != spec.settings:
        spec = dataclasses.replace(spec, settings=settings)
    if spec.pretrained and not download and (config.dry_run or not hub.has_weights(spec.settings)):
        spec = dataclasses.replace(spec, preview=True)
    config = _resolved(config, spec)
    if spec.quantisation:
        check_quantised_settings(config, spec)
    job, meta_model = unplanned_job(config, spec, device_type, folder, scratch)
    if spec.is_4_bit:
        notes.append(check_quantised_layers(meta_model, spec))
    elif spec.adapter_folder and (trained_on := described_base(spec.adapter_folder).get("quantization")):
        notes.append(f"The adapter was trained with model.quantization={trained_on}, which this job does not set.")
    if config.saves_model:
        job.export.check_tokens()
        notes += job.export.notes()
    return job, meta_model


def _device_type(config: Config, notes: list[str]) -> str:
    if config.device == "cpu":
        return "cpu"
    if config.dry_run and config.device == "auto" and config.hardware != HardwareConfig():
        return config.hardware.device
    if kind := gpu.gpu_type():
        return kind
    if config.device == "cuda" and config.dry_run:
        return "cuda"
    why = gpu.why_unusable()
    if config.device == "cuda":
        absent = f"device=cuda, but torch {torch.__version__} finds no GPU. Set device=auto or device=cpu."
        raise ConfigError([why or absent])
    if why:
        notes.append(f"The job is on the CPU. {why}")
    return "cpu"


def spec_of(config: Config) -> ModelSpec:
    return ModelSpec(config.model, config.seed, adapter=config.adapter if config.has_adapter else None)


def _available_model(config: Config, notes: list[str]) -> ModelSpec:
    spec = spec_of(config)
    if spec.pretrained and (config.model.random_if_unavailable or (config.dry_run and config.model.dimensions)):
        try:
            spec.folder(weights=not config.dry_run)
        except UserError as error:
            trains = config.task.target is not None and task_of(config).trains
            if not config.dry_run and (trains or config.saves_model or config.adapter.path):
                why = "model.random_if_unavailable does not apply to a job that trains, saves or loads an adapter."
                raise UserError(f"{why} {error}") from error
            instead = "its sizes are the preset's" if config.dry_run else "the weights are random"
            notes.append(f"{config.model.name_or_path} cannot be downloaded, so {instead}.")
            return dataclasses.replace(spec, settings=config.model.model_copy(update={"weights": "random"}))
    return spec


def _resolved(config: Config, spec: ModelSpec) -> Config:
    task, can_generate = config.task, spec.model_class.can_generate()
    if task.target is None:
        # Generation would leave the sequence whole.
        divides_sequence = config.parallel.context > 1 or config.parallel.sequence
        name = "generate" if can_generate and not divides_sequence else "forward"
        task = task.model_copy(update={"name": name, "target": _DEFAULT_TASKS[name]})
    model = spec.settings.model_copy(update={"weights": "pretrained" if spec.pretrained else "random"})
    shuffles = task.traits.streams_data and config.data.has_source and config.data.shuffle is None
    data = config.data.model_copy(update={"shuffle": True} if shuffles else {})
    config = config.model_copy(update={"task": task, "model": model, "data": data})
    if task_of(config).generates and not can_generate:
        raise Unsupported(f"{spec.model_class.__name__} does not generate; choose task=forward or task=train.")
    if config.dtype in config.model.unsupported_dtypes:
        raise Unsupported(f"{config.model.name} cannot run in {config.dtype}, even unsplit; choose dtype=float32.")
    return config


def unplanned_job(config: Config, spec: ModelSpec, device_type: str, folder: Path, scratch: Path) -> tuple[Job, Any]:
    task = task_of(config)
    job = Job(config, spec, Workload(), Plan(), task.trains, device_type, folder, scratch)
    # Its kernels are the CPU's, as the planner runs there.
    job.model = spec.on(Target(trains=task.trains)) if spec.adapter else spec
    meta_model = job.model.meta_model(job.weight_dtype)
    if config.data.pack:
        refuse_unless_packable(meta_model)
    inputs = Inputs(spec, meta_model, config.data, config.task.prompts)
    workload = task.workload(inputs)
    workload.notes += inputs.notes()
    if not config.dry_run:
        find_fixed_rates(meta_model, workload.example, trains=task.trains)
    sizes = {name: parameter.numel() for name, parameter in meta_model.named_parameters()}
    frozen = {name for name, each in meta_model.named_parameters() if spec.adapter and not each.requires_grad}
    job = dataclasses.replace(job, workload=workload, sizes=sizes, frozen=frozen)
    job.is_padding_free = is_padding_free(job, meta_model, workload.notes)
    return job, meta_model
