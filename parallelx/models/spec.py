"""Turns the `model` section of a config into a transformers config, class and tokenizer."""

import contextlib
import copy
import difflib
import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from parallelx.config.schema import AdapterConfig, ModelConfig
from parallelx.errors import Unsupported, UserError, cause_of, first_line
from parallelx.models import four_bit, hub, lora
from parallelx.models.autocast_experts import let_experts_autocast
from parallelx.models.contents import Contents, read_contents
from parallelx.models.generation_settings import GENERATION_FILE, read_generation_config, token_overrides
from parallelx.models.kernels import Target, kernel_options, limit_package_kernels
from parallelx.models.meta import build_meta_model
from parallelx.models.overrides import with_overrides
from parallelx.models.randomness import FixedRates
from parallelx.models.stored import StoredWeights
from parallelx.models.structure import aliases, language_model_classes
from parallelx.models.twin import default_config, shrink
from parallelx.models.weightless import parameters_on_meta
from parallelx.utils import progress

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class ModelSpec:
    """All that any process needs to build the same model."""

    settings: ModelConfig
    seed: int = 0
    # Download no weights and read only samples of those at hand. Without any, the ties are the config's.
    preview: bool = False
    # Filled in as a job is prepared, and carried to its other processes.
    fixed_rates: FixedRates = field(default_factory=FixedRates, compare=False, repr=False)
    # It decides which of the config's kernels a model is built with.
    target: Target = field(default=Target(), compare=False, repr=False)
    adapter: AdapterConfig | None = field(default=None, repr=False)
    # The job or its adapter has another number of tokens than the checkpoint.
    has_new_vocabulary: bool = False
    # The job adds tokens, so a new adapter trains the embeddings too.
    has_added_tokens: bool = False

    @property
    def base(self) -> "ModelSpec":
        """The same spec without its adapter."""
        return self._with(adapter=None)

    @property
    def adapter_folder(self) -> Path | None:
        return hub.adapter_folder(self.adapter.path) if self.adapter and self.adapter.path else None

    @property
    def adapter_weights(self) -> StoredWeights:
        folder = self.adapter_folder
        return StoredWeights.in_folder(folder, hub.ADAPTER_WEIGHTS) if folder else StoredWeights([])

    def on(self, target: Target) -> "ModelSpec":
        """The same spec for another device or dtype."""
        return self._with(target=target)

    def _with(self, **changes: Any) -> "ModelSpec":
        """Like `dataclasses.replace`, but the copy keeps all that this spec has read so far."""
        other = copy.copy(self)
        vars(other).update(vars(self), **changes)
        return other

    @property
    def pretrained(self) -> bool:
        return lora.is_pretrained(self.settings)

    @property
    def stored_quantisation(self) -> str | None:
        return four_bit.quantisation_of(self.config) if self.pretrained else None

    @property
    def quantisation(self) -> str | None:
        """Such as "nf4" or "gptq": how the checkpoint is stored, or else `model.quantization`."""
        return self.stored_quantisation or self.settings.quantization

    @property
    def quantises_on_loading(self) -> bool:
        return bool(self.settings.quantization) and not self.stored_quantisation

    @property
    def is_4_bit(self) -> bool:
        return self.quantisation in four_bit.FOUR_BIT_TYPES

    def four_bit_settings(self, model: Any) -> dict[str, Any]:
        """The arguments of the `BitsAndBytesConfig` for `model`, which has no adapter."""
        return four_bit.nf4_settings(model) if self.quantises_on_loading else four_bit.stored_settings(self.config)

    def folder(self, *, weights: bool = False) -> Path:
        return hub.local_folder(self.settings, weights=weights)

    @functools.cached_property
    def stored_config(self) -> PreTrainedConfig:
        """The config before any override: the checkpoint's, or for random weights that of `dimensions`."""
        settings = self.settings
        try:
            if settings.dimensions and not self.pretrained:
                base = default_config(settings.dimensions)
            else:
                base = AutoConfig.from_pretrained(self.folder(), trust_remote_code=settings.trust_remote_code)
        except (OSError, ValueError, TypeError, StrictDataclassError) as error:
            if "trust_remote_code" in str(error):
                fix = "If you trust it, set model.trust_remote_code=true."
                raise UserError(f"{settings.name_or_path} needs to run its own code (remote code). {fix}") from error
            name = settings.name_or_path or settings.name
            raise UserError(f"The config of {name} cannot be read: {_in_one_line(error)}") from error
        # Where a composite's checkpoint is loaded as its language model alone, that class takes only the text config.
        taken = getattr(getattr(transformers, settings.architecture or "", None), "config_class", None)
        return base.get_text_config() if taken and taken is base.sub_configs.get("text_config") else base

    @functools.cached_property
    def config(self) -> PreTrainedConfig:
        settings = self.settings
        config = with_overrides(self.stored_config, settings.config)
        if settings.size == "full":
            return config
        # Overrides come first so that the twin keeps what they switch on, and again so that sizes hold.
        again = {key: value for key, value in settings.config.items() if not key.endswith("token_id")}
        return with_overrides(shrink(config), again)

    @functools.cached_property
    def model_class(self) -> type[PreTrainedModel]:
        config = self.config
        name = self.settings.architecture or next(iter(config.architectures or []), None)
        name = name or language_model_classes().get(config.model_type)
        if name is None:
            raise UserError("The model's config names no class. Set model.architecture to a transformers class.")
        if self.settings.trust_remote_code:
            for reference in getattr(config, "auto_map", {}).values():
                if isinstance(reference, str) and reference.endswith(f".{name}"):
                    return transformers.dynamic_module_utils.get_class_from_dynamic_module(reference, self.folder())
        if not hasattr(transformers, name):
            close = difflib.get_close_matches(name, dir(transformers), n=1)
            fix = f"Did you mean model.architecture={close[0]}?" if close else "Set model.architecture."
            raise UserError(f"transformers {transformers.__version__} has no class {name}. {fix}")
        found = getattr(transformers, name)
        if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
            example = language_model_classes().get(config.model_type, "LlamaForCausalLM")
            raise UserError(f"{name} is not a model class. Set model.architecture to one such as {example}.")
        return found

    @property
    def generation_config(self) -> GenerationConfig:
        """What the model starts with: its adapter's settings, or else its checkpoint's, or else its config's."""
        tokens, adapter = token_overrides(self.settings.config), self.adapter_folder
        if adapter and (adapter / GENERATION_FILE).exists():
            settings = read_generation_config(adapter)
            # The adapter's file has followed the overrides that it was saved with, and may have added to them.
            followed = token_overrides(lora.described_base(adapter).get("config", {}))
            tokens = {key: value for key, value in tokens.items() if (key, value) not in followed.items()}
        elif self.pretrained:
            settings = read_generation_config(self.folder())
        else:
            return GenerationConfig.from_model_config(self.config)
        for key, value in tokens.items():
            setattr(settings, key, value)
        return settings

    def with_model(
        self, config: PreTrainedConfig, model_class: type[PreTrainedModel], contents: Contents | None = None
    ) -> "ModelSpec":
        """This spec for a config and a class that a script has at hand, in place of those that its settings name."""
        spec = self._with(config=config, model_class=model_class)
        if contents:
            vars(spec)["_contents"] = contents
        return spec

    @property
    def tokenizer_folder(self) -> Path | None:
        """None without a tokenizer's files, for which transformers would build one with an empty vocabulary."""
        return self.folder_with("tokenizer.json", "vocab.*", "*.model")

    def tokenizer(self, **options: Any) -> Any | None:
        """The model's tokenizer; None for a tiny twin, whose vocabulary is its own, or where there is none."""
        folder = self.tokenizer_folder
        options["trust_remote_code"] = self.settings.trust_remote_code
        if folder is None:
            return None
        tokenizer = _load("tokenizer", AutoTokenizer, folder, options)
        # A tokenizer's class may add default tokens that its files lack. The model has no embeddings for those, and
        # peft would give it new ones on seeing them beside an adapter.
        size = getattr(self.config.get_text_config(), "vocab_size", None) or len(tokenizer)
        roles = [role for role in tokenizer.special_tokens_map if role not in options]
        if beyond := [role for role in roles if (getattr(tokenizer, f"{role}_id", None) or 0) >= size]:
            without = _load("tokenizer", AutoTokenizer, folder, options | dict.fromkeys(beyond))
            return min(tokenizer, without, key=len)
        return tokenizer

    def processor(self) -> Any | None:
        """What prepares the model's images or audio, if its folder has that."""
        # At its top level, transformers 5.17 refuses this class without torchvision, which it does not need.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        is_visual = self.model_class.main_input_name == "pixel_values"
        loader: Any = AutoImageProcessor if is_visual else transformers.AutoFeatureExtractor
        folder = self.folder_with(*PROCESSOR_FILES)
        return folder and _load("processor", loader, folder, {"trust_remote_code": self.settings.trust_remote_code})

    def folder_with(self, *patterns: str) -> Path | None:
        """The adapter's folder or else the model's, if it has such a file."""
        folders = []
        if self.settings.size == "full" and self.settings.name_or_path:
            with contextlib.suppress(UserError):
                folders = [*filter(None, [self.adapter_folder]), self.folder()]
        return next((folder for folder in folders if any(any(folder.glob(each)) for each in patterns)), None)

    def options(self, dtype: torch.dtype | str) -> dict[str, Any]:
        """Arguments that every way of building the model takes."""
        target = replace(self.target, dtype=torch.float64) if dtype == torch.float64 else self.target
        return {"dtype": dtype, **kernel_options(self.config, target)}

    def meta_model(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model with real buffers, and its parameters on the meta device.

        A pretrained one has the ties, dtypes, trainable parameters and generation settings of `from_pretrained`'s.
        """
        construct = functools.partial(_construct, self.model_class, copy.deepcopy(self.config), self.options(dtype))
        try:
            model = build_meta_model(construct, dtype, self.seed, self.contents if self.pretrained else None)
        except ImportError as error:
            raise Unsupported(_in_one_line(error)) from error
        if self.pretrained and model.can_generate():
            model.generation_config = self.generation_config
        self.fixed_rates.attach(model)
        limit_package_kernels(model)
        let_experts_autocast(model, self.config, self.target)
        if self.is_4_bit:
            four_bit.mark_layers(model, self.four_bit_settings(model))
        if self.adapter:
            lora.check_layer_names(self.adapter, model)
            lacking = self._new_parameters(model) + self.resized_head(model) + self.resized_embeddings(model)
            with torch.random.fork_rng(devices=[]), parameters_on_meta():
                self.finish_adapting(lora.with_lora(model, self.lora_config(model)))
            lora.keep_with_adapter(model, lacking, self.adapter_weights.shapes)
        return model

    def lora_config(self, model: PreTrainedModel) -> Any:
        """peft's config for `model`, which has no adapter yet."""
        assert self.adapter is not None
        return lora.lora_config(self.adapter, model, self._new_parameters(model), embeddings=self.has_added_tokens)

    def _new_parameters(self, model: PreTrainedModel) -> list[str]:
        stored = self.contents(model).keys if self.pretrained else model.state_dict()
        return [name for name, names in aliases(model).items() if stored.keys().isdisjoint(names)]

    def finish_adapting(self, model: PreTrainedModel) -> None:
        lora.name_base(model, self.settings)
        if model.can_generate():
            model.generation_config = self.generation_config
        if self.target.trains:
            lora.widen_trained(model)

    def resized_head(self, model: PreTrainedModel) -> list[str]:
        """The parameters with a row for each class, if the job sets the classes. Stored ones may have other rows."""
        if not self.settings.new_head and self.settings.config.keys().isdisjoint({"num_labels", "id2label"}):
            return []
        inside = {id(parameter) for parameter in model.base_model.parameters() if model.base_model is not model}
        rows = (model.config.num_labels,)
        return [name for name, each in model.named_parameters() if id(each) not in inside and each.shape[:1] == rows]

    def resized_embeddings(self, model: PreTrainedModel) -> list[str]:
        """All names of the parameters with a row for each token, if the checkpoint has another number of those."""
        if not self.has_new_vocabulary:
            return []
        rows = (model.config.get_text_config().vocab_size,)
        return [name for name, each in model.named_parameters(remove_duplicate=False) if each.shape[:1] == rows]

    def contents(self, model: PreTrainedModel) -> Contents:
        """What the checkpoint holds for `model`. It is read once and travels with the spec, so no rank repeats that."""
        if "_contents" not in vars(self):
            vars(self)["_contents"] = self._read_contents(model)
        return vars(self)["_contents"]

    def _read_contents(self, model: PreTrainedModel) -> Contents:
        if not self.preview:
            return read_contents(self.folder(weights=True), model, pickles=self.settings.allow_pickle)
        # Damaged files are reported when they are needed.
        with contextlib.suppress(UserError):
            if (contents := read_contents(self.folder(), model, pickles=False, sample=True)).keys:
                return contents
        return Contents({name: name for name in model.state_dict() if name not in model.all_tied_weights_keys})

    @progress.loading()
    def from_pretrained(self, dtype: torch.dtype | str, **options: Any) -> tuple[PreTrainedModel, set[str]]:
        """The checkpoint as transformers loads it, and the names of the tensors that it lacks."""
        try:
            model, info = self.model_class.from_pretrained(
                self.folder(weights=True),
                config=copy.deepcopy(self.config),
                output_loading_info=True,
                use_kernels=False,
                use_safetensors=None if self.settings.allow_pickle else True,
                ignore_mismatched_sizes=True,
                **self.options(dtype),
                **options,
            )
        except ImportError as error:
            raise Unsupported(_in_one_line(error)) from error
        except OSError as error:
            raise UserError(f"{self.settings.name_or_path} cannot be loaded ({first_line(error)}).") from error
        resized = {name for name, *_ in info["mismatched_keys"]}
        if wrong := resized.difference(self.resized_head(model), self.resized_embeddings(model)):
            raise self.shape_mismatch(min(wrong))
        if model.can_generate():
            for key, value in token_overrides(self.settings.config).items():
                setattr(model.generation_config, key, value)
        self.fixed_rates.attach(model)
        limit_package_kernels(model)
        let_experts_autocast(model, self.config, self.target)
        new_head = self.resized_head(model) if self.settings.new_head else []
        return model, {*info["missing_keys"], *resized, *new_head}

    def shape_mismatch(self, example: str | None = None) -> UserError:
        if self.stored_quantisation and not self.settings.config:
            return UserError(
                f"{self.settings.name_or_path} is stored in {self.stored_quantisation}, and {example or 'a weight'} "
                "cannot be read from that. Start from the unquantised model, with model.quantization=nf4 for 4 bits."
            )
        return UserError(
            f"The weights of {self.settings.name_or_path}{f', such as {example},' if example else ''} do not have the "
            "shapes that its config asks for. Drop the model.config overrides that change shapes, or set "
            "model.weights=random."
        )

    def __getstate__(self) -> dict[str, Any]:
        # Classes from remote code cannot be unpickled before they are loaded, so each process looks them up.
        cached = ("stored_config", "config", "model_class") if self.settings.trust_remote_code else ()
        return {key: value for key, value in vars(self).items() if key not in cached}


def _construct(model_class: type[PreTrainedModel], config: PreTrainedConfig, options: dict[str, Any]) -> Any:
    try:
        return model_class._from_config(config, **options)
    except (AttributeError, KeyError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"{model_class.__name__} cannot be built from this {type(config).__name__} ({cause_of(error)}). "
            "Check model.architecture and the model.config overrides."
        ) from error


def _load(what: str, loader: Any, folder: Path, options: dict[str, Any]) -> Any:
    try:
        return loader.from_pretrained(folder, **options)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The {what} in {folder} cannot be loaded ({cause_of(error)}).") from error


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
