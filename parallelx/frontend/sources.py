"""What `parallelize` is given, as a model to split and a source of its weights that every rank agrees on."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.checkpoint.background import finish_pending
from parallelx.checkpoint.damage import refuse_damaged_together
from parallelx.checkpoint.files import folder_checksum
from parallelx.checkpoint.replacing import unreplaced
from parallelx.config.schema import ModelConfig
from parallelx.errors import UserError, first_line
from parallelx.frontend.agreement import copy_from_first_rank
from parallelx.frontend.meta_models import MetaModelWeights, follow_generation_config
from parallelx.frontend.pretrained import Checkpoint, weights_in
from parallelx.models.hub import as_path
from parallelx.models.initial import InitialWeights
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import transformers_model
from parallelx.models.weights import HeldWeights, Weights
from parallelx.parallel.comm.together import reading_together
from parallelx.parallel.mesh import Mesh

RANDOM = "random"
_READING = ("revision", "trust_remote_code", "allow_pickle")
# The loading code names a job's config keys. These are a script's words for them, to be replaced in this order.
_WORDS = {
    ", or set model.weights=random": "",
    "Set model.weights=random, or, if": "If",
    "them, model.allow_pickle=true": "them, pass allow_pickle=True",
    "set model.trust_remote_code=true": "pass trust_remote_code=True",
    "Set model.name_or_path to": "Pass",
    "Point model.name_or_path at": "Pass",
    "Set model.architecture to": "Pass as model_class",
    "model.architecture": "model_class",
    "the model.config overrides": "the settings",
    "model.config.": "",
}


def check_options(model: Any, options: dict[str, Any]) -> None:
    """Refuse a loading option that would have no effect on `model`."""
    if not isinstance(model, nn.Module | str | os.PathLike):
        raise UserError(f"parallelize takes a model, a hub id or a folder, not a {type(model).__name__}.")
    if isinstance(model, nn.Module) and not hasattr(getattr(model, "config", None), "get_text_config"):
        raise UserError(f"parallelize takes a transformers or PEFT model, and {type(model).__name__} is neither.")
    if not isinstance(model, nn.Module):
        allowed, kind = options.keys() - {"weights"}, "a hub id or a folder"
    elif not _on_meta(model):
        allowed, kind = set(), "a model that has its weights"
    elif _weights_name(model, options) == RANDOM:
        allowed, kind = {"weights"}, "a meta model with random weights"
    else:
        allowed, kind = {"weights", *_READING}, "a meta model, which is built already"
    if unused := sorted(options.keys() - allowed):
        raise UserError(f"parallelize takes no argument {unused[0]} for {kind}.")


@contextlib.contextmanager
def opened(model: Any, options: dict[str, Any], mesh: Mesh) -> Iterator[tuple[Any, Weights]]:
    """Yields the model to split, whose weights may be on the meta device, and where they are read from."""
    world, is_built = mesh.world, isinstance(model, nn.Module)
    if len({repr(each) for each in world.gather_objects(_on_meta(model) if is_built else None)}) > 1:
        raise UserError("Only some ranks have the model's weights. Pass all a hub id, a folder or a meta model.")
    if is_built and not _on_meta(model):
        copy_from_first_rank(model, mesh)
        yield model, HeldWeights(model)
        return
    finish_pending(world)
    source = as_path(str(_weights_name(model, options) if is_built else model))
    # Rank 0's draws count for all.
    seed, name = world.gather_objects((int(torch.randint(2**31, ())), f"parallelx-{secrets.token_hex(8)}"))[0]
    # The ranks of one machine share it, for what only transformers' own loader can read.
    scratch = Path(tempfile.gettempdir(), name)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        cleanup.enter_context(unreplaced(source, world))
        with reading_together(world), _in_a_scripts_words():
            open_source = _open_meta if is_built else _open_checkpoint
            spec, model, weights = open_source(model, dict(options), seed, scratch)
        refuse_damaged_together(source, world, has_optimizer=False)
        if len(set(world.gather_objects(spec.pretrained and folder_checksum(spec.folder())))) > 1:
            raise UserError(f"The ranks see different weights in {spec.settings.name_or_path}. Give all the same.")
        if is_built:
            copy_from_first_rank(model, mesh)
        yield model, weights


def _open_checkpoint(name: Any, options: dict[str, Any], seed: int, scratch: Path) -> tuple[ModelSpec, Any, Weights]:
    checkpoint = Checkpoint(name, **{key: options.pop(key) for key in _READING if key in options}, seed=seed)
    spec, model = checkpoint.build(options.pop("model_class", None), options.pop("dtype", None) or "auto", options)
    return spec, model, weights_in(spec, model, scratch)


def _open_meta(model: Any, options: dict[str, Any], seed: int, scratch: Path) -> tuple[ModelSpec, Any, Weights]:
    inner, name = transformers_model(model), _weights_name(model, options)
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise UserError("accelerate has offloaded some of the model's weights. Pass its hub id or folder instead.")
    if options.pop("weights", None) is None and name != RANDOM:
        # Nothing on a meta model tells from_config from from_pretrained, or which revision was asked for.
        raise UserError(
            f"The meta model has the config of {name}, and may or may not be meant to have its weights. Pass "
            f"weights={name!r} or weights='random'."
        )
    if name == RANDOM:
        spec = ModelSpec(ModelConfig(weights="random"), seed).with_model(inner.config, type(inner))
    else:
        spec = Checkpoint(name, **options, seed=seed).spec(inner.config, type(inner))
    try:
        fresh = spec.meta_model(inner.dtype)
    except TypeError as error:
        raise UserError(
            f"{type(inner).__name__} cannot be built from its config alone ({first_line(error)}). Build it on the CPU."
        ) from error
    if name == RANDOM:
        return spec, model, MetaModelWeights(model, fresh, InitialWeights(spec))
    follow_generation_config(inner, fresh)
    return spec, model, MetaModelWeights(model, fresh, weights_in(spec, fresh, scratch))


def _weights_name(model: Any, options: dict[str, Any]) -> Any:
    return options.get("weights") or transformers_model(model).config.name_or_path or RANDOM


def _on_meta(model: nn.Module) -> list[str]:
    return [name for name, each in [*model.named_parameters(), *model.named_buffers()] if each.is_meta]


@contextlib.contextmanager
def _in_a_scripts_words() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error)
        for key, words in _WORDS.items():
            message = message.replace(key, words)
        raise UserError(message) from error.__cause__
