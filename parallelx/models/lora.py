"""Puts peft's LoRA layers into a transformers model, which keeps its class and its own `forward`."""

import copy
import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.models.auto import modeling_auto

from parallelx.config.schema import AdapterConfig, Config, ModelConfig
from parallelx.config.validate import suggest
from parallelx.errors import ConfigError, Unsupported, UserError, first_line
from parallelx.models import hub
from parallelx.models.experts import ExpertStack
from parallelx.models.stored import damaged
from parallelx.models.structure import aliases, assign, has_parameters, output_dim, owner
from parallelx.utils.extras import import_extra

PEFT_PREFIX = "base_model.model."
# Beside an adapter: how to build the model that it belongs to, which peft's own file says only in part.
BASE_FILE = "base_model.json"
_BASE_KEYS = {"weights", "size", "architecture", "dimensions", "config", "revision"}
# The other ways to start an adapter change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")


def import_peft() -> Any:
    return import_extra("peft", "finetune", "An adapter")


def lora_config(adapter: AdapterConfig, model: Any, new: Collection[str]) -> Any:
    """peft's config. Heads, and the layers with `new` parameters that no checkpoint has, are trained whole."""
    peft = import_peft()
    if adapter.path:
        return _saved_config(adapter.path)
    kind, whole = type(model).__name__, []
    if not model.can_generate() and "LM" not in kind and model.base_model is not model:
        whole = [n for n, child in model.named_children() if child is not model.base_model and has_parameters(child)]
    for path in dict.fromkeys(name.rpartition(".")[0] for name in new):
        if path.partition(".")[0] not in whole and isinstance(model.get_submodule(path), nn.Linear | nn.LayerNorm):
            whole.append(path)
    targets = adapter.targets
    if targets == "all-linear" and any(map(ExpertStack.of, model.modules())):
        # peft would adapt the stacked experts too, by rebuilding them whole in every forward.
        layers = {name: each for name, each in model.named_modules() if each is not model.get_output_embeddings()}
        names = [name for name, each in layers.items() if output_dim(each) is not None]
        targets = "|".join(dict.fromkeys(re.sub(r"\d+", r"\\d+", re.escape(name)) for name in names))
    elif isinstance(targets, str) and targets.isidentifier():
        targets = [targets]
    task = "SEQ_CLS" if kind.endswith("ForSequenceClassification") else None
    if model.can_generate() and model.main_input_name == "input_ids":
        task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    alpha = int(adapter.alpha) if adapter.alpha == int(adapter.alpha) else adapter.alpha
    settings = {"r": adapter.r, "lora_alpha": alpha, "lora_dropout": float(adapter.dropout), "task_type": task}
    return peft.LoraConfig(target_modules=targets, modules_to_save=whole or None, **settings)


def with_lora(model: Any, config: Any) -> Any:
    """Add new layers in place."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _inside(import_peft().get_peft_model(model, copy.deepcopy(config)))
    except (ValueError, re.error) as error:
        raise ConfigError([f"peft cannot add the adapter ({first_line(error)}). Set adapter.targets."]) from error


def check_targets(adapter: AdapterConfig, model: Any) -> None:
    """Refuse a misspelt layer, which peft would pass over as long as another matches."""
    paths = [f".{name}" for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    for target in adapter.targets if isinstance(adapter.targets, list) and not adapter.path else ():
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            names = sorted({path.rpartition(".")[2] for path in paths if "norm" not in path.lower()})
            raise ConfigError([f"adapter.targets has {target}, which is no layer. {suggest(target, names)}"])


def check_mergeable(model: Any) -> None:
    """Refuse to merge into a weight that is tied to another layer's, which would change that one too."""
    for names in aliases(model).values():
        adapted = [name for name in names if ".base_layer." in name]
        if adapted and len({owner(model, name)[0] for name in names}) > 1:
            tied = " and ".join(map(base_name, names[:2]))
            raise ConfigError([f"{tied} are tied, so an adapter on them cannot be merged. Drop adapter.merge."])


def with_saved_lora(model: Any, folder: Path) -> Any:
    """Add the layers in `folder` in place, by peft's own loader."""
    return _inside(import_peft().PeftModel.from_pretrained(model, folder, is_trainable=True, torch_device="cpu"))


def widen_trained(model: Any) -> None:
    """Keep what is trained in float32, while the frozen weights stay in 16 bits."""
    for name, names in aliases(model).items():
        if (parameter := model.get_parameter(name)).requires_grad and parameter.dtype.itemsize == 2:
            assign(model, names, parameter.detach().to(torch.float32))


