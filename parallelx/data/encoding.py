"""Turns examples into one model's tensors, with its own tokenizer or processor."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from parallelx.config.schema import DataConfig
from parallelx.data.batch import IGNORED_LABEL, ModelInputs
from parallelx.data.chat.encoder import ChatEncoder, prompt_and_completion
from parallelx.data.classes import ClassLabels, is_classifier, medium_of
from parallelx.data.examples import Example, ExampleReader, TargetKind, read_audio, read_image
from parallelx.data.sources import UNLABELLED, Prompts, Source
from parallelx.data.speech import SpeechPrompt
from parallelx.data.tokenizer import (
    byte_tokenizer,
    configured_tokenizer,
    ordinary_tokens,
    pad_token_id,
    stop_token_ids,
    with_template,
)
from parallelx.data.tokenizing import TextTokenizer
from parallelx.errors import ConfigError, Unsupported, UserError, import_extra
from parallelx.models.spec import ModelSpec

# BERT's recipe: this fraction of the tokens is predicted, of which 80% are masked and 10% replaced.
_MASKED_FRACTION = 0.15


@dataclass
class Encoded:
    """One example's tensors, without a dim for rows."""

    tensors: dict[str, torch.Tensor]
    was_cut: bool = False
    # Some of what was cut off would have been learned.
    lost_targets: bool = False
    # It is a part of a long document, and another follows.
    continues: bool = False
    # It has nothing to learn, and goes into no batch.
    is_skipped: bool = False
    # The tokenizer has no token for some of what is to be written, as T5's has none for "{".
    has_unknown_targets: bool = False
    is_conversation: bool = False
    where: str = ""
    # Of a preference, whose `tensors` are the chosen answer's. It is the next row of the batch.
    rejected: "Encoded | None" = None

    @property
    def rows(self) -> list["Encoded"]:
        return [self, self.rejected] if self.rejected else [self]


