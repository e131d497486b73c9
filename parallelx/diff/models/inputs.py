"""The batch that both models are run on: the user's text, or else a few sentences, or else random inputs."""

import itertools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

from parallelx.config.schema import DataConfig
from parallelx.data.chat.messages import read_messages
from parallelx.data.fields import BadRow
from parallelx.data.inputs import Inputs
from parallelx.data.text_files import Row, read_text_file
from parallelx.diff.model import NamedModel
from parallelx.errors import UserError, first_line

MOST_ROWS = 8
_COLUMNS = ("text", "messages", "conversations", "prompt")
_SYNTHETIC_ROWS, _SYNTHETIC_LENGTH = 2, 48
_SENTENCES = [
    "The ferry left the harbour at seven, an hour later than the timetable said, because the fog had not lifted. "
    "By noon the passengers could see the islands, and most of them had gone up on deck.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)\n"
    "\nprint(mean([12, 7, 41]))  # 20.0",
]


@dataclass
class Text:
    """What the user has given to run the models on. Each row is cut to `length` tokens."""

    texts: list[str] = field(default_factory=list)
    path: str | None = None
    length: int = 256


def texts_for(model: NamedModel, given: Text) -> tuple[list[str], list[str]]:
    """The user's texts, with each conversation in this model's chat template; and a note on any that were left out."""
    if (given.texts or given.path) and not _reads_text(model):
        raise UserError("Neither model has a tokenizer, or runs on text alone. Drop --text and --data.")
    if not given.path:
        return given.texts, []
    if not (path := Path(os.path.expanduser(given.path))).is_file():
        raise UserError(f"There is no file {given.path}. Give --data a .txt, .jsonl, .json or .csv file.")
    found = (_text_of(row, model.tokenizer) for row in read_text_file(path, _COLUMNS))
    if not (texts := list(itertools.islice(filter(str.strip, found), MOST_ROWS + 1))):
        raise UserError(f"{path} holds no text. Add a row, or drop --data.")
    notes = [f"The models were run on the first {MOST_ROWS} rows of {given.path}."] if len(texts) > MOST_ROWS else []
    return texts[:MOST_ROWS], notes


def batch_for(model: NamedModel, texts: list[str], length: int) -> tuple[dict[str, Any], list[str]]:
    """The batch, as this model's tokenizer makes it, and the notes on what was cut."""
    texts, has_text = texts or _SENTENCES, _reads_text(model)
    rows, length = (len(texts), length) if has_text else (_SYNTHETIC_ROWS, _SYNTHETIC_LENGTH)
    inputs = Inputs(model.spec, model.meta, DataConfig(name="prompts" if has_text else "synthetic"), texts)
    batch = inputs.batch(rows, min(length, inputs.most_positions or length), labels=False)
    if inputs.is_encoder_decoder and "decoder_input_ids" not in batch:
        batch["decoder_input_ids"] = batch["input_ids"].clone()
    vision = getattr(model.spec.config, "vision_config", None)
    if vision and not model.meta.can_generate() and "pixel_values" not in batch:
        # CLIP needs an image beside each text.
        shape = (rows, vision.num_channels, vision.image_size, vision.image_size)
        batch["pixel_values"] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    is_cut = has_text and batch["input_ids"].shape[1] == length
    return dict(batch), [f"Rows were cut to {length} tokens. --length sets that."] if is_cut else []


def _reads_text(model: NamedModel) -> bool:
    return model.meta.main_input_name == "input_ids" and model.tokenizer is not None


def _text_of(row: Row, tokenizer: Any) -> str:
    column = next((name for name in _COLUMNS if row.values.get(name) is not None), None)
    if column is None:
        raise UserError(f"{row.where}: it has none of {', '.join(_COLUMNS)}. Give each row one of those.")
    if isinstance(value := row.values[column], str):
        return value
    try:
        messages = [message for message, _ in read_messages(value, f"field {column!r}")]
        if not tokenizer.chat_template:
            return "\n".join(str(each.get("content", "")) for each in messages)
        is_prompt = messages[-1]["role"] != "assistant"
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)
    except (BadRow, IndexError, TemplateError) as error:
        raise UserError(f"{row.where}: {first_line(error)}.") from error
