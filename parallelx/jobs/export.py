"""What a saved model needs beside its weights in order to behave as trained."""

import copy
import functools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from parallelx.config.schema import Config
from parallelx.data.classes import is_classifier
from parallelx.data.examples import ExampleReader
from parallelx.data.sources import Source
from parallelx.data.speech import generation_settings
from parallelx.data.tokenizer import configured_tokenizer, stop_token_ids, target_language_tokens
from parallelx.errors import ConfigError, UserError
from parallelx.models import four_bit, lora
from parallelx.models.generation_settings import GENERATION_FILE, read_generation_config
from parallelx.models.spec import PROCESSOR_FILES, ModelSpec

_MEDIA_FILES = (*PROCESSOR_FILES, "video_preprocessor_config.json", "audio_tokenizer_config.json")
# An older processor's own template. Its loader prefers that to the tokenizer's.
_PROCESSOR_TEMPLATE = "chat_template.json"


@dataclass
class Export:
    """The tokenizer, processor and generation settings of the model that a job saves."""

    spec: ModelSpec
    config: Config
    trains: bool

    @functools.cached_property
    def tokenizer(self) -> Any | None:
        tokenizer = configured_tokenizer(self.spec, self.config.data)
        if tokenizer is None:
            return None
        pad = getattr(self.spec.config.get_text_config(), "pad_token_id", None)
        if self._has_learned and is_classifier(self.spec.model_class):
            # The head finds a row's end by the config's pad token, and has seen positions count from a row's start.
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
            # An ordinary token cannot pad: marking it as special would split texts in another way.
            if pad in tokenizer.all_special_ids or pad in tokenizer.added_tokens_decoder:
                tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
        return tokenizer

    @functools.cached_property
    def generation_config(self) -> GenerationConfig | None:
        """The model's own settings, with the stop tokens, the padding and the language that it was taught."""
        if not self.spec.model_class.can_generate():
            return None
        settings, data = self.spec.generation_config, self.config.data
        if self.tokenizer is not None and (self._has_learned or data.tokenizer):
            for key, value in (self._tokens(self.tokenizer, settings) | generation_settings(self.spec, data)).items():
                if value != getattr(settings, key, None):
                    setattr(settings, key, value)
                    # Loaders take settings that bear this mark for a copy of the config's, and may drop some.
                    settings._from_model_config = False
        return settings

    def write(self, folder: Path) -> None:
        if self.generation_config:
            # Not save_pretrained, which refuses the odd settings that some published models carry.
            self.generation_config.to_json_file(folder / GENERATION_FILE)
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder)
        for path in self.copied_files():
            if not path.parent.samefile(folder):
                shutil.copyfile(path, folder / path.name)

    def copied_files(self) -> list[Path]:
        """The files that the saved model takes from its base as they are."""
        patterns = list(_MEDIA_FILES)
        if not self.config.data.chat_template:
            patterns.append(_PROCESSOR_TEMPLATE)
        if self.spec.settings.trust_remote_code:
            patterns.append("*.py")
        return [path for each in patterns if (source := self.spec.folder_with(each)) for path in source.glob(each)]

    def describe_base(self, folder: Path, dtype: torch.dtype) -> None:
        """Say beside an adapter how its base was built: to a later job, and to transformers."""
        lora.describe_base(folder, self.spec.settings, self.spec.seed)
        config = copy.deepcopy(self.spec.config)
        config.architectures, config.dtype = [self.spec.model_class.__name__], dtype
        config.save_pretrained(folder / lora.BASE_CONFIG_FOLDER)
        if self.spec.quantises_on_loading:
            settings = self.spec.four_bit_settings(self.spec.base.meta_model())
            settings["bnb_4bit_compute_dtype"] = self.config.dtype.replace("float64", "float32")
            text = json.dumps(settings, indent=2)
            (folder / lora.BASE_CONFIG_FOLDER / four_bit.SETTINGS_FILE).write_text(f"{text}\n")

    def notes(self) -> list[str]:
        """Name what peft's Auto classes would miss of an adapter."""
        spec = self.spec
        if not (spec.adapter and spec.pretrained) or spec.adapter.merge:
            return []
        missed = _changed_keys(spec.config.to_dict(), spec.stored_config.to_dict())
        if generation := self.generation_config:
            changed = _changed_keys(generation.to_dict(), read_generation_config(spec.folder()).to_dict())
            # `generate` only fills up finished rows with the pad token.
            missed += [key for key in changed if key != "pad_token_id"]
        # They grow the embeddings to the size of the tokenizer.
        reads_text = spec.model_class.main_input_name == "input_ids"
        if reads_text and self.tokenizer and len(self.tokenizer) > self._vocabulary:
            missed.append("vocab_size")
        if spec.quantises_on_loading:
            missed.append("quantization_config")
        if not missed:
            return []
        return [
            f"The adapter has its own {', '.join(dict.fromkeys(missed))}. peft's Auto classes would miss that, so load "
            f"the base with model/{lora.BASE_CONFIG_FOLDER}/config.json, by the lines in docs/checkpoints.md."
        ]

    @property
    def _has_learned(self) -> bool:
        return self.trains and self.config.data.has_source

    def _learns_turns(self, tokenizer: Any) -> bool:
        """Whether the rows are conversations. Texts with the tokenizer's marks are ones that the user has rendered."""
        data = self.config.data
        if not self._has_learned or self.spec.config.is_encoder_decoder:
            return False
        if data.name != "text":
            return True
        try:
            text = next(ExampleReader(Source.for_training(data), data).examples()).text or ""
        except UserError:
            # Data that has gone since it was learned must not keep the model from being saved.
            return False
        return any(mark in text for mark in tokenizer.get_added_vocab() if mark.strip())

    def _tokens(self, tokenizer: Any, settings: GenerationConfig) -> dict[str, Any]:
        data = self.config.data
        tokens: dict[str, Any] = {}
        stops = stop_token_ids(tokenizer, settings, learns_turns=self._learns_turns(tokenizer))
        if stops := [token for token in stops if token < self._vocabulary]:
            tokens["eos_token_id"] = settings.eos_token_id if [settings.eos_token_id] == stops else stops
        pad = tokenizer.pad_token_id
        if pad in range(self._vocabulary) and (settings.pad_token_id is None or "pad_token" in data.tokenizer):
            tokens["pad_token_id"] = pad
        if data.tokenizer.get("tgt_lang"):
            tokens |= target_language_tokens(tokenizer)
        return tokens

    @property
    def _vocabulary(self) -> int:
        return self.spec.config.get_text_config(decoder=True).vocab_size

    def check_tokens(self) -> None:
        """Refuse a token from `data.tokenizer` that the saved model could not read."""
        if not (self.config.data.tokenizer and (plain := self.spec.tokenizer()) and self.tokenizer):
            return
        stored = plain.get_vocab()
        for token, index in self.tokenizer.get_added_vocab().items():
            if token not in stored and token not in self.config.data.add_tokens and index >= self._vocabulary:
                fix = "Choose a token that it has, or list this one in data.add_tokens too."
                problem = f"data.tokenizer adds the token {token}, for which the model has no embedding. {fix}"
                raise ConfigError([problem])


def _changed_keys(values: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    bookkeeping = ("_", "transformers_version")
    return [key for key, value in values.items() if value != stored.get(key) and not key.startswith(bookkeeping)]
