"""Checks a saved folder the way its user would open it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from parallelx.checkpoint.files import MODEL, OPTIMIZER, read_training_state
from parallelx.checkpoint.shards import open_tensors
from parallelx.errors import first_line
from parallelx.jobs.job import Job
from parallelx.models import lora
from parallelx.models.hub import ADAPTER_WEIGHTS
from parallelx.models.weights import weights_of
from parallelx.models.whole import whole_model
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verify.observation import Observation

# Saving or loading sets these, and they say nothing of what the model computes.
_BOOKKEEPING = {"dtype", "architectures", "_name_or_path", "transformers_version", "_from_model_config", "model_type"}


def check_saved(job: Job, weights: Observation, buffers: Observation, stale: list[str]) -> Check:
    """Plain `from_pretrained` must find the job's config, and bit for bit those `weights` and `buffers`.

    `stale` are the files that the save left as they were.
    """
    folder = job.saved_folder
    if stale:
        return Check("saved model", False, None, None, stale[0], "this file is an earlier save's")
    if job.model.adapter:
        return _check_saved_adapter(job, weights)
    try:
        with progress.loading():
            model, info = job.model.model_class.from_pretrained(
                folder, dtype=job.weight_dtype, output_loading_info=True, use_kernels=False
            )
    except Exception as error:
        return Check("saved model", False, None, None, folder.name, f"transformers cannot load it: {first_line(error)}")
    for kind in ("missing", "unexpected"):
        if names := sorted(info[f"{kind}_keys"]):
            return Check("saved model", False, None, None, names[0], f"{len(names)} {kind} tensors")
    if changed := next(_changed_settings(job, folder, model), None):
        return Check("saved model", False, None, None, *changed)
    loaded, sources = model.state_dict(), {"weight": weights, "buffer": buffers}
    wanted = {name: kind for kind, source in sources.items() for name in source.names(kind)}
    wrong = [
        name
        for name, kind in wanted.items()
        if name not in loaded or not _same_bits(loaded[name], sources[kind][f"{kind}.{name}"])
    ]
    # A parameter too many is a tie that has come apart.
    wrong += [name for name, _ in model.named_parameters() if name not in wanted]
    return _tensors_check(wrong, len(wanted))


def _check_saved_adapter(job: Job, weights: Observation) -> Check:
    """peft's own loader must give the trained weights, and the frozen ones that the job began with."""
    folder, original = job.saved_folder, job.model.meta_model(job.weight_dtype)
    try:
        model = lora.with_saved_lora(_saved_base(job), folder)
    except Exception as error:
        return Check("saved model", False, None, None, folder.name, f"peft cannot load it: {first_line(error)}")
    if changed := next(_changed_settings(job, folder / lora.BASE_CONFIG_FOLDER, model), None):
        return Check("saved model", False, None, None, *changed)
    loaded = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    wanted = [name for name in weights.names("weight") if name not in job.frozen]
    wrong = [name for name in wanted if name not in loaded or not _same_bits(loaded[name], weights[f"weight.{name}"])]
    wrong += sorted(loaded.keys() - set(wanted))
    frozen = [name for name in lora.used_parameters(original) if name in job.frozen]
    began_with = weights_of(job.model, original, job.scratch)
    for name in frozen:
        dtype = original.get_parameter(name).dtype
        if not torch.equal(model.get_parameter(name).to(dtype), began_with.read(name).to(dtype)):
            wrong.append(name)
        progress.report()
    return _tensors_check(wrong, len(wanted) + len(frozen))


def _saved_base(job: Job) -> Any:
    """The adapter's base, with the saved config and generation settings, as docs/saved-models.md shows."""
    spec, folder = job.model, job.saved_folder
    config = type(spec.config).from_pretrained(folder, subfolder=lora.BASE_CONFIG_FOLDER)
    base = spec.base.with_model(config, spec.model_class)
    # What the checkpoint lacks stays as transformers draws it, as it does for the user.
    model = base.from_pretrained(job.trained_dtype)[0] if spec.pretrained else whole_model(base, job.trained_dtype)
    if model.can_generate():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _tensors_check(wrong: list[str], total: int) -> Check:
    detail = f"{len(wrong)} of {total} tensors differ" if wrong else f"{total} tensors, bit for bit"
    return Check("saved model", not wrong, len(wrong), 0, next(iter(wrong), None), detail)


def check_restored(source: Path, again: Path) -> Check:
    """Compare a checkpoint, bit for bit, with what the ranks saved `again` after loading it.

    In 16 bits, the loss curve is too noisy to show a bad restore.
    """
    counters, copied = (read_training_state(folder, "counters")["counters"] for folder in (source, again))
    wrong = [f"step.{name}" for name in counters if counters[name] != copied.get(name)]
    for part in (MODEL, ADAPTER_WEIGHTS, OPTIMIZER):
        stored, copy = (open_tensors(folder, part) for folder in (source, again))
        wrong += [key for key in stored.shapes if key not in copy or not _same_bits(copy.read(key), stored.read(key))]
    return Check("restored state", not wrong, len(wrong), 0, next(iter(wrong), None))


def _changed_settings(job: Job, folder: Path, saved: Any) -> Iterator[tuple[str, str]]:
    """Each setting that the save has changed, and how. A head count can change while every tensor keeps its shape."""
    original = job.model.meta_model()
    if original.can_generate():
        original.generation_config = job.export.generation_config
    # Loading by class puts that class's type in place of the one that AutoModel would read.
    kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
    yield from _differences("config.model_type", kind, original.config.model_type)
    for part in ["config", *["generation_config"] * original.can_generate()]:
        # By way of JSON, as the saved one has come, where tuples become lists and keys text.
        found, expected = (
            json.loads(json.dumps(getattr(each, part).to_dict(), default=str)) for each in (saved, original)
        )
        yield from _differences(part, found, expected)


def _differences(name: str, found: Any, expected: Any) -> Iterator[tuple[str, str]]:
    if isinstance(found, dict) and isinstance(expected, dict):
        for key in expected:
            if key not in _BOOKKEEPING:
                yield from _differences(f"{name}.{key}", found.get(key), expected[key])
    elif found != expected:
        yield name, f"it is {found!r}, where the model's is {expected!r}"


def _same_bits(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return torch.equal(actual.contiguous().view(-1).view(torch.uint8), expected.view(-1).view(torch.uint8))
