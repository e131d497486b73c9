"""A hub id or a folder in a user's script: the model that `from_pretrained` would build, and where its weights are."""

import copy
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import get_state_dict_dtype, load_state_dict

from parallelx.checkpoint.files import MODEL, TRAINING
from parallelx.checkpoint.shards import ShardedTensors
from parallelx.config.schema import ModelConfig
from parallelx.errors import UserError, first_line
from parallelx.models.contents import Contents
from parallelx.models.hub import PICKLES, has_safetensors
from parallelx.models.meta import build_meta_model
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, stored_buffers
from parallelx.models.weights import PretrainedWeights, Weights

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


@dataclass(frozen=True)
class Checkpoint:
    """A hub id or a folder, and how it may be read."""

    name: str | os.PathLike
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    # What every parameter that the checkpoint lacks is drawn from.
    seed: int = field(default=0, kw_only=True)

    def build(self, model_class: Any, dtype: torch.dtype | str, options: dict[str, Any]) -> tuple[ModelSpec, Any]:
        """The model on the meta device. `options` are those that `from_pretrained` would put in its config."""
        overrides = {key: value for key, value in options.items() if key not in _IMPLEMENTATIONS}
        config, model_class = _config_and_class(ModelSpec(self._settings(config=overrides)), model_class)
        for key in options.keys() - overrides.keys():
            setattr(config, f"_{key}", options[key])
        config.name_or_path = os.fspath(self.name)
        spec = self.spec(config, model_class)
        if (spec.folder() / "adapter_config.json").exists():
            raise UserError(
                f"{self.name} has an adapter, which would be left out. Put PEFT around a meta model, pass that, and "
                "call load_checkpoint."
            )
        return spec, spec.meta_model(_stored_dtype(spec) if dtype == "auto" else _named_dtype(dtype))

    def spec(self, config: PreTrainedConfig, model_class: type[PreTrainedModel]) -> ModelSpec:
        if getattr(config, "quantization_config", None):
            raise UserError(f"{self.name} is quantised, and cannot be read in shares. Use its unquantised weights.")
        spec = ModelSpec(self._settings(), self.seed)
        # Shards are saved under the model's own names, and a tied tensor once, so there are no keys to match.
        shards = _shards_in(spec.folder())
        contents = Contents({name: name for name in ShardedTensors(shards).shapes}) if shards else None
        return spec.with_model(config, model_class, contents)

    def _settings(self, **more: Any) -> ModelConfig:
        name = os.path.abspath(self.name) if isinstance(self.name, os.PathLike) else self.name
        trust: dict[str, Any] = {"trust_remote_code": self.trust_remote_code, "allow_pickle": self.allow_pickle}
        return ModelConfig(name_or_path=name, revision=self.revision, **trust, **more)


def weights_in(spec: ModelSpec, meta_model: Any, scratch: Path) -> Weights:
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
        warnings.warn(f"{name} lacks {', '.join(weights.missing)}, which start at random. Train them.", stacklevel=2)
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
        raise UserError(f"model_class={wanted!r} is no class of transformers. Pass one, such as AutoModelForCausalLM.")
    if quantization := getattr(spec.config, "quantization_config", None):
        config.quantization_config = quantization
    return config, wanted


def _stored_dtype(spec: ModelSpec) -> torch.dtype:
    """What `dtype="auto"` means: the config's, or else that of the first weight."""
    if spec.config.dtype:
        return _named_dtype(spec.config.dtype)
    folder = spec.folder(weights=True)
    first = next(path for pattern in ("model*.safetensors", *PICKLES) for path in sorted(folder.glob(pattern)))
    return get_state_dict_dtype(load_state_dict(str(first), map_location="meta"))


def _named_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UserError(f"dtype={dtype!r} is not allowed. Choose 'auto', or one such as torch.bfloat16.")
    return found