class Encoder:
    """Encodes examples of at most `length` tokens, and pads them into batches.

    Without `learns`, only a model that generates gets labels, which mark the end of its prompt. A model without a
    tokenizer gets bytes, mapped into its vocabulary; a `legible` encoder leaves them as they are, for `decode`.
    """

    def __init__(
        self, spec: ModelSpec, data: DataConfig, length: int, *, learns: bool = True, legible: bool = False
    ) -> None:
        self._spec, self._data, self._config = spec, data, spec.config
        self.length = length
        self._learns = learns
        self._is_legible = legible
        model_class = spec.model_class
        self._accepted = inspect.signature(model_class.forward).parameters
        self._medium = medium_of(model_class)
        self.head = ClassLabels(self._config) if learns and is_classifier(model_class) else None
        self._is_masked = learns and model_class.__name__.endswith(("ForMaskedLM", "WithLMHeadModel"))
        self.is_decoder = model_class.can_generate() and not self._config.is_encoder_decoder
        has_decoder = self._config.is_encoder_decoder and "decoder_input_ids" in self._accepted
        self.is_encoder_decoder = has_decoder and not is_classifier(model_class)
        name = model_class.__name__
        if learns and not (self.head or self._is_masked or model_class.can_generate()):
            raise Unsupported(
                f"data={data.name} has no targets for a {name}; set model.architecture to a language model or a "
                "classifier, or use parallelx.parallelize with your own batches."
            )
        if data.name != "dataset" and (self._medium != "text" or self.head):
            wanted = "labels" if self._medium == "text" else self._medium
            raise ConfigError([f"data={data.name} gives only text, but the model needs {wanted}. Set data=dataset."])
        if self.head and not data.label:
            raise ConfigError([f"data.label=null, but a {name} learns labels. Name their column."])
        if data.name == "preference" and not self.is_decoder:
            raise Unsupported(f"data=preference needs a causal language model, which a {name} is not.")
        if data.pair and self._medium != "text":
            raise ConfigError([f"data.pair is set, but a {name} reads no text. Drop it."])
        if learns and data.chat_template and not self.is_decoder:
            raise ConfigError([f"data.chat_template is set, but a {name} is trained without one. Drop it."])

    def reader(self, source: Source | Prompts) -> ExampleReader:
        """A reader of the columns that this model needs."""
        reader = ExampleReader(source, self._data, self._medium)
        return dataclasses.replace(reader, target=self._target(reader))

    def _target(self, reader: ExampleReader) -> TargetKind | None:
        data = self._data
        if self.head:
            return "class"
        if data.name == "dataset" and data.label and self._spec.model_class.can_generate():
            # Beside an image or audio, a column that is merely called "label" is not the text to write.
            if data.label != "label" or (self._medium == "text" and self.is_encoder_decoder):
                return "label"
            if self._medium == "text" and {data.field, data.label} <= reader.first_row().values.keys():
                return "label"
        return "text" if self._learns or self.is_encoder_decoder else None

    def notes(self, source: Source | Prompts) -> list[str]:
        """What a user may not expect of how the source is read."""
        reader = self.reader(source)
        notes = source.notes(reader.columns, self._medium)
        if self._learns and self._data.name == "dataset" and self._data.label == "label":
            if reader.target == "label" and self.is_decoder:
                notes.append("The model learns to write each row's 'label'. With data.label=null it learns the text.")
            elif reader.target == "text" and self._medium != "text" and "label" in reader.first_row().values:
                notes.append(
                    "The model learns each row's text and not its 'label'. Set data.field=label to learn the label."
                )
        return notes

    def is_unlabelled(self, example: Example) -> bool:
        return self.head.is_unknown(example.label) if self.head else self._learns and example.label == UNLABELLED

    def encode(self, example: Example, generator: torch.Generator) -> Encoded:
        """The example, cut to the length."""
        if self.is_unlabelled(example):
            return Encoded({}, is_skipped=True)
        if example.rejected:
            return self._preference(example)
        if example.media:
            encoded = self._image(example) if self._medium == "image" else self._audio(example)
        elif example.conversation:
            encoded = self._conversation(example)
        else:
            encoded = self._text(example, generator)
        if self.head:
            encoded.tensors["labels"] = torch.tensor(self.head.target_of(example))
        elif self.is_encoder_decoder:
            ids, is_cut = self._to_write(example)
            encoded.tensors["labels"] = self._model_ids(ids)
            encoded.was_cut |= is_cut
            encoded.lost_targets = is_cut
        return self._finished(encoded, example)

    def split(self, example: Example, generator: torch.Generator) -> Iterator[Encoded]:
        """All of a decoder's example, in parts of at most the length.

        Each part starts with the last token of the one before, so that every token is a target exactly once.
        """
        if example.conversation or example.pair is not None or self.length < 2:
            if (encoded := self.encode(example, generator)).was_cut:
                raise UserError(
                    f"{example.where}: the row is longer than {self.length} tokens. Packing does not truncate, and "
                    "this row cannot be split. Raise task.seq_len, or drop data.pack to truncate it."
                )
            yield encoded
            return
        tokens = self._texts.tokens(str(example.text))
        ids = list(itertools.islice(tokens, self.length))
        while True:
            following = list(itertools.islice(tokens, self.length - 1))
            encoded = self._sequence(ids, continues=bool(following))
            encoded.tensors["labels"] = _without_first(encoded.tensors["input_ids"].clone())
            yield self._finished(encoded, example)
            if not following:
                return
            ids = [ids[-1], *following]

    def _finished(self, encoded: Encoded, example: Example) -> Encoded:
        ids = encoded.tensors.get("input_ids")
        labels = encoded.tensors.get("labels") if self._learns else None
        encoded.where = example.where
        encoded.is_conversation = example.conversation is not None
        encoded.lost_targets &= self._learns
        if labels is not None and labels.ndim and (labels == IGNORED_LABEL).all():
            encoded.is_skipped = True
        elif ids is not None and not len(ids):
            raise UserError(f"{example.where}: the text has no tokens. Remove it, or give it some words.")
        elif labels is not None and labels.ndim:
            encoded.has_unknown_targets = self._unknown_id is not None and self._unknown_id in labels
        return encoded

    @functools.cached_property
    def _unknown_id(self) -> int | None:
        """None if the unknown token has another role too, as GPT-2's is its end token."""
        tokenizer = self.tokenizer
        others = (tokenizer.eos_token_id, tokenizer.bos_token_id)
        return None if tokenizer.unk_token_id in others else tokenizer.unk_token_id

    def collate(self, rows: list[Encoded]) -> ModelInputs:
        """Stack the examples into a batch, padding sequences on the right."""
        fill = {"input_ids": pad_token_id(self._config), "labels": IGNORED_LABEL}
        batch = {}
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
        if self._is_bytes and self._spec.pretrained:
            # Bytes would stand in for tokens, and mean nothing to trained weights.
            name = self._spec.settings.name_or_path
            raise UserError(f"{name} has no tokenizer to read text with. Save one there, or set data=synthetic.")
        return with_template(byte_tokenizer(), self._data) if self._is_bytes else self._own_tokenizer

    @functools.cached_property
    def _own_tokenizer(self) -> Any | None:
        return configured_tokenizer(self._spec, self._data)

    @property
    def _is_bytes(self) -> bool:
        return self._own_tokenizer is None

    def decode(self, ids: list[int]) -> str:
        """The text of the model's token ids, with its special tokens."""
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @functools.cached_property
    def _texts(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer)

    @functools.cached_property
    def _targets(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer, is_target=True)

    @functools.cached_property
    def _chat(self) -> ChatEncoder:
        tokenizer = self.tokenizer
        stops = [] if self._is_bytes else stop_token_ids(tokenizer, self._spec.generation_config, learns_turns=True)
        return ChatEncoder(tokenizer, stops)

    @functools.cached_property
    def _speech(self) -> SpeechPrompt | None:
        return SpeechPrompt.of(self._spec, self.tokenizer, self._data) if self._learns else None

    def _text(self, example: Example, generator: torch.Generator) -> Encoded:
        if example.pair is None:
            ids, was_cut = self._texts.cut(str(example.text), self.length, is_learned=self.is_decoder)
            encoded = self._sequence(ids, was_cut=was_cut)
        else:
            encoded = self._pair(str(example.text), example.pair)
        tokens = encoded.tensors["input_ids"]
        if self.is_decoder:
            encoded.tensors["labels"] = _without_first(tokens.clone())
        elif self._is_masked:
            encoded.tensors["input_ids"], encoded.tensors["labels"] = self._masked(tokens, generator)
        encoded.lost_targets = encoded.was_cut and "labels" in encoded.tensors
        return encoded

    def _pair(self, *texts: str) -> Encoded:
        """Two texts, which the tokenizer joins and cuts.

        Both are shortened first: the tokenizer pairs every overflowing part of one with every part of the other.
        """
        parts = [self._texts.shortened(text, self.length) for text in texts]
        found = self.tokenizer(*parts, truncation=True, max_length=self.length + 1)
        was_cut = len(found["input_ids"]) > self.length or parts != list(texts)
        if was_cut:
            found = self.tokenizer(*parts, truncation=True, max_length=self.length)
        encoded = self._sequence(found["input_ids"], was_cut=was_cut)
        if "token_type_ids" in found and "token_type_ids" in self._accepted:
            encoded.tensors["token_type_ids"] = torch.tensor(found["token_type_ids"])
        return encoded

    def _conversation(self, example: Example) -> Encoded:
        if self.is_encoder_decoder:
            ids, was_cut = self._texts.cut(prompt_and_completion(example)[0], self.length, is_learned=False)
            return self._sequence(ids, was_cut=was_cut)
        if not self.is_decoder:
            raise ConfigError([f"{self._spec.model_class.__name__} writes no text, so it cannot read a conversation."])
        ids, labels = self._chat.encode(example, self.length)
        encoded = self._sequence(ids[: self.length], was_cut=len(ids) > self.length)
        encoded.tensors["labels"] = _without_first(self._model_ids(labels[: self.length]))
        encoded.lost_targets = encoded.was_cut
        return encoded

    def _preference(self, example: Example) -> Encoded:
        """It is skipped if the cut has left one answer without a target, or both alike."""
        answers = {"chosen": example.conversation, "rejected": example.rejected}
        sides = [Example(f"{example.where}, {name}", conversation=each) for name, each in answers.items()]
        chosen, rejected = (self._finished(self._conversation(each), each) for each in sides)
        for encoded in (each for each in (chosen, rejected) if not each.is_skipped):
            # As in TRL, all that follows the prompt is scored, also the markup after the stop token.
            ids, labels = encoded.tensors["input_ids"], encoded.tensors["labels"]
            end = int((labels != IGNORED_LABEL).nonzero()[-1]) + 1
            labels[end:] = ids[end:]
        chosen.is_skipped |= rejected.is_skipped or chosen.tensors["input_ids"].equal(rejected.tensors["input_ids"])
        chosen.was_cut = chosen.lost_targets = chosen.was_cut or rejected.was_cut
        chosen.rejected = rejected
        return chosen

    def _to_write(self, example: Example) -> tuple[list[int], bool]:
        """The labels of an encoder-decoder, and whether they were cut."""
        text = prompt_and_completion(example)[1] if example.conversation else str(example.text)
        if not example.media:
            return self._targets.cut(text, self.length, is_learned=True)
        if self._speech:
            words = itertools.islice(self._targets.unmarked(text), self.length)
            ids = [*self._speech.tokens(example), *words, self.tokenizer.eos_token_id]
        else:
            ids = list(itertools.islice(self._targets.tokens(text), self.length + 2))
            # The model puts its own first token before the labels.
            if ids[:1] == [getattr(self._config, "decoder_start_token_id", None)]:
                del ids[0]
        return ids[: self.length], len(ids) > self.length

    def _sequence(self, ids: list[int], *, was_cut: bool = False, continues: bool = False) -> Encoded:
        tensors = {"input_ids": self._model_ids(ids)}
        if "attention_mask" in self._accepted:
            tensors["attention_mask"] = torch.ones_like(tensors["input_ids"])
        return Encoded(tensors, was_cut, continues=continues)

    def _model_ids(self, tokens: list[int]) -> torch.Tensor:
        """The tokenizer's ids, or labels, as the model's. Bytes stand for tokens that have no special meaning."""
        ids = torch.tensor(tokens, dtype=torch.long)
        if self._is_bytes and self._is_legible:
            return ids
        if self._is_bytes:
            ids = self._ordinary[ids % len(self._ordinary)].where(ids != IGNORED_LABEL, ids)
        text_config = self._config.get_text_config(decoder=None if self._medium == "text" else True)
        if (ids >= text_config.vocab_size).any():
            raise UserError("The tokenizer has more tokens than the model. Drop the override of vocab_size.")
        return ids

    @functools.cached_property
    def _ordinary(self) -> torch.Tensor:
        return ordinary_tokens(self._config)

    def _masked(self, ids: torch.Tensor, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        draws, kinds = torch.rand(2, len(ids), generator=generator)
        draws[torch.isin(ids, torch.tensor(self.tokenizer.all_special_ids, dtype=torch.long))] = 2
        is_target = draws < _MASKED_FRACTION
        if len(ids):
            # A short row still has one token to predict, unless all its tokens are special.
            is_target |= (draws == draws.min()) & (draws < 1)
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
                "preprocessor_config.json. For a tiny model, set data=synthetic."
            )
        return processor

    def _image(self, example: Example) -> Encoded:
        channels = getattr(getattr(self._config, "encoder", self._config), "num_channels", 3)
        found = self._processor(read_image(example, channels), return_tensors="pt")
        return Encoded({"pixel_values": found["pixel_values"][0]})

    def _audio(self, example: Example) -> Encoded:
        processor = self._processor
        samples = read_audio(example, processor.sampling_rate)
        most = getattr(processor, "n_samples", len(samples))
        # Whisper's processor would drop the end of the audio, and the model would learn to make up its words.
        if len(samples) > most and self.is_encoder_decoder:
            seconds = most / processor.sampling_rate
            raise UserError(f"{example.where}: the audio is longer than the model's {seconds:g} s. Split it.")
        found = processor(samples, sampling_rate=processor.sampling_rate, return_tensors="pt")
        return Encoded({name: value[0] for name, value in found.items() if name in self._accepted}, len(samples) > most)


def _without_first(labels: torch.Tensor) -> torch.Tensor:
    """Ignore the first label. Most decoders never predict it and a few do, and this makes their counts agree."""
    labels[:1] = IGNORED_LABEL
    return labels
