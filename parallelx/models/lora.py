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
from parallelx.errors import ConfigError, Unsupported, UserError, first_line, import_extra
from parallelx.models import hub
from parallelx.models.stored import damaged
from parallelx.models.structure import ExpertStack, aliases, ancestors, assign, has_parameters, output_dim, owner
from parallelx.models.weightless import fill_meta_buffers

PEFT_PREFIX = "base_model.model."
# Beside an adapter: how to build the model that it belongs to, which peft's own file says only in part.
BASE_FILE = "base_model.json"
# Beside it too: the transformers config that the base had in training. At the top, loaders would look for weights.
BASE_CONFIG_FOLDER = "base"
_BASE_KEYS = {"weights", "size", "architecture", "dimensions", "config", "revision", "quantization"}
# The other ways to start an adapter change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
# The keys of peft's config that need nothing but its layers. Others need its wrapper's `forward` or a loss of their
# own, or rebuild the base model.
_FOLLOWED_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "init_lora_weights", "eva_config", "fan_in_fan_out"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "lora_dropout", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
# For each of peft's task types, the classes that its Auto class loads, by model type.
TASK_CLASSES = {
    "CAUSAL_LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "FEATURE_EXTRACTION": modeling_auto.MODEL_MAPPING_NAMES,
}


def import_peft() -> Any:
    return import_extra("peft", "finetune", "An adapter")


def lora_config(adapter: AdapterConfig, model: Any, new: Collection[str], *, embeddings: bool = False) -> Any:
    """peft's config. Heads, and the layers with `new` parameters that no checkpoint has, are trained whole.

    With `embeddings`, so are the input and output embeddings, which stay tied if they are.
    """
    peft = import_peft()
    if adapter.path:
        config = saved_config(adapter.path)
        if config.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and not model.can_generate():
            config.task_type = None
        return config
    kind, whole = type(model).__name__, []
    if not model.can_generate() and "LM" not in kind and model.base_model is not model:
        whole = [n for n, child in model.named_children() if child is not model.base_model and has_parameters(child)]
    for path in dict.fromkeys(name.rpartition(".")[0] for name in new):
        if path.partition(".")[0] not in whole and isinstance(model.get_submodule(path), nn.Linear | nn.LayerNorm):
            whole.append(path)
    chosen = list(adapter.modules_to_save or [])
    by_token = _embedding_layers(model) if embeddings else {}
    chosen += [path for path in by_token if not _is_inside(path, chosen)]
    _refuse_unused_targets(adapter, model, chosen)
    whole += [name for name in chosen if name not in whole]
    stays_tied = len({id(layer.weight) for layer in by_token.values()}) < len(by_token)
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
    settings |= {"use_dora": adapter.use_dora, "use_rslora": adapter.use_rslora, "ensure_weight_tying": stays_tied}
    return peft.LoraConfig(target_modules=targets, modules_to_save=whole or None, **settings)


def _embedding_layers(model: Any) -> dict[str, Any]:
    """The input and output embeddings, and any other layer that shares their weights."""
    weights = {id(layer.weight) for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer}
    layers = {path: layer for path, layer in model.named_modules() if id(getattr(layer, "weight", None)) in weights}
    if sum(isinstance(layer, nn.Embedding) for layer in layers.values()) > 1:
        raise Unsupported(
            f"peft cannot train the embeddings that {type(model).__name__} has in several layers, so data.add_tokens "
            "needs adapter=none."
        )
    return layers


def _refuse_unused_targets(adapter: AdapterConfig, model: Any, whole: list[str]) -> None:
    """peft puts no LoRA on a layer that trains whole."""
    for target in adapter.targets if isinstance(adapter.targets, list) else []:
        paths = [path for path, _ in model.named_modules() if _is_named(path, target)]
        if paths and all(_is_inside(path, whole) for path in paths):
            cause = "which is trained in full for adapter.modules_to_save or data.add_tokens"
            raise ConfigError([f"adapter.targets has {target}, {cause}. Drop it."])


def with_lora(model: Any, config: Any) -> Any:
    """Add new layers in place."""
    dtype = model.dtype
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = _inside(import_peft().get_peft_model(model, copy.deepcopy(config)))
    except (ValueError, re.error) as error:
        fix = "Use the base model that it was trained on." if config.base_model_name_or_path else "Set adapter.targets."
        raise ConfigError([f"peft cannot add the adapter ({first_line(error)}). {fix}"]) from error
    # peft keeps the first rows of trainable tokens in a buffer, which only undoing a merge reads.
    fill_meta_buffers(model)
    # On the meta device peft leaves its layers in float32, where a real model's get the base's wider dtype.
    for name, names in aliases(model).items():
        if (parameter := model.get_parameter(name)).requires_grad and parameter.dtype.itemsize < dtype.itemsize:
            assign(model, names, parameter.detach().to(dtype))
    return model


