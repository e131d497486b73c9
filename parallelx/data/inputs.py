"""Batches for any model: seeded synthetic rows, prompts, or a user's own rows."""

import functools
import inspect
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from parallelx.config.schema import DataConfig
from parallelx.data.batch import IGNORED_LABEL, ModelInputs, batch_rows
from parallelx.data.encoding import Encoder, configured_tokenizer, refuse_bytes_if_pretrained
from parallelx.data.examples import ExampleReader
from parallelx.data.sources import Source
from parallelx.data.stream import BatchStream, Drawn, Position
from parallelx.data.synthetic_media import SyntheticMedium, media_of
from parallelx.data.tokens import most_positions, ordinary_tokens, pad_token_id
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.models.spec import ModelSpec

_LONGEST_PROMPT = 2**13


class Inputs:
    """Makes successive batches that fit one model."""

    def __init__(self, spec: ModelSpec, meta_model: PreTrainedModel, data: DataConfig, prompts: list[str]) -> None:
        self._spec, self._model, self._data, self._prompts = spec, meta_model, data, prompts
        self._config = meta_model.config.get_text_config()
        self._accepted = inspect.signature(meta_model.forward).parameters
        self._generator = torch.Generator().manual_seed(spec.seed)
        self._texts: Iterator[str] | None = None
        self._drawn: Iterator[Drawn] | None = None
        # Plain texts are tokenised here, and get the same kind of labels as synthetic rows.
        self._needs_encoder = data.name in ("chat", "dataset") or bool(data.pair)
        self.is_encoder_decoder = meta_model.config.is_encoder_decoder
        self.is_text = meta_model.main_input_name == "input_ids"

    @functools.cached_property
    def tokenizer(self) -> Any | None:
        return configured_tokenizer(self._spec, self._data) if self.is_text else None

    @property
    def pad_token_id(self) -> int:
        return pad_token_id(self._model.config)

    def batch(self, rows: int, length: int, *, labels: bool) -> ModelInputs:
        """The next batch, padded on the right."""
        if self.is_text:
            self.check_length(length, "task.seq_len")
        if self._needs_encoder or self._data.pack or self._data.shuffle:
            return self._drawn_batch(rows, length, labels=labels)
        batch = self._token_inputs(rows, length, side="right") if self.is_text else self._signal_inputs(rows)
        if labels:
            batch |= self._labels(batch, rows, length)
        elif self.is_encoder_decoder:
            batch["decoder_input_ids"] = self._tokens(rows, max(2, length * 3 // 4))
        return self._with_media(batch, column=1) | self._context(rows)

    def prompts(self, rows: int | None, length: int) -> ModelInputs:
        """What to generate from. A decoder continues its input, so its padding goes on the left."""
        if self._needs_encoder:
            return self._drawn_prompts(rows or 2, length)
        if not self.is_text:
            return self._signal_inputs(rows or 2)
        side = "right" if self.is_encoder_decoder else "left"
        if self._data.name != "text" and self.tokenizer is not None:
            texts = itertools.islice(itertools.cycle(self._prompts), rows or len(self._prompts))
            batch = self._pad([self.tokenizer(text)["input_ids"] for text in texts], side)
        else:
            batch = self._with_media(self._token_inputs(rows or 2, length, side=side), column=-1)
        return batch | self._context(batch_rows(batch))

    def stream(self, rows: int, length: int, *, evaluation: bool = False) -> BatchStream:
        """The batches of `data.path`, or those to evaluate on."""
        data = self._data
        source = Source.for_evaluation(data) if evaluation else Source.for_training(data)
        shuffled = data.shuffle_mb * 1e6 if data.shuffle and not evaluation else 0
        packs_with = self.pad_token_id if data.pack else None
        return BatchStream(Encoder(self._spec, data, length), source, rows, self._spec.seed, shuffled, packs_with)

    def reseed(self, step: int) -> None:
        """Make the next synthetic batch depend on `step` alone, so that a resumed run need not draw those before."""
        self._generator.manual_seed(zlib.crc32(f"{self._spec.seed} {step}".encode()))
        self._texts = None

    @property
    def most_positions(self) -> int | None:
        return most_positions(self._model)

    def check_length(self, length: int, setting: str) -> None:
        """Refuse more positions than the model was made for."""
        if (limit := self.most_positions) and length > limit:
            raise ConfigError([f"The job needs {length} positions, but the model has {limit}. Lower {setting}."])

    def _drawn_batch(self, rows: int, length: int, *, labels: bool) -> ModelInputs:
        self._drawn = self._drawn or self.stream(rows, length).endless(Position())
        batch = next(self._drawn).batch
        if not labels and (targets := batch.pop("labels")).ndim == 2 and self.is_encoder_decoder:
            batch["decoder_input_ids"] = targets.where(targets != IGNORED_LABEL, self.pad_token_id)
        return batch

    def _drawn_prompts(self, rows: int, length: int) -> ModelInputs:
        """Prompts from the user's rows. A conversation gives all that precedes its first learned turn, uncut."""
        encoder = Encoder(self._spec, self._data, self.most_positions or _LONGEST_PROMPT)
        examples = list(itertools.islice(encoder.reader(Source.for_training(self._data)).examples(), rows))
        encoded = [encoder.encode(example, self._generator) for example in examples]
        if not encoder.is_decoder:
            return {name: value for name, value in encoder.collate(encoded).items() if name != "labels"}
        stops = [
            int((each.tensors["labels"] != IGNORED_LABEL).int().argmax()) if example.messages else length
            for example, each in zip(examples, encoded, strict=True)
        ]
        sequences = [each.tensors["input_ids"][:stop].tolist() for each, stop in zip(encoded, stops, strict=True)]
        return self._pad(sequences, "left")

    def _token_inputs(self, rows: int, length: int, *, side: str) -> ModelInputs:
        if self._data.name == "synthetic":
            lengths = torch.randint(max(min(2, length), length // 2), length + 1, (rows,), generator=self._generator)
            lengths[0] = length
            if rows > 1 and length > 2:
                lengths[-1].clamp_(max=length - 1)
            sequences = [self._tokens(1, int(count))[0].tolist() for count in lengths]
            if self.is_encoder_decoder and isinstance(getattr(self._config, "eos_token_id", None), int):
                # Their classification heads read the state at the end token.
                sequences = [[*sequence[:-1], self._config.eos_token_id] for sequence in sequences]
        else:
            self._texts = self._texts or self._read_texts()
            sequences = [self._encode(text, length) for text in itertools.islice(self._texts, rows)]
        return self._pad(sequences, side)

    def _read_texts(self) -> Iterator[str]:
        """A source with fewer rows than the job needs is read again from its start."""
        while True:
            if self._data.name == "prompts":
                yield from self._prompts
            else:
                reader = ExampleReader(Source.for_training(self._data), self._data)
                yield from (str(example.text) for example in reader.examples())

    def _encode(self, text: str, length: int) -> list[int]:
        if self.tokenizer is None:
            refuse_bytes_if_pretrained(self._spec)
            return self._vocabulary[torch.tensor(list(text.encode()[:length])) % len(self._vocabulary)].tolist()
        return self.tokenizer(text, truncation=True, max_length=length)["input_ids"]

    def _pad(self, sequences: list[list[int]], side: str) -> ModelInputs:
        if not all(sequences):
            raise UserError("A prompt or row of text has no tokens. Remove it, or give it some words.")
        if max(map(max, sequences)) >= self._config.vocab_size:
            raise UserError("The tokenizer has more tokens than the model. Drop the override of vocab_size.")
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
        rows = [torch.tensor(sequence) for sequence in sequences]
        batch = {"input_ids": pad(rows, padding_value=self.pad_token_id)}
        if "attention_mask" in self._accepted:
            batch["attention_mask"] = pad([torch.ones_like(row) for row in rows])
        return batch

    @functools.cached_property
    def _vocabulary(self) -> torch.Tensor:
        return ordinary_tokens(self._model.config)

    def _tokens(self, rows: int, length: int) -> torch.Tensor:
        return self._vocabulary[torch.randint(len(self._vocabulary), (rows, length), generator=self._generator)]

    def _signal_inputs(self, rows: int) -> ModelInputs:
        config, name = self._model.config, self._model.main_input_name
        if self._data.name != "synthetic":
            raise ConfigError([f"data={self._data.name} gives text, but the model reads {name}. Set data=dataset."])
        if name == "pixel_values":
            config = getattr(config, "encoder", config)
            size = getattr(config, "image_size", None) or (32 if self._spec.settings.size == "tiny" else 224)
            shape = (getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size)))
        elif name == "input_features" and hasattr(config, "max_source_positions"):
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        elif name == "input_values":
            shape = (4000,)
        else:
            raise Unsupported(f"parallelx cannot make the input {name}; use parallelx.parallelize with your own.")
        return {name: torch.randn(rows, *shape, generator=self._generator)}

    def _with_media(self, batch: ModelInputs, *, column: int) -> ModelInputs:
        """Synthetic rows get an image and a sound each, if the model takes them and has positions to spare."""
        limit = getattr(self._config, "max_position_embeddings", None)
        for medium in self._media if self.is_text and self._data.name == "synthetic" else ():
            if not isinstance(limit, int) or batch["input_ids"].shape[1] + medium.count <= limit // 2:
                batch = medium.added_to(batch, column, self._generator)
        return batch

    @functools.cached_property
    def _media(self) -> list[SyntheticMedium]:
        return media_of(self._model, int(self._vocabulary[0]))

    def _context(self, rows: int) -> ModelInputs:
        """Random encoder states for a decoder with cross-attention, which would not run without them."""
        if not getattr(self._config, "add_cross_attention", False) or self.is_encoder_decoder:
            return {}
        return {"encoder_hidden_states": torch.randn(rows, 5, self._config.hidden_size, generator=self._generator)}

    def _labels(self, batch: ModelInputs, rows: int, length: int) -> ModelInputs:
        kind, generator = type(self._model).__name__, self._generator
        if "start_positions" in self._accepted:
            ends = torch.randint(2, (rows,), generator=generator)
            return {"start_positions": torch.zeros_like(ends), "end_positions": ends}
        if "labels" not in self._accepted:
            raise Unsupported(f"{kind} has no loss to train on; set model.architecture to a class with a head.")
        classes = self._model.config.num_labels
        if kind.endswith("Classification") and "Token" not in kind:
            if classes == 1:
                return {"labels": torch.randn(rows, generator=generator)}
            return {"labels": torch.randint(classes, (rows,), generator=generator)}
        if not self.is_text:
            if not self.is_encoder_decoder:
                raise Unsupported(f"parallelx cannot make labels for {kind}; use parallelx.parallelize with your own.")
            return {"labels": self._tokens(rows, length)}
        tokens = batch["input_ids"]
        ignored = batch.get("attention_mask", torch.ones_like(tokens)) == 0
        labels = tokens.clone()
        if kind.endswith("TokenClassification"):
            labels = torch.randint(classes, tokens.shape, generator=generator)
        elif not self._model.can_generate():
            # Masked language modelling: some tokens are replaced and only those are predicted.
            ignored[:, 1:] |= torch.rand(tokens.shape, generator=generator)[:, 1:] > 0.3
            batch["input_ids"] = tokens.where(ignored, self._tokens(*tokens.shape))
        elif not self.is_encoder_decoder:
            # Most decoders never predict a first token and a few do. Without its label, both count alike.
            ignored[:, 0] = True
        if ignored.all():
            raise UserError("A batch has no token to predict. Use longer rows of text, or raise task.seq_len.")
        return {"labels": labels.masked_fill(ignored, IGNORED_LABEL)}
