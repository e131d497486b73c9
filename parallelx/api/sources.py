"""What `parallelize` is given, as a model to split and a source of its weights that every rank agrees on."""

import contextlib
import copy
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import get_state_dict_dtype, load_state_dict

from parallelx.api.guards.agreement import copy_from_first_rank
from parallelx.api.meta_models import MetaModelWeights
from parallelx.checkpoint.background import finish_pending
from parallelx.checkpoint.files import MODEL, TRAINING, folder_checksum
from parallelx.checkpoint.reader import refuse_damaged_together
from parallelx.checkpoint.replacing import unreplaced
from parallelx.checkpoint.shards import ShardedTensors
from parallelx.config.schema import ModelConfig
from parallelx.errors import UserError, first_line
from parallelx.models.contents import Contents
from parallelx.models.hub import PICKLES, as_path, has_safetensors
from parallelx.models.initial import InitialWeights
from parallelx.models.meta import build_meta_model
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, stored_buffers, transformers_model
from parallelx.models.weights import HeldWeights, PretrainedWeights, WeightSource
from parallelx.parallel.comm.together import reading_together
from parallelx.parallel.mesh import Mesh

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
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


def _settings(name: str | os.PathLike, options: dict[str, Any], **more: Any) -> ModelConfig:
    name = os.path.abspath(name) if isinstance(name, os.PathLike) else name
    return ModelConfig(name_or_path=name, **{key: options[key] for key in _READING if key in options}, **more)


def _pretrained(settings: ModelConfig, seed: int, config: PreTrainedConfig, model_class: Any) -> ModelSpec:
    """The spec of a checkpoint that is read into `model_class`. What the checkpoint lacks is drawn from `seed`."""
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{settings.name_or_path} is quantised, and cannot be read in shards. Use its unquantised weights."
        )
    spec = ModelSpec(settings, seed)
    # Shards are saved under the model's own names, and a tied tensor once, so there are no keys to match.
    shards = _shards_in(spec.folder())
    contents = Contents({name: name for name in ShardedTensors(shards).shapes}) if shards else None
    return spec.with_model(config, model_class, contents)


def _weights_in(spec: ModelSpec, meta_model: Any, scratch: Path) -> WeightSource:
    """The checkpoint's weights for a model from `spec.meta_model`. Like `from_pretrained`, it warns of any gaps."""
    name, parameters = spec.settings.name_or_path, aliases(meta_model)
    if shards := _shards_in(spec.folder()):
        stored = ShardedTensors(shards)
        if odd := sorted(stored.shapes.keys() ^ {*parameters, *stored_buffers(meta_model)}):
            raise UserError(f"{name} has the shards of another model: only one of the two has {odd[0]}.")
        return stored
    weights = PretrainedWeights(spec, meta_model, scratch)
    if len(weights.missing) == len(parameters):
        raise UserError(f"{name} has none of the weights of {type(meta_model).__name__}. Check the model's class.")
    if weights.missing:
        warnings.warn(
            f"{name} lacks {', '.join(weights.missing)}, which are randomly initialised. Train them.", stacklevel=2
        )
    return weights


def _shards_in(folder: Path) -> Path | None:
    """The folder of the model's shards, if it has no plain weights. Shards beside those are an adapter's."""
    shards = folder / TRAINING / MODEL
    return shards if shards.is_dir() and not has_safetensors(folder) else None


def _config_and_class(spec: ModelSpec, wanted: Any) -> tuple[PreTrainedConfig, type[PreTrainedModel]]:
    """The config and the class to build, given the user's `model_class` as `wanted`.

    A class may take only a part of the checkpoint's config, as a language model does of a vision-language model's.
    """
    config = spec.config
    if wanted is None:
        return config, spec.model_class
    if PreTrainedModel in getattr(wanted, "__mro__", ()):
        if wanted.config_class and not isinstance(config, wanted.config_class):
            config = wanted.config_class.from_pretrained(spec.folder(), **spec.settings.config)
    elif hasattr(wanted, "from_config"):
        auto, trust = wanted, spec.settings.trust_remote_code
        try:
            built = build_meta_model(
                lambda: auto.from_config(copy.deepcopy(config), trust_remote_code=trust), torch.float32, 0
            )
        except ValueError as error:
            raise UserError(f"{auto.__name__} has no class for this checkpoint ({first_line(error)}).") from error
        wanted = type(built)
        if type(built.config) is not type(config):
            config = config.get_text_config()
    else:
        raise UserError(f"model_class={wanted!r} is not a transformers class. Pass one, such as AutoModelForCausalLM.")
    if quantization := getattr(spec.config, "quantization_config", None):
        config.quantization_config = quantization
    return config, wanted