def check_layer_names(adapter: AdapterConfig, model: Any) -> None:
    """Refuse a misspelt layer, which peft would pass over as long as another matches."""
    paths = [f".{name}" for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    layers = {path.rpartition(".")[2] for path in paths}
    if isinstance(adapter.targets, list) and not adapter.path:
        for target in adapter.targets:
            if not any(_is_named(path, target) for path, _ in model.named_modules()):
                names = {path.rpartition(".")[2] for path in paths if "norm" not in path.lower()}
                raise ConfigError([f"adapter.targets has {target}, which matches no layer. {suggest(target, names)}"])
    for name in adapter.modules_to_save or []:
        if not any(_is_named(path, name) and has_parameters(each) for path, each in model.named_modules()):
            problem = f"adapter.modules_to_save has {name}, which matches no module with weights"
            raise ConfigError([f"{problem}. {suggest(name, layers)}"])


def _is_named(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def _is_inside(path: str, names: list[str]) -> bool:
    return any(_is_named(holder, name) for holder in ancestors(path) for name in names)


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


def reload_weights(model: Any, folder: Path) -> None:
    peft = import_peft()
    stored = peft.load_peft_weights(str(folder), device="cpu")
    peft.set_peft_model_state_dict(model, {key.removeprefix(PEFT_PREFIX): value for key, value in stored.items()})


def widen_trained(model: Any) -> None:
    """Keep what is trained in float32, while the frozen weights stay in 16 bits."""
    for name, names in aliases(model).items():
        if (parameter := model.get_parameter(name)).requires_grad and parameter.dtype.itemsize == 2:
            assign(model, names, parameter.detach().to(torch.float32))


def name_base(model: Any, settings: ModelConfig) -> None:
    """Have the saved adapter lead peft's Auto classes to the checkpoint and the class that it was trained on."""
    config, kind = model.peft_config["default"], type(model)
    # No loader can draw a random base, and none must take the pretrained one for it.
    config.base_model_name_or_path = _lasting_name(settings) if is_pretrained(settings) else None
    config.revision = settings.revision
    config.auto_mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    # A task type overrules that class: AutoModelForCausalLM may load a text part alone, whose layers have other paths.
    loaded_as = TASK_CLASSES.get(config.task_type, {}).get(model.config.model_type)
    if kind.__module__.startswith("transformers.") and loaded_as != kind.__name__:
        config.task_type = None


def is_pretrained(settings: ModelConfig) -> bool:
    return settings.weights == "pretrained" and settings.size == "full"


def _lasting_name(settings: ModelConfig) -> str | None:
    """The hub id as the user gave it, and not its place in a cache; or the folder, from anywhere."""
    name = settings.name_or_path
    return str(hub.as_path(name).absolute()) if name and hub.as_path(name).is_dir() else name


def used_parameters(model: Any) -> dict[str, list[str]]:
    """`aliases` without the originals of the modules that peft trains a copy of, which never run."""
    return {name: names for name, names in aliases(model).items() if not all(".original_module." in n for n in names)}


def keep_with_adapter(model: Any, lacking: Collection[str], stored: Collection[str]) -> None:
    """Mark the frozen parameters that the base's checkpoint cannot give back, so that they are saved with the adapter.

    They are those that the checkpoint is `lacking`, and those that came `stored` in an adapter, as peft's embeddings.
    """
    model.frozen_in_adapter = {
        alias
        for name, names in used_parameters(model).items()
        for alias in names
        if not model.get_parameter(name).requires_grad
        and any(base_name(each) in lacking or PEFT_PREFIX + each in stored for each in names)
    }


def base_name(name: str) -> str:
    """The name that a tensor had before peft wrapped its layer."""
    for part in (".token_adapter.", ".base_layer.", ".original_module.", ".modules_to_save.default."):
        name = name.replace(part, ".")
    return name


def stored_name(name: str, adapter: str = "default") -> str:
    """PEFT drops the adapter's name when it saves, and calls a learned prompt by a name of its own."""
    if name == f"prompt_encoder.{adapter}.embedding.weight":
        return "prompt_embeddings"
    name = f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")[:-1]
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def describe_base(folder: Path, settings: ModelConfig, seed: int) -> None:
    model = settings.model_dump(mode="json", include=_BASE_KEYS)
    if not settings.quantization:
        del model["quantization"]
    if not is_pretrained(settings):
        model["name_or_path"] = _lasting_name(settings)
    described = {"format": 1, "model": model, "seed": seed}
    (folder / BASE_FILE).write_text(json.dumps(described, indent=2) + "\n")


def as_base_and_adapter(config: Config) -> Config:
    """If the config's model is an adapter's folder, the same job on that adapter's base with the adapter."""
    model = config.model
    if not (model.name_or_path and model.weights == "pretrained" and hub.is_adapter(model)):
        if not config.adapter.path:
            return config
        described = described_base(hub.adapter_folder(config.adapter.path))
        # A twin has sizes and token ids of its own.
        wanted = _with_described(model, described) if is_pretrained(model) else {}
        return config.model_copy(update={"model": model.model_copy(update=wanted)})
    if config.adapter.path or config.adapter.model_dump(exclude_defaults=True).keys() - {"name", "merge"}:
        raise ConfigError([f"{model.name_or_path} is an adapter already. Drop the keys of `adapter`, or merge it."])
    folder = hub.adapter_folder(model.name_or_path, model.revision)
    saved = saved_config(str(folder))
    base: dict[str, Any] = {"revision": saved.revision} | described_base(folder)
    seed = base.pop("seed", None)
    if base.get("weights") == "random" and seed != config.seed:
        raise ConfigError([f"The adapter's base has random weights. Set seed={seed} to draw them."])
    if seed is None and not saved.base_model_name_or_path:
        raise UserError(f"{folder} does not name its base model. Give that as the model, and this as adapter.path.")
    if model.size == "tiny" and base.get("size") != "tiny":
        raise ConfigError([f"{model.name_or_path} is an adapter, and does not fit a tiny model. Drop model.size."])
    if model.dimensions and model.dimensions != base.get("dimensions"):
        raise ConfigError([f"{model.name_or_path} is an adapter, and names its own base. Drop model.dimensions."])
    base = {"name_or_path": saved.base_model_name_or_path} | base | _with_described(model, base)
    adapter = config.adapter.model_copy(update={"name": "lora", "path": str(folder)})
    return config.model_copy(update={"model": model.model_copy(update=base), "adapter": adapter})


def _with_described(model: ModelConfig, described: dict[str, Any]) -> dict[str, Any]:
    """The class and the overrides that an adapter was trained with, such as its classes, under the user's own."""
    architecture = model.architecture or described.get("architecture")
    return {"architecture": architecture, "config": described.get("config", {}) | model.config}


def described_base(folder: Path) -> dict[str, Any]:
    """The model's settings and the "seed" that `describe_base` wrote. An adapter from elsewhere has none.

    The file may come from the hub, so other keys are left out: only the user can set `trust_remote_code`.
    """
    if not (path := folder / BASE_FILE).exists():
        return {}
    try:
        described = json.loads(path.read_bytes())
        keys = {*_BASE_KEYS, "name_or_path"}
        settings = ModelConfig(**{key: value for key, value in described["model"].items() if key in keys})
        return settings.model_dump(exclude_unset=True) | {"seed": described["seed"]}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(path, error) from error


def saved_config(path: str) -> Any:
    """peft's config of a saved adapter, for training. Refuses the kinds that a job would run wrongly."""
    folder = hub.adapter_folder(path)
    config = stored_config(folder)
    if why := why_not_followed(folder, config):
        raise Unsupported(f"{path} {why}; use parallelx.parallelize.")
    config.inference_mode = False
    return config


def stored_config(folder: Path) -> Any:
    """peft's config of a saved adapter of any kind."""
    peft = import_peft()
    try:
        return peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{folder / hub.ADAPTER_CONFIG} cannot be read ({first_line(error)}). Save it again."
        ) from error


def why_not_followed(folder: Path, config: Any) -> str | None:
    """A clause on why the saved adapter needs more than its layers in the model. None if it does not."""
    if config.peft_type != "LORA" or config.init_lora_weights not in _PLAIN_STARTS:
        kind = config.init_lora_weights if config.peft_type == "LORA" else config.peft_type.value
        return f"is a {kind} adapter, and jobs take only LoRA"
    for key, value in json.loads((folder / hub.ADAPTER_CONFIG).read_bytes()).items():
        if value and key not in _FOLLOWED_KEYS and value != getattr(import_peft().LoraConfig, key, None):
            return f"has {key}, which jobs do not support"
    return None


def _inside(peft_model: Any) -> Any:
    """The transformers model, marked as one that carries its adapter itself."""
    model = peft_model.get_base_model()
    model._hf_peft_config_loaded = True
    config = peft_model.peft_config["default"]
    if tied := getattr(config, "modules_to_tie", None):
        # peft has dropped the tied head from this list. It ties it on loading only if the list has a name that it
        # knows, and GPT-2's `wte` is none.
        config.modules_to_save = list(dict.fromkeys([*config.modules_to_save, *sorted(tied)]))
    return model.eval()
