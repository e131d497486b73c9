"""Turns examples into one model's tensors, with its own tokenizer or processor."""

import functools
import inspect
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from parallelx.config.schema import DataConfig
from parallelx.data.batch import IGNORED_LABEL, ModelInputs
from parallelx.data.byte_tokenizer import byte_tokenizer
from parallelx.data.chat import chat_tokens, prompt_and_completion
from parallelx.data.classes import is_classifier, medium_of, target_of
from parallelx.data.examples import Example, ExampleReader
from parallelx.data.sources import Source
from parallelx.data.tokens import ordinary_tokens, pad_token_id
from parallelx.errors import ConfigError, Unsupported, UserError, first_line
from parallelx.models.spec import ModelSpec
from parallelx.utils.extras import import_extra

# BERT's recipe: this share of the tokens is predicted, of which 80% are masked and 10% replaced.
_MASKED_SHARE = 0.15


@dataclass
class Encoded:
    """One example's tensors, without a dim for rows."""

    tensors: dict[str, torch.Tensor]
    was_cut: bool = False

    @property
    def has_targets(self) -> bool:
        labels = self.tensors["labels"]
        return not labels.ndim or bool((labels != IGNORED_LABEL).any())


class Encoder:
    """Encodes examples of at most `length` tokens, and pads them into batches."""

    def __init__(self, spec: ModelSpec, data: DataConfig, length: int) -> None:
        self._spec, self._data, self.length = spec, data, length
        self._config, model_class = spec.config, spec.model_class
        self._accepted = inspect.signature(model_class.forward).parameters
        self._medium, self._classifies = medium_of(model_class), is_classifier(model_class)
        self._is_masked = model_class.__name__.endswith(("ForMaskedLM", "WithLMHeadModel"))
        self.is_decoder = model_class.can_generate() and not self._config.is_encoder_decoder
        if not (self._classifies or self._is_masked or model_class.can_generate()):
            raise Unsupported(
                f"data={data.name} has no targets for a {model_class.__name__}; set model.architecture to a language "
                "model or a classifier, or use parallelx.parallelize with your own batches."
            )
        if data.name != "dataset" and (self._medium != "text" or self._classifies):
            wanted = "labels" if self._classifies else self._medium
            raise ConfigError([f"data={data.name} gives only text, but the model needs {wanted}. Set data=dataset."])

    def reader(self, source: Source) -> ExampleReader:
        """A reader of the columns that this model needs.

        A generating model learns to write the label if the user named that column. A text-to-text model always does.
        """
        data, needs_target = self._data, self._config.is_encoder_decoder and self._medium == "text"
        has_target = data.name == "dataset" and data.label is not None and (data.label != "label" or needs_target)
        writes_label = has_target and self._spec.model_class.can_generate()
        return ExampleReader(source, data, self._medium, self._classifies, writes_label)

    def encode(self, example: Example, generator: torch.Generator) -> Encoded:
        if example.media:
            encoded = self._image(example) if self._medium == "image" else self._sound(example)
        elif example.messages:
            encoded = self._conversation(example)
        else:
            encoded = self._text(example, generator)
        if self._classifies:
            encoded.tensors["labels"] = torch.tensor(target_of(example, self._config))
        elif "labels" not in encoded.tensors:
            target = prompt_and_completion(example)[1] if example.messages else str(example.text)
            labels = self._tokenize(None, text_target=target)
            # The model puts its own first token before the labels.
            ids, first = labels.tensors["input_ids"], getattr(self._config, "decoder_start_token_id", None)
            encoded.tensors["labels"] = ids[1:] if example.media and ids[:1].tolist() == [first] else ids
            encoded.was_cut |= labels.was_cut
        return encoded

    def collate(self, rows: list[Encoded]) -> ModelInputs:
        """Stack the examples into a batch, padding sequences on the right."""
        batch, fill = {}, {"input_ids": pad_token_id(self._config), "labels": IGNORED_LABEL}
        for name in rows[0].tensors:
            values = [row.tensors[name] for row in rows]
            if values[0].ndim and name != "pixel_values":
                batch[name] = pad_sequence(values, batch_first=True, padding_value=fill.get(name, 0))
            elif len({value.shape for value in values}) == 1:
                batch[name] = torch.stack(values)
            else:
                raise UserError("The model's processor leaves the images in different sizes. Resize them to one.")
        return batch

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = configured_tokenizer(self._spec, self._data)
        if tokenizer is None:
            refuse_bytes_if_pretrained(self._spec)
        self._is_bytes = tokenizer is None
        return tokenizer or _with_template(byte_tokenizer(), self._data)

    def _text(self, example: Example, generator: torch.Generator) -> Encoded:
        encoded = self._tokenize(example.text, text_pair=example.pair)
        ids = encoded.tensors["input_ids"]
        if self.is_decoder:
            encoded.tensors["labels"] = _without_first(ids.clone())
        elif self._is_masked:
            encoded.tensors["input_ids"], encoded.tensors["labels"] = self._masked(ids, generator)
        return encoded

    def _conversation(self, example: Example) -> Encoded:
        if self._config.is_encoder_decoder and not self._classifies:
            return self._tokenize(prompt_and_completion(example)[0])
        if not self.is_decoder:
            raise ConfigError([f"{self._spec.model_class.__name__} writes no text, so it cannot learn a conversation."])
        ids, labels = chat_tokens(self.tokenizer, example, self.length)
        encoded = self._sequence({"input_ids": ids[: self.length]}, was_cut=len(ids) > self.length)
        is_ignored = torch.tensor(labels[: self.length]) == IGNORED_LABEL
        encoded.tensors["labels"] = _without_first(encoded.tensors["input_ids"].masked_fill(is_ignored, IGNORED_LABEL))
        return encoded

    def _tokenize(self, text: str | None, **texts: str | None) -> Encoded:
        tokenize = functools.partial(self.tokenizer, text, **texts, truncation=True)
        # A tokenizer cuts between its special tokens, so a row that is too long is cut by it again.
        found = tokenize(max_length=self.length + 1)
        was_cut = len(found["input_ids"]) > self.length
        return self._sequence(tokenize(max_length=self.length) if was_cut else found, was_cut=was_cut)

    def _sequence(self, found: Any, *, was_cut: bool) -> Encoded:
        ids = torch.tensor(found["input_ids"], dtype=torch.long)
        if self._is_bytes:
            ids = self._ordinary[ids % len(self._ordinary)]
        if (ids >= self._config.get_text_config(decoder=self._medium != "text" or None).vocab_size).any():
            raise UserError("The tokenizer has more tokens than the model. Drop the override of vocab_size.")
        tensors = {"input_ids": ids}
        if "attention_mask" in self._accepted:
            tensors["attention_mask"] = torch.ones_like(ids)
        if self._data.pair and "token_type_ids" in found and "token_type_ids" in self._accepted:
            tensors["token_type_ids"] = torch.tensor(found["token_type_ids"])
        return Encoded(tensors, was_cut)

    @functools.cached_property
    def _ordinary(self) -> torch.Tensor:
        return ordinary_tokens(self._config)

    def _masked(self, ids: torch.Tensor, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        draws, kinds = torch.rand(2, len(ids), generator=generator)
        draws[torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids, dtype=torch.long))] = 2
        # A short row still has one token to predict.
        is_target = (draws < _MASKED_SHARE) | ((draws == draws.min()) & (draws < 1)) if len(ids) else draws > 1
        others = self._ordinary[torch.randint(len(self._ordinary), ids.shape, generator=generator)]
        mask = others if self.tokenizer.mask_token_id is None else self.tokenizer.mask_token_id
        replaced = torch.where(kinds < 0.8, mask, torch.where(kinds < 0.9, others, ids))
        return torch.where(is_target, replaced, ids), ids.masked_fill(~is_target, IGNORED_LABEL)

    @functools.cached_property
    def _processor(self) -> Any:
        import_extra("PIL" if self._medium == "image" else "soundfile", "media", f"Reading {self._medium} files")
        if (processor := self._spec.processor()) is None:
            raise UserError(
                f"The model has no processor to prepare {self._medium} files with. Save one in its folder, as "
                "preprocessor_config.json. A tiny twin takes data=synthetic."
            )
        return processor

    def _image(self, example: Example) -> Encoded:
        processor = self._processor
        from PIL import Image, ImageOps

        try:
            with Image.open(_file(example)) as image:
                # A camera leaves a photo on its side, with a note of how to turn it.
                upright = ImageOps.exif_transpose(image)
                channels = getattr(getattr(self._config, "encoder", self._config), "num_channels", 3)
                pixels = upright.convert("L" if channels == 1 else "RGB")
        except Exception as error:
            raise _unreadable(example, error) from error
        return Encoded({"pixel_values": processor(pixels, return_tensors="pt")["pixel_values"][0]})

    def _sound(self, example: Example) -> Encoded:
        processor = self._processor
        soundfile, soxr = (import_extra(name, "media", "Reading audio files") for name in ("soundfile", "soxr"))
        try:
            samples, rate = soundfile.read(_file(example), dtype="float32", always_2d=True)
        except Exception as error:
            raise _unreadable(example, error) from error
        samples = samples.mean(1)
        if rate != processor.sampling_rate:
            samples = soxr.resample(samples, rate, processor.sampling_rate)
        # Whisper's processor would drop the end of the sound, and the model would learn to make up its words.
        if len(samples) > (most := getattr(processor, "n_samples", len(samples))) and not self._classifies:
            seconds = most / processor.sampling_rate
            raise UserError(f"{example.where}: the sound is longer than the model's {seconds:g} s. Split it.")
        found = processor(samples, sampling_rate=processor.sampling_rate, return_tensors="pt")
        return Encoded({name: value[0] for name, value in found.items() if name in self._accepted}, len(samples) > most)


