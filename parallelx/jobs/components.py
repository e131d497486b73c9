"""What every phase starts with."""

from collections.abc import Callable
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from parallelx.backends.base import Backend
from parallelx.config.schema import Config
from parallelx.errors import ConfigError, first_line
from parallelx.jobs.handoff import Trial
from parallelx.jobs.job import Job
from parallelx.tasks.base import Task
from parallelx.utils import memory, progress
from parallelx.utils.machine import usable_cores
from parallelx.utils.vector_math import settle_kernels
from parallelx.verdict.reference.matmuls import widen_slow_matmuls


def configure_torch(config: Config, threads: int) -> None:
    torch.set_num_threads(max(1, threads))
    settle_kernels()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
    if _lengths_vary(config):
        # torch prefers cuDNN's attention on recent GPUs, and that takes up to a second to plan each new shape:
        # https://github.com/modelscope/FunASR/issues/3704
        torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(config.seed)


def _lengths_vary(config: Config) -> bool:
    traits = config.task.traits
    has_growing_cache = traits.decodes and config.task.cache != "static"
    return has_growing_cache or traits.streams_data or config.data.name != "synthetic"


def open_for_checking(trial: Trial) -> Job:
    """Set this process up for work that is not timed. On a tiny model, threads would meet for longer than they work."""
    job: Job = trial.job.open()
    configure_torch(job.config, 1 if job.config.model.size == "tiny" else usable_cores() // trial.budget.on_host)
    if job.is_coarse:
        widen_slow_matmuls()
    if job.trains and not (trial.budget.is_streamed or trial.budget.rows_at_once or trial.budget.limit_bytes):
        memory.keep_freed_memory()
    torch.nn.modules.module.register_module_forward_hook(_report_module)
    return job


def _report_module(_module: torch.nn.Module, _inputs: Any, output: Any) -> None:
    """Count each module's forward as progress, and its backward too. One pass of a large reference takes minutes."""
    if progress.is_due() and isinstance(output, torch.Tensor):
        progress.report()
        if output.grad_fn:
            output.grad_fn.register_prehook(lambda _: progress.report())


def task_of(config: Config) -> Task:
    return _import("task._target_", str(config.task.target))(config)


def backend_of(config: Config) -> Backend:
    _import("backend._target_", config.backend.target)
    try:
        return instantiate(config.backend.model_dump(exclude={"name"}), _convert_="all")
    except InstantiationException as error:
        raise ConfigError([f"The backend cannot be built from its config: {error.__cause__}."]) from error


def patch_of(config: Config) -> Callable[[Any], object] | None:
    return _import("patch", config.patch) if config.patch else None


def _import(key: str, path: str) -> Any:
    try:
        found = get_object(path.replace(":", "."))
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        fix = "Give a dotted path that can be imported from the working folder or PYTHONPATH."
        raise ConfigError([f"{key}={path} cannot be imported ({cause}). {fix}"]) from error
    if not callable(found):
        raise ConfigError([f"{key}={path} is not a function or class. Add its name to the path."])
    return found