def _dtype(spec: ModelSpec, dtype: Any) -> torch.dtype:
    """The dtype that `from_pretrained` would take: "auto" is the config's, or else that of the first weight."""
    if dtype == "auto" and not (dtype := spec.config.dtype):
        folder = spec.folder(weights=True)
        first = next(path for pattern in ("model*.safetensors", *PICKLES) for path in sorted(folder.glob(pattern)))
        return get_state_dict_dtype(load_state_dict(str(first), map_location="meta"))
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UserError(f"dtype={dtype!r} is not allowed. Choose 'auto', or one such as torch.bfloat16.")
    return found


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
def opened(model: Any, options: dict[str, Any], mesh: Mesh) -> Iterator[tuple[Any, WeightSource]]:
    """Yields the model to split, whose weights may be on the meta device, and where they are read from."""
    world, is_built = mesh.world, isinstance(model, nn.Module)
    if len({repr(each) for each in world.gather_objects(_on_meta(model) if is_built else None)}) > 1:
        raise UserError(
            "Only some ranks have the model's weights. Pass a hub id, a folder or a meta model on every rank."
        )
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
            spec, model, weights = open_source(model, options, seed, scratch)
        refuse_damaged_together(source, world, has_optimizer=False)
        if len(set(world.gather_objects(spec.pretrained and folder_checksum(spec.folder())))) > 1:
            raise UserError(
                f"The ranks see different weights in {spec.settings.name_or_path}. Give every rank the same files."
            )
        if is_built:
            copy_from_first_rank(model, mesh)
        yield model, weights


def _open_checkpoint(
    name: Any, options: dict[str, Any], seed: int, scratch: Path
) -> tuple[ModelSpec, Any, WeightSource]:
    """Build a checkpoint's model on the meta device. Other `options` than ours go into its config."""
    ours = ("model_class", "dtype", *_READING, *_IMPLEMENTATIONS)
    overridden = _settings(name, options, config={key: value for key, value in options.items() if key not in ours})
    config, model_class = _config_and_class(ModelSpec(overridden), options.get("model_class"))
    for key in options.keys() & _IMPLEMENTATIONS:
        setattr(config, f"_{key}", options[key])
    config.name_or_path = os.fspath(name)
    spec = _pretrained(_settings(name, options), seed, config, model_class)
    if (spec.folder() / "adapter_config.json").exists():
        raise UserError(
            f"{name} has an adapter, which would be left out. Wrap a meta model with PEFT, pass that, and call "
            "load_checkpoint."
        )
    model = spec.meta_model(_dtype(spec, options.get("dtype") or "auto"))
    return spec, model, _weights_in(spec, model, scratch)


def _open_meta(model: Any, options: dict[str, Any], seed: int, scratch: Path) -> tuple[ModelSpec, Any, WeightSource]:
    inner, name = transformers_model(model), _weights_name(model, options)
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise UserError("accelerate has offloaded some of the model's weights. Pass its hub id or folder instead.")
    if options.get("weights") is None and name != RANDOM:
        # Nothing on a meta model tells from_config from from_pretrained, or which revision was asked for.
        raise UserError(
            f"The meta model has the config of {name}, but it is unclear whether to load that model's weights. Pass "
            f"weights={name!r} or weights='random'."
        )
    if name == RANDOM:
        spec = ModelSpec(ModelConfig(weights="random"), seed).with_model(inner.config, type(inner))
    else:
        spec = _pretrained(_settings(name, options), seed, inner.config, type(inner))
    try:
        fresh = spec.meta_model(inner.dtype)
    except TypeError as error:
        raise UserError(
            f"{type(inner).__name__} cannot be built from its config alone ({first_line(error)}). Build it on the CPU."
        ) from error
    if name == RANDOM:
        return spec, model, MetaModelWeights(model, fresh, InitialWeights(spec))
    # Take the checkpoint's generation settings, unless the script has chosen some.
    if inner.can_generate() and inner.generation_config == GenerationConfig.from_model_config(inner.config):
        inner.generation_config = fresh.generation_config
    return spec, model, MetaModelWeights(model, fresh, _weights_in(spec, fresh, scratch))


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