def configured_tokenizer(spec: ModelSpec, data: DataConfig) -> Any | None:
    """The model's tokenizer as the job's `data` sets it up, which is also how it is saved."""
    tokenizer = spec.tokenizer(**data.tokenizer)
    return tokenizer and _with_template(tokenizer, data)


def refuse_bytes_if_pretrained(spec: ModelSpec) -> None:
    """Without a tokenizer, bytes stand in for tokens. They would mean nothing to trained weights."""
    if spec.pretrained:
        name = spec.settings.name_or_path
        raise UserError(f"{name} has no tokenizer to read text with. Save one there, or set data=synthetic.")


def _with_template(tokenizer: Any, data: DataConfig) -> Any:
    if data.chat_template:
        try:
            tokenizer.chat_template = Path(data.chat_template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            cause = f"data.chat_template={data.chat_template} cannot be read ({first_line(error)})"
            raise UserError(f"{cause}. Give a Jinja file in UTF-8.") from error
    return tokenizer


def _without_first(labels: torch.Tensor) -> torch.Tensor:
    """Ignore the first label. Most decoders never predict it and a few do, and this makes their counts agree."""
    labels[:1] = IGNORED_LABEL
    return labels


def _file(example: Example) -> Any:
    return io.BytesIO(example.media) if isinstance(example.media, bytes) else example.media


def _unreadable(example: Example, error: Exception) -> UserError:
    return UserError(f"{example.where}: the file cannot be read ({first_line(error)}). Replace or remove it.")