def name_base(model: Any, settings: ModelConfig) -> None:
    """Have the saved adapter name its base as the user did, and not by its place in a cache."""
    config, folder = model.peft_config["default"], hub.as_path(settings.name_or_path or "")
    is_local = bool(settings.name_or_path) and folder.is_dir()
    config.base_model_name_or_path = str(folder.absolute()) if is_local else settings.name_or_path
    config.revision = settings.revision
    config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}


def base_name(name: str) -> str:
    """The name that a tensor had before peft wrapped its layer."""
    for part in (".base_layer.", ".original_module.", ".modules_to_save.default."):
        name = name.replace(part, ".")
    return name


def stored_name(name: str, adapter: str = "default") -> str:
    """PEFT drops the adapter's name when it saves, and calls a learned prompt by a name of its own."""
    if name == f"prompt_encoder.{adapter}.embedding.weight":
        return "prompt_embeddings"
    name = f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")[:-1]
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def describe_base(folder: Path, settings: ModelConfig, seed: int) -> None:
    described = {"format": 1, "model": settings.model_dump(mode="json", include=_BASE_KEYS), "seed": seed}
    (folder / BASE_FILE).write_text(json.dumps(described, indent=2) + "\n")


def as_base_and_adapter(config: Config) -> Config:
    """If the config's model is an adapter's folder, the same job on that adapter's base with the adapter."""
    model = config.model
    if not (model.name_or_path and model.weights == "pretrained" and hub.is_adapter(model)):
        return config
    if config.adapter.path or config.adapter.model_dump(exclude_defaults=True).keys() - {"name", "merge"}:
        raise ConfigError([f"{model.name_or_path} is an adapter already. Drop the keys of `adapter`, or merge it."])
    folder = hub.adapter_folder(model.name_or_path, model.revision)
    saved = _saved_config(str(folder))
    base: dict[str, Any] = {"revision": saved.revision} | described_base(folder)
    seed = base.pop("seed", None)
    if base.get("weights") == "random" and seed != config.seed:
        raise ConfigError([f"The adapter's base has random weights. Set seed={seed} to draw them."])
    if seed is None and not saved.base_model_name_or_path:
        raise UserError(f"{folder} does not name its base model. Give that as the model, and this as adapter.path.")
    base["name_or_path"] = saved.base_model_name_or_path
    base["architecture"] = model.architecture or base.get("architecture") or _class_for(saved, model, base)
    base["config"] = base.get("config", {}) | model.config
    adapter = config.adapter.model_copy(update={"name": "lora", "path": str(folder)})
    return config.model_copy(update={"model": model.model_copy(update=base), "adapter": adapter})


def described_base(folder: Path) -> dict[str, Any]:
    """The model's settings and the "seed" that `describe_base` wrote. An adapter from elsewhere has none.

    The file may come from the hub, so other keys are left out: only the user can set `trust_remote_code`.
    """
    if not (path := folder / BASE_FILE).exists():
        return {}
    try:
        described = json.loads(path.read_bytes())
        settings = ModelConfig(**{key: value for key, value in described["model"].items() if key in _BASE_KEYS})
        return settings.model_dump(exclude_unset=True) | {"seed": described["seed"]}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(path, error) from error


def _class_for(saved: Any, model: ModelConfig, base: dict[str, Any]) -> str | None:
    if saved.task_type != "SEQ_CLS":
        return (saved.auto_mapping or {}).get("base_model_class")
    folder = hub.local_folder(model.model_copy(update=base), weights=False)
    kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
    return modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(kind)


def _saved_config(path: str) -> Any:
    peft, folder = import_peft(), hub.adapter_folder(path)
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{folder / hub.ADAPTER_CONFIG} cannot be read ({first_line(error)}). Save it again."
        ) from error
    if config.peft_type != "LORA" or config.init_lora_weights not in _PLAIN_STARTS:
        kind = config.init_lora_weights if config.peft_type == "LORA" else config.peft_type.value
        raise Unsupported(f"{path} is a {kind} adapter, and jobs take only LoRA; use parallelx.parallelize.")
    config.inference_mode = False
    return config


def _inside(peft_model: Any) -> Any:
    """The transformers model, marked as one that carries its adapter itself."""
    model = peft_model.get_base_model()
    model._hf_peft_config_loaded = True
    return model.eval()
