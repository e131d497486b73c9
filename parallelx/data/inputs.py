"""The batches that a task asks for: seeded synthetic rows, or the user's own from a `BatchStream`."""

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
from parallelx.data.encoding import Encoder
from parallelx.data.position import DataPosition
from parallelx.data.sources import Prompts, Source
from parallelx.data.speech import SpeechPrompt
from parallelx.data.stream import BatchStream, Drawn
from parallelx.data.synthetic_media import SyntheticMedium, media_of
from parallelx.data.tokenizer import configured_tokenizer, ordinary_tokens, pad_token_id, target_language_tokens
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import most_positions

# Prompts are not cut to task.seq_len. One that the model has no positions for is refused.
_LONGEST_PROMPT = 2**16


class Inputs:
    """Makes successive batches that fit one model. `legible` ones are to be shown, and not to be run."""

    def __init__(
        self,
        spec: ModelSpec,
        meta_model: PreTrainedModel,
        data: DataConfig,
        prompts: list[str],
        *,
        legible: bool = False,
    ) -> None:
        self._spec, self._model, self._data = spec, meta_model, data
        self._prompts = prompts
        self._is_legible = legible
        self._config = meta_model.config.get_text_config()
        self._accepted = inspect.signature(meta_model.forward).parameters
        self._generator = torch.Generator().manual_seed(spec.seed)
        self._drawn: Iterator[Drawn] | None = None
        # How far `batch` or `prompts` has read, and from what.
        self._position = DataPosition()
        self._stream: BatchStream | None = None
        self._evaluates = False
        self.is_encoder_decoder = meta_model.config.is_encoder_decoder
        self.is_text = meta_model.main_input_name == "input_ids"

    @property
    def has_tokenizer(self) -> bool:
        return self.is_text and self._spec.tokenizer_folder is not None

    @property
    def pad_token_id(self) -> int:
        return pad_token_id(self._model.config)

    def batch(self, rows: int, length: int, *, labels: bool) -> ModelInputs:
        """The next batch, padded on the right."""
        if self.is_text:
            self.check_length(length, "task.seq_len")
        if self._data.name != "synthetic":
            batch = self._drawn_batch(rows, length, labels=labels)
            return batch | self._context(batch_rows(batch))
        batch = self._token_inputs(rows, length, side="right") if self.is_text else self._signal_inputs(rows)
        if labels:
            batch |= self._labels(batch, rows, length)
        elif self.is_encoder_decoder:
            batch["decoder_input_ids"] = self._tokens(rows, max(2, length * 3 // 4))
        return self._with_media(batch, column=1) | self._context(rows)

    def prompts(self, rows: int | None, length: int) -> ModelInputs:
        """What to generate from. A decoder continues its input, so its padding goes on the left."""
        side = "right" if self.is_encoder_decoder else "left"
        if self._data.name != "synthetic" or self.has_tokenizer:
            batch = self._drawn_prompts(rows, length, side)
        elif self.is_text:
            batch = self._with_media(self._token_inputs(rows or 2, length, side=side), column=-1)
        else:
            batch = self._signal_inputs(rows or 2)
        return batch | self._context(batch_rows(batch))

    def language_options(self) -> dict[str, Any]:
        """The arguments with which `generate` writes the language that `data.tokenizer` names."""
        if not self._data.tokenizer or (tokenizer := configured_tokenizer(self._spec, self._data)) is None:
            return {}
        if speech := SpeechPrompt.of(self._spec, tokenizer, self._data):
            return speech.generate_options()
        return target_language_tokens(tokenizer) if self._data.tokenizer.get("tgt_lang") else {}

    def stream(self, rows: int, length: int, *, evaluation: bool = False, labels: bool = True) -> BatchStream:
        """The batches of the user's rows, or those to evaluate on. Every task reads its rows through this."""
        data = self._data
        source: Source | Prompts = Prompts(self._prompts)
        if data.has_source:
            source = Source.for_evaluation(data) if evaluation else Source.for_training(data)
        if data.pack and labels and rows > 1 and getattr(self._config, "output_router_logits", False):
            raise Unsupported(
                "transformers would count the padding of packed rows in the router's loss; drop data.pack, or set "
                "task.batch_size=1, which needs no padding."
            )
        encoder = Encoder(self._spec, data, length, learns=labels, legible=self._is_legible)
        shuffled = data.shuffle_mb * 1e6 if data.shuffle and not evaluation else 0
        packs_with = self.pad_token_id if data.pack else None
        stream = BatchStream(encoder, source, rows, self._spec.seed, shuffled, packs_with, fills=not data.has_source)
        if evaluation:
            self._evaluates = True
        else:
            self._stream = stream
        return stream

    def notes(self) -> list[str]:
        """How the user's rows were read, and what was cut or left out of those that `batch` or `prompts` gave."""
        if self._stream is None:
            return []
        encoder, data = self._stream.encoder, self._data
        notes = encoder.notes(self._stream.source)
        if data.eval_path not in (None, data.path) and self._evaluates:
            notes += encoder.notes(Source.for_evaluation(data))
        return list(dict.fromkeys(notes)) + self._position.notes(encoder.length)

    def batch_of_step(self, step: int, rows: int, length: int) -> ModelInputs:
        """A synthetic batch that depends on `step` alone, so that a resumed run need not draw those before."""
        self._generator.manual_seed(zlib.crc32(f"{self._spec.seed} {step}".encode()))
        return self.batch(rows, length, labels=True)

    @property
    def most_positions(self) -> int | None:
        return most_positions(self._model)

    def check_length(self, length: int, setting: str) -> None:
        """Refuse more positions than the model was made for."""
        if (limit := self.most_positions) and length > limit:
            raise ConfigError([f"The job needs {length} positions, but the model has {limit}. Lower {setting}."])

    def _drawn_batch(self, rows: int, length: int, *, labels: bool) -> ModelInputs:
        if self._drawn is None:
            stream = self.stream(rows, length, labels=labels)
            # These tasks time their batches, so a file of plain texts gives as many rows as were asked for.
            stream.fills |= self._data.name == "text" and not self._data.pack
            self._drawn = stream.endless(DataPosition())
        drawn = next(self._drawn)
        batch, self._position = drawn.batch, drawn.position
        if not labels and (targets := batch.pop("labels", None)) is not None and self.is_encoder_decoder:
            batch["decoder_input_ids"] = targets.where(targets != IGNORED_LABEL, self.pad_token_id)
        return batch

    def _drawn_prompts(self, rows: int | None, length: int, side: str) -> ModelInputs:
        """A file's text is cut to `length`. A conversation gives all that precedes its first learned token."""
        data = self._data
        is_cut = data.name == "text" or (data.name == "prompts" and not self.has_tokenizer)
        limit = length if is_cut else max(self.most_positions or 0, _LONGEST_PROMPT)
        rows = rows or (2 if data.has_source else len(self._prompts))
        stream = self.stream(rows, limit, labels=False)
        # Each prompt is continued in a row of its own.
        stream.packs_with = None
        prompts = []
        for encoded, position in itertools.islice(stream.documents(DataPosition()), rows):
            prompts.append(encoded)
            self._position = position
        if not stream.encoder.is_decoder:
            return {name: value for name, value in stream.encoder.collate(prompts).items() if name != "labels"}
        sequences = []
        for encoded in prompts:
            stop = length if data.name == "dataset" else None
            if encoded.is_conversation:
                stop = int((encoded.tensors["labels"] != IGNORED_LABEL).int().argmax())
            sequences.append(encoded.tensors["input_ids"][:stop].tolist())
        return self._pad(sequences, side)

    def _token_inputs(self, rows: int, length: int, *, side: str) -> ModelInputs:
        lengths = torch.randint(max(min(2, length), length // 2), length + 1, (rows,), generator=self._generator)
        lengths[0] = length
        if rows > 1 and length > 2:
            lengths[-1].clamp_(max=length - 1)
        sequences = [self._tokens(1, int(count))[0].tolist() for count in lengths]
        if self.is_encoder_decoder and isinstance(getattr(self._config, "eos_token_id", None), int):
            # Their classification heads read the state at the end token.
            sequences = [[*sequence[:-1], self._config.eos_token_id] for sequence in sequences]
        return self._pad(sequences, side)

    def _pad(self, sequences: list[list[int]], side: str) -> ModelInputs:
        if not all(sequences):
            raise UserError("A prompt or row of text has no tokens. Remove it, or give it some words.")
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
        """Synthetic rows get an image and an audio clip each, if the model takes them and has positions to spare."""
        limit = getattr(self._config, "max_position_embeddings", None)
        if not self.is_text:
            return batch
        for medium in self._media:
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
            raise UserError("A batch has no token to predict. Raise task.seq_len.")
        return {"labels": labels.masked_fill(ignored, IGNORED_LABEL)}
