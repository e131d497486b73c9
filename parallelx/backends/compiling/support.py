"""Which jobs can be compiled, known before any weights load."""

import os
import shutil

import torch

from parallelx.config.schema import Config, Layout
from parallelx.errors import ConfigError, Unsupported
from parallelx.jobs.job import Job


def can_compile_whole(layout: Layout) -> bool:
    """Whether the forward can be one graph. Pipelines and FSDP run untraceable code between blocks."""
    return layout.pipeline == 1 and layout.zero < 2


def check_compilable(job: Job, *, runs_model: bool) -> None:
    config, settings = job.config, job.config.compile
    if settings.closeness and not (runs_model and job.workload.batches):
        raise Unsupported("compile.closeness compares the outputs for a batch; choose task=forward or task=train.")
    if settings.name == "none":
        return
    if config.parallel.context > 1 or config.parallel.expert > 1 or config.parallel.sequence:
        raise Unsupported(f"The collectives of {config.parallel.name} cannot be compiled yet; set compile=none.")
    if not runs_model:
        raise Unsupported(f"task={config.task.name} never runs the model, so it cannot be compiled; set compile=none.")
    if not job.workload.batches and job.workload.new_tokens == 1:
        raise Unsupported("Generation is compiled from the second new token on; raise task.max_new_tokens.")
    if settings.name == "cudagraphs" and job.workload.prompts is not None and config.task.cache != "static":
        raise Unsupported("A CUDA graph has fixed sizes, and a dynamic cache grows each token; set task.cache=static.")
    if settings.name == "cudagraphs" and job.device_type != "cuda":
        raise Unsupported("compile=cudagraphs needs a CUDA device; choose compile=inductor.")
    if (settings.name == "cudagraphs" or settings.whole) and not can_compile_whole(config.parallel):
        key = "compile.whole=true" if settings.whole else "compile=cudagraphs"
        raise Unsupported(
            f"{key} needs the whole forward in one graph, which {config.parallel.name} divides; "
            "compile=inductor compiles it block by block."
        )
    if settings.mode and settings.mode not in (modes := list(torch._inductor.list_mode_options())):
        raise ConfigError([f"compile.mode={settings.mode} is not a mode of inductor. Choose from: {', '.join(modes)}."])
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    if settings.name == "inductor" and job.device_type == "cpu" and not any(map(shutil.which, compilers)):
        raise Unsupported("On CPU, compile=inductor needs a C++ compiler; install g++, or name another in CXX.")


def modules_to_preload(config: Config) -> list[str]:
    """What the fork server imports for a compiled job. None of these starts a thread or a process."""
    names = ["_functorch.aot_autograd", "_inductor.codegen.cpp", "_inductor.compile_fx", "_inductor.lowering"]
    return [] if config.compile.name == "none" else [f"torch.{name}" for name in names]
